//! Two loopback hosts, the Hub and its storage, and the faults of the network between.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::repository::{Repository, SMALL_FILES};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Revision,
    Tree,
    /// Redirects to a file's contents.
    Resolve,
    Contents,
    Other,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub route: Route,
    pub revision: String,
    /// The file's.
    pub name: String,
    pub cursor: usize,
    pub range: Option<(usize, Option<usize>)>,
    pub token: Option<String>,
    pub takes_gzip: bool,
    pub is_to_storage: bool,
    pub is_head: bool,
    target: String,
}

impl Request {
    fn read(stream: &mut impl Read, is_to_storage: bool) -> Option<Self> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
        let target = lines.first()?.split(' ').nth(1)?;
        let headers = lines.iter().filter_map(|line| line.split_once(':'));
        let headers: HashMap<_, _> = headers.map(|(k, v)| (k.to_lowercase(), v.trim())).collect();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let routes = [
            ("/api/models/some/DCM/revision/", Route::Revision),
            ("/api/models/some/DCM/tree/", Route::Tree),
            ("/some/DCM/resolve/", Route::Resolve),
            (SMALL_FILES, Route::Contents),
            ("/storage/", Route::Contents),
        ];
        let found = |(start, route)| Some((route, path.strip_prefix(start)?));
        let (route, rest) = routes
            .into_iter()
            .find_map(found)
            .unwrap_or((Route::Other, ""));
        let (revision, name) = rest.split_once('/').unwrap_or((rest, ""));
        let range = headers.get("range").and_then(|range| {
            let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
            Some((first.parse().ok()?, last.parse().ok()))
        });
        let cursor = query.split_once("cursor=").map_or("0", |(_, at)| at);
        let token = headers.get("authorization");
        Some(Self {
            route,
            revision: revision.into(),
            name: name.replace("%20", " "),
            cursor: cursor.parse().ok()?,
            range,
            token: token.map(|token| token.trim_start_matches("Bearer").trim().into()),
            takes_gzip: (headers.get("accept-encoding")).is_some_and(|all| all.contains("gzip")),
            is_to_storage,
            is_head: lines[0].starts_with("HEAD"),
            target: target.into(),
        })
    }

    /// Whether it wants a file's bytes, and does not only probe its size.
    pub fn is_transfer(&self) -> bool {
        self.route == Route::Contents && !self.is_head && self.range != Some((0, Some(0)))
    }

    pub fn transfers(&self, name: &str) -> bool {
        self.is_transfer() && self.name == name
    }
}

pub struct Reply {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self {
            status,
            headers: String::new(),
            body: Vec::new(),
        }
    }

    pub fn with(mut self, name: &str, value: impl Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        self
    }
}

/// What becomes of one answer. An offset beyond its body counts round from the start.
#[derive(Clone, Debug)]
pub enum Fault {
    Status(u16),
    /// The same, after 8 s.
    Late(u16),
    /// 429, with this header.
    Busy(&'static str, &'static str),
    LoginPage,
    RedirectLoop,
    IgnoreRange,
    /// Drops the headers whose names start so.
    Lose(&'static str),
    /// Sends other bytes than the range that it names.
    ShiftRange,
    Flip(usize),
    /// Ends the connection after so many bytes.
    Cut(usize),
    /// The same, with no length to show it.
    CutUnmarked(usize),
    /// The same, with a length that agrees.
    Short(usize),
    Long,
    /// Stops after so many bytes, and stays connected.
    Stall(usize),
    /// Takes 7 s, and never stands still for long.
    Slow,
    Silence,
    HangUp,
    /// Hands over a sender, and answers when that is dropped.
    Hold(Sender<Sender<()>>),
}

type Faults = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

pub struct State {
    pub repository: Repository,
    pub requests: Vec<Request>,
    /// The bytes sent of each file.
    pub sent: BTreeMap<String, usize>,
    faults: Faults,
}

#[derive(Clone)]
pub struct Server {
    pub endpoint: String,
    storage: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start(repository: Repository, tls: Option<Arc<ServerConfig>>) -> Self {
        let listeners = ["127.0.0.1:0", "127.0.0.2:0"].map(|at| TcpListener::bind(at).unwrap());
        let scheme = if tls.is_some() { "https" } else { "http" };
        let address = |at: usize| format!("{scheme}://{}", listeners[at].local_addr().unwrap());
        let server = Self {
            endpoint: address(0),
            storage: address(1),
            state: Arc::new(Mutex::new(State {
                repository,
                requests: Vec::new(),
                sent: BTreeMap::new(),
                faults: Box::new(|_| None),
            })),
        };
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let (server, tls) = (server.clone(), tls.clone());
            let accept = move |stream: TcpStream| {
                let (server, tls) = (server.clone(), tls.clone());
                // A client may hang up at any time.
                thread::spawn(move || match tls.map(ServerConnection::new) {
                    Some(tls) => server.serve(StreamOwned::new(tls.unwrap(), stream), is_storage),
                    None => server.serve(stream, is_storage),
                });
            };
            thread::spawn(move || listener.incoming().flatten().for_each(accept));
        }
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// `faults` chooses what becomes of each request from now on.
    pub fn disturb(&self, faults: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state().faults = Box::new(faults);
    }

    pub fn heal(&self) {
        self.disturb(|_| None);
    }

    fn serve(&self, mut stream: impl Read + Write, is_storage: bool) -> io::Result<()> {
        let Some(mut request) = Request::read(&mut stream, is_storage) else {
            return Ok(());
        };
        let mut state = self.state();
        if state.repository.plain_tag.is_some() && request.route == Route::Resolve {
            request.route = Route::Contents;
        }
        state.requests.push(request.clone());
        let fault = (state.faults)(&request);
        if let Some(Fault::IgnoreRange) = fault {
            request.range = None;
        }
        let mut reply = (state.repository).answer(&request, &self.endpoint, &self.storage);
        let length = match &fault {
            Some(fault) => fault.spoil(&mut reply, &request),
            None => Some(reply.body.len()),
        };
        if request.is_transfer() {
            *state.sent.entry(request.name).or_default() += reply.body.len();
        }
        drop(state);
        if let Some(Fault::Hold(holder)) = &fault {
            let (release, released) = mpsc::channel();
            _ = holder.send(release);
            _ = released.recv();
        }
        if let Some(Fault::Late(_)) = fault {
            thread::sleep(Duration::from_secs(8));
        }
        if !matches!(fault, Some(Fault::Silence | Fault::HangUp)) {
            let (status, headers) = (reply.status, reply.headers);
            let length = length.map_or(String::new(), |n| format!("content-length: {n}\r\n"));
            let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\n{length}{headers}\r\n");
            let body = if request.is_head { &[] } else { &*reply.body };
            let all = [head.as_bytes(), body].concat();
            if let Some(Fault::Slow) = fault {
                for piece in all.chunks(all.len() / 70) {
                    stream.write_all(piece)?;
                    thread::sleep(Duration::from_millis(100));
                }
            } else {
                stream.write_all(&all)?;
            }
            stream.flush()?;
        }
        if let Some(Fault::Silence | Fault::Stall(_)) = fault {
            stream.read_to_end(&mut Vec::new())?;
        }
        Ok(())
    }
}

impl Fault {
    /// Returns the length that the reply declares.
    fn spoil(&self, reply: &mut Reply, request: &Request) -> Option<usize> {
        let whole = reply.body.len();
        match *self {
            Self::Status(status) | Self::Late(status) => *reply = Reply::new(status),
            Self::Busy(name, value) => *reply = Reply::new(429).with(name, value),
            Self::LoginPage => *reply = Reply::new(200).body("<!doctype html><p>Log in</p>"),
            Self::RedirectLoop => *reply = Reply::new(307).with("location", &request.target),
            Self::Lose(start) => {
                let lines = reply.headers.split_inclusive('\n');
                reply.headers = lines.filter(|line| !line.starts_with(start)).collect();
            }
            Self::ShiftRange => reply.body.rotate_left(whole.min(4)),
            Self::Flip(at) if whole > 0 => reply.body[at % whole] ^= 1,
            Self::Cut(at) | Self::CutUnmarked(at) | Self::Short(at) | Self::Stall(at) => {
                reply.body.truncate(at % whole.max(1));
            }
            Self::Long => reply.body.extend([0; 64]),
            _ => {}
        }
        match self {
            Self::CutUnmarked(_) => None,
            Self::Cut(_) | Self::Stall(_) => Some(whole),
            _ => Some(reply.body.len()),
        }
    }
}
