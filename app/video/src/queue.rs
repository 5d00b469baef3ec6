//! Passes frames to a thread that encodes and writes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::{self, JoinHandle};
use std::{io, panic};

use crate::Sink;

/// Its index and its bytes.
type Frame = (usize, Vec<u8>);
/// The thread gives its sink back when the frames end, so only `finish` can name the file.
type Writing = JoinHandle<io::Result<Box<dyn Sink>>>;

pub(crate) struct Queue {
    /// `None` once the thread has been joined.
    running: Option<(SyncSender<Frame>, Writing)>,
    is_dropped: Arc<AtomicBool>,
}

impl Queue {
    /// Puts a queue in front of `sink`, in which up to `capacity` frames wait. One more holds up
    /// whoever pushes it. If no thread starts, the sink does without: it is only slower.
    pub(crate) fn before(sink: Box<dyn Sink>, capacity: usize) -> Box<dyn Sink> {
        match Self::start(sink, capacity) {
            Ok(queue) => Box::new(queue),
            Err(sink) => sink,
        }
    }

    fn start(sink: Box<dyn Sink>, capacity: usize) -> Result<Self, Box<dyn Sink>> {
        let (sender, frames) = sync_channel(capacity);
        let (give, given) = sync_channel::<Box<dyn Sink>>(1);
        let is_dropped = Arc::new(AtomicBool::new(false));
        let is_unwanted = Arc::clone(&is_dropped);
        let write = move || {
            let mut sink = given.recv().map_err(io::Error::other)?;
            let mut wanted = frames.iter().take_while(|_| !is_unwanted.load(Relaxed));
            wanted.try_for_each(|(index, frame)| sink.push(index, frame))?;
            Ok(sink)
        };
        let Ok(thread) = thread::Builder::new().name("writer".into()).spawn(write) else {
            return Err(sink);
        };
        give.send(sink).map_err(|unsent| unsent.0)?;
        Ok(Self {
            running: Some((sender, thread)),
            is_dropped,
        })
    }

    fn join(&mut self) -> io::Result<Box<dyn Sink>> {
        let running = self.running.take();
        let (sender, thread) =
            running.ok_or_else(|| io::Error::other("an earlier write failed"))?;
        drop(sender);
        thread.join().unwrap_or_else(|e| panic::resume_unwind(e))
    }
}

impl Sink for Queue {
    fn push(&mut self, index: usize, frame: Vec<u8>) -> io::Result<()> {
        match &self.running {
            Some((sender, _)) if sender.send((index, frame)).is_ok() => Ok(()),
            // Only an error ends the thread early.
            _ => self.join().map(drop),
        }
    }

    fn finish(mut self: Box<Self>) -> io::Result<()> {
        self.join()?.finish()
    }
}

impl Drop for Queue {
    /// Waits, so that nothing of this video is left when another try begins.
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            drop(thread.join());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, TrySendError, channel};

    use super::*;

    /// Names each frame that it begins, and ends it as it is then told.
    struct Told(Sender<usize>, Receiver<io::Result<()>>);

    impl Sink for Told {
        fn push(&mut self, index: usize, _: Vec<u8>) -> io::Result<()> {
            self.0.send(index).unwrap();
            self.1.recv().unwrap()
        }

        fn finish(self: Box<Self>) -> io::Result<()> {
            panic!("a video with a failed frame got its name")
        }
    }

    #[test]
    fn so_many_frames_wait_and_no_more_and_an_error_comes_back() {
        for fails_in_finish in [false, true] {
            let ((begin, begun), (tell, told)) = (channel(), channel());
            let mut queue = Box::new(Queue::start(Box::new(Told(begin, told)), 2).ok().unwrap());
            (0..3).for_each(|index| queue.push(index, Vec::new()).unwrap());
            assert_eq!(begun.recv(), Ok(0));
            let sender = &queue.running.as_ref().unwrap().0;
            let fourth = sender.try_send((3, Vec::new()));
            assert!(matches!(fourth, Err(TrySendError::Full(_))));
            tell.send(Err(io::Error::other("full"))).unwrap();
            let error = match fails_in_finish {
                true => queue.finish(),
                false => queue.push(3, Vec::new()),
            };
            assert_eq!(error.unwrap_err().to_string(), "full");
        }
    }
}
