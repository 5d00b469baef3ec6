//! Tells a process that is busy from one that is frozen: the busy one keeps sending empty messages.

use std::net::Shutdown;
use std::os::{fd::BorrowedFd, unix::net::UnixStream};
use std::sync::{Mutex, mpsc};
use std::{io, thread, time::Duration};

use super::{is_hangup, is_readable, receive, send};
use crate::{Engine, Error, Result, patience};

const PULSE: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(20);
const PATIENCE_SECONDS: u64 = 10;

/// Sends a message between pulses.
pub type Sender<'a> = &'a (dyn Fn(&[u8]) -> io::Result<()> + Sync);

/// Runs `work`, while a thread shows the [`Peer`] at the other end of `socket` that this process
/// lives. The error is that the thread cannot start.
pub fn with_pulse<T>(socket: &UnixStream, work: impl FnOnce(Sender<'_>) -> T) -> Result<T> {
    let turn = Mutex::new(());
    let sender = |body: &[u8]| {
        let _turn = turn.lock();
        send(socket, body, &[])
    };
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        let beat = move || {
            while ended.recv_timeout(PULSE) == Err(mpsc::RecvTimeoutError::Timeout) {
                // The peer may be idle for long. Pulses that it has not read serve as well as more.
                if is_writable(socket) {
                    let _ = sender(&[]);
                }
            }
        };
        let started = thread::Builder::new().spawn_scoped(scope, beat);
        started.map_err(|cause| Error::system("start a thread", cause))?;
        Ok(work(&sender))
    })
}

fn is_writable(socket: &UnixStream) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let socket = &mut [PollFd::new(socket, PollFlags::OUT)];
    poll(socket, Some(&Timespec::default())) == Ok(1)
}

/// A process that runs an engine [`with_pulse`]. Once it has ended or frozen, every call fails.
pub struct Peer {
    socket: UnixStream,
    engine: Engine,
    patience: Duration,
    lost: Option<String>,
}

impl Peer {
    /// The process at the other end of `socket`.
    pub fn new(socket: UnixStream, engine: Engine) -> Result<Self> {
        let patience = patience::of(patience::GPU, PATIENCE_SECONDS)?;
        // For a process that freezes inside a message, or with its socket full.
        let limit = Some(patience.max(POLL));
        let limited = (socket.set_read_timeout(limit)).and(socket.set_write_timeout(limit));
        limited.map_err(|cause| Error::system("set a socket's time limit", cause))?;
        Ok(Self {
            socket,
            engine,
            patience,
            lost: None,
        })
    }

    /// Sends a message that is not empty.
    pub fn send(&mut self, body: &[u8], fds: &[BorrowedFd<'_>]) -> Result<()> {
        self.check()?;
        match send(&self.socket, body, fds) {
            // The next message says why the process left.
            Err(error) if !is_hangup(&error) => Err(self.lose(&error)),
            _ => Ok(()),
        }
    }

    /// The next message. `meanwhile` is called first and then every few milliseconds, and its error
    /// ends the wait.
    pub fn receive(
        &mut self,
        mut meanwhile: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Vec<u8>> {
        // Polls are counted, since the clock would also count the time of a suspended job.
        let mut silence = Duration::ZERO;
        while silence <= self.patience {
            self.check()?;
            meanwhile(self)?;
            silence += POLL;
            if is_readable(&self.socket, POLL) {
                match receive(&self.socket) {
                    Ok((body, _)) if body.is_empty() => silence = Duration::ZERO,
                    Ok((body, _)) => return Ok(body),
                    Err(error) => return Err(self.lose(&error)),
                }
            }
        }
        Err(self.lose(&io::ErrorKind::WouldBlock.into()))
    }

    fn check(&self) -> Result<()> {
        (self.lost.as_ref()).map_or(Ok(()), |why| Err(Error::engine(self.engine, why)))
    }

    fn lose(&mut self, error: &io::Error) -> Error {
        // If it wakes, it finds that it has no more to do.
        let _ = self.socket.shutdown(Shutdown::Both);
        let (seconds, variable) = (self.patience.as_secs_f64(), patience::GPU);
        let why = match error.kind() {
            _ if is_hangup(error) => "its process has ended".into(),
            io::ErrorKind::WouldBlock => {
                format!("its process gave no sign of life in {seconds} s ({variable})")
            }
            _ => format!("its process is unreachable: {error}"),
        };
        Error::engine(self.engine, self.lost.insert(why))
    }
}
