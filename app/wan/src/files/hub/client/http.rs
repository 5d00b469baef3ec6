//! One request to the Hub, through its redirects, and what its failure means.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use ureq::Body;
use ureq::http::{HeaderValue, Request, Uri};

use super::agent::{Agents, trust_advice};
use super::hash::Hash;
use super::retry::{Failure, Kind};
use super::settings;
use crate::error::excerpt;

const MAX_REDIRECTS: usize = 10;

pub(super) type Response = ureq::http::Response<Body>;

#[derive(Clone, Copy)]
pub(super) enum Want {
    /// JSON, all of which must arrive within the time-out.
    Listing,
    /// The headers that describe a file. It asks for one byte, since not every mirror answers HEAD.
    Description,
    /// A file from this offset on. It may take any time, but not stand still for the time-out.
    File(u64),
}

pub(super) struct Hub {
    agents: Agents,
    endpoint: String,
    origin: Origin,
    authorization: Option<HeaderValue>,
}

/// Scheme, host and port.
#[derive(PartialEq)]
struct Origin(String, String, u16);

impl Origin {
    fn of(url: &Uri) -> Option<Self> {
        let scheme = url.scheme_str()?;
        let usual_port = match scheme {
            "https" => 443,
            "http" => 80,
            _ => return None,
        };
        let port = url.port_u16().unwrap_or(usual_port);
        Some(Self(scheme.into(), url.host()?.to_lowercase(), port))
    }
}

impl Hub {
    pub(super) fn new() -> Result<Self, Failure> {
        let endpoint = settings::endpoint();
        let origin = endpoint.parse().ok().and_then(|url| Origin::of(&url));
        let origin = origin
            .ok_or_else(|| Kind::Lasting.because("HF_ENDPOINT is not an http or https address"))?;
        let bearer = settings::token().map(|token| format!("Bearer {token}").parse());
        let authorization = bearer.transpose().map_err(|_| {
            Kind::Lasting.because("the token has a control character: set HF_TOKEN again")
        })?;
        Ok(Self {
            agents: Agents::default(),
            endpoint,
            origin,
            authorization,
        })
    }

    /// Only a success is `Ok`, or the redirect that holds a [`Want::Description`].
    pub(super) fn ask(
        &self,
        route: &str,
        want: Want,
        timeout: Duration,
    ) -> Result<Response, Failure> {
        let deadline = Instant::now() + timeout;
        let mut url = format!("{}/{route}", self.endpoint).parse::<Uri>().ok();
        let mut linked_tag = None;
        for _ in 0..=MAX_REDIRECTS {
            let Some((origin, target)) = url.and_then(|url| Some((Origin::of(&url)?, url))) else {
                return Err(Kind::Lasting.because("the server named an invalid address"));
            };
            let is_hub = origin == self.origin;
            let timeout = match want {
                Want::Listing => deadline.saturating_duration_since(Instant::now()),
                _ => timeout,
            };
            let mut response = self.send(&target, is_hub, want, timeout)?;
            // The Hub's word for a file outlasts the redirect to its storage, which has other tags.
            let has_hash = tag(&response).and_then(Hash::parse).is_some();
            let headers = response.headers_mut();
            let own = headers.get("etag").filter(|_| has_hash);
            linked_tag = linked_tag.or_else(|| headers.get("x-linked-etag").or(own).cloned());
            if let Some(tag) = &linked_tag {
                headers.insert("x-linked-etag", tag.clone());
            }
            let is_described =
                matches!(want, Want::Description) && header(&response, "x-linked-size").is_some();
            match (response.status().as_u16(), header(&response, "location")) {
                (200..300, _) => return Ok(response),
                (300..400, _) if is_described => return Ok(response),
                (300..400, Some(location)) => url = follow(&target, location),
                _ => return Err(self.refusal(&response, &origin.1, is_hub)),
            }
        }
        let why = format!("the server redirected more than {MAX_REDIRECTS} times");
        Err(Kind::Lasting.because(why))
    }

    fn send(
        &self,
        url: &Uri,
        is_hub: bool,
        want: Want,
        timeout: Duration,
    ) -> Result<Response, Failure> {
        let mut request = Request::get(url);
        if let Some(authorization) = self.authorization.as_ref().filter(|_| is_hub) {
            request = request.header("authorization", authorization);
        }
        // Compression would hide a file's size, and the Hub then ignores a range.
        let plain =
            |request: ureq::http::request::Builder| request.header("accept-encoding", "identity");
        request = match want {
            Want::Listing => request,
            Want::Description => plain(request).header("range", "bytes=0-0"),
            Want::File(offset) => plain(request).header("range", format!("bytes={offset}-")),
        };
        let request = request.body(()).map_err(|why| Kind::Lasting.because(why))?;
        let (agent, timeout) = (self.agents.for_url(url), Some(timeout));
        let request = agent
            .configure_request(request)
            .timeout_global(timeout.filter(|_| !matches!(want, Want::File(_))))
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_send_request(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout);
        let host = url.host().unwrap_or_default();
        agent.run(request.build()).map_err(|why| broken(why, host))
    }

    fn refusal(&self, response: &Response, host: &str, is_hub: bool) -> Failure {
        let status = response.status();
        let wait = requested_wait(response);
        let has_token = self.authorization.is_some();
        let (kind, advice) = match (status.as_u16(), header(response, "x-error-code")) {
            (408 | 429 | 500.., _) => {
                let when = wait.map_or("later".into(), |wait| format!("in {} s", wait.as_secs()));
                let hint = match status.as_u16() {
                    429 if !has_token => ", or set HF_TOKEN for a higher limit",
                    _ => "",
                };
                let why = format!("{host} answered {status}: try again {when}{hint}");
                return wait.map_or(Kind::Passing, Kind::Busy).because(why);
            }
            // The Hub's signed addresses expire, and the next try gets a new one.
            _ if !is_hub => (Kind::Passing, "the Hub redirects there"),
            (_, Some("GatedRepo")) if has_token => (
                Kind::Lasting,
                "the repository is gated; accept its terms on its page, with the token's account",
            ),
            (_, Some("GatedRepo")) => (
                Kind::Lasting,
                "the repository is gated; accept its terms on its page, and set HF_TOKEN",
            ),
            (_, Some("RevisionNotFound")) => (Kind::Absent, "check the revision after the @"),
            (_, Some("EntryNotFound")) => (Kind::Absent, "it has no such file"),
            (401 | 403 | 404, _) if has_token => (
                Kind::Absent,
                "check the name, and that the token is valid and may read the repository",
            ),
            (401 | 403 | 404, _) => (
                Kind::Absent,
                "check the name; a private repository needs HF_TOKEN",
            ),
            _ => (Kind::Lasting, "check HF_ENDPOINT and any proxy"),
        };
        let said = header(response, "x-error-message");
        let said = said.map_or(String::new(), |said| format!(" ({})", excerpt(said, 100)));
        kind.because(format!("{host} answered {status}{said}: {advice}"))
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A file's ETag, bare.
pub(super) fn tag(response: &Response) -> Option<&str> {
    let tag = header(response, "x-linked-etag").or_else(|| header(response, "etag"))?;
    Some(tag.trim_start_matches("W/").trim_matches('"')).filter(|tag| !tag.is_empty())
}

/// Where an answer's body starts in its file, and that file's size if it is told. `None` for a web
/// page, or an answer that contradicts itself.
pub(super) fn extent(response: &Response) -> Option<(u64, Option<u64>)> {
    let length = response.body().content_length();
    if response.body().mime_type() == Some("text/html") {
        return None;
    }
    if response.status() != 206 {
        return Some((0, length));
    }
    let range = header(response, "content-range")?.strip_prefix("bytes ")?;
    let (range, size) = range.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
    let promised = last.checked_sub(first)?.checked_add(1)?;
    (length.is_none_or(|length| length == promised)).then(|| (first, size.parse().ok()))
}

/// `Retry-After` in seconds, or the Hub's `RateLimit: "api";r=0;t=55`: none remain for 55 s.
fn requested_wait(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let fields = || header(response, "ratelimit").into_iter();
        let fields = || fields().flat_map(|text| text.split(';')).map(str::trim);
        fields().find(|&field| field == "r=0")?;
        fields().find_map(|field| field.strip_prefix("t=")?.parse().ok())
    };
    let seconds = header(response, "retry-after").and_then(|text| text.parse().ok());
    seconds.or_else(until_reset).map(Duration::from_secs)
}

/// Where a redirect from `url` leads.
fn follow(url: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (url.scheme_str()?, url.authority()?);
    let (folder, _) = url.path().rsplit_once('/')?;
    let has_scheme = location.split(['/', '?']).next()?.ends_with(':');
    let whole = match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{folder}/{location}"),
    };
    whole.parse().ok()
}

/// What a failure of the connection to `host` means.
pub(super) fn broken(error: ureq::Error, host: &str) -> Failure {
    use ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable, TimedOut};
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Timeout};
    let io_kind = match &error {
        Io(cause) => Some(cause.kind()),
        _ => None,
    };
    let cause = excerpt(&error, 160);
    match (error, io_kind) {
        (Timeout(_), _) | (_, Some(TimedOut)) => {
            Kind::Silent.because(format!("{host} did not answer in time"))
        }
        (HostNotFound | ConnectionFailed | ConnectProxyFailed(_), _)
        | (_, Some(ConnectionRefused | HostUnreachable | NetworkUnreachable)) => {
            let advice = "check the network, and any HTTPS_PROXY or HF_ENDPOINT";
            Kind::Unreachable.because(format!("{host} cannot be reached ({cause}): {advice}"))
        }
        // The error of rustls comes wrapped in an `io::Error`.
        _ if cause.contains("certificate") => Kind::Lasting.because(format!(
            "{host} is not trusted ({cause}): {}",
            trust_advice()
        )),
        _ => Kind::Passing.because(format!("the connection to {host} broke ({cause})")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_redirect_keeps_the_origin_only_with_the_same_scheme_host_and_port() {
        let from: Uri = "https://hub.test/a/b?c=/d".parse().unwrap();
        for (location, expected, is_same) in [
            ("/x?u=http://y", "https://hub.test/x?u=http://y", true),
            ("x", "https://hub.test/a/x", true),
            ("https://HUB.test:443/x", "https://HUB.test:443/x", true),
            ("//cdn.hub.test/x", "https://cdn.hub.test/x", false),
            ("http://hub.test/x", "http://hub.test/x", false),
            ("https://hub.test:8/x", "https://hub.test:8/x", false),
        ] {
            let to = follow(&from, location).unwrap();
            assert_eq!(to, expected);
            assert_eq!(Origin::of(&to) == Origin::of(&from), is_same, "{to}");
        }
    }
}
