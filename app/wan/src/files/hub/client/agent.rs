//! Connections: whom TLS trusts, and how names are resolved.

use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::{env, thread};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout, time};
use ureq::{Agent, Proxy, ProxyProtocol};

/// The roots are hundreds of files, so they are read only when TLS is needed.
#[derive(Default)]
pub(super) struct Agents {
    plain: OnceLock<Agent>,
    secure: OnceLock<Agent>,
}

impl Agents {
    pub(super) fn for_url(&self, url: &Uri) -> &Agent {
        let proxy = Proxy::try_from_env().map(|proxy| proxy.protocol());
        if url.scheme_str() == Some("https") || proxy == Some(ProxyProtocol::Https) {
            self.secure.get_or_init(|| agent(roots()))
        } else {
            self.plain.get_or_init(|| agent(Vec::new()))
        }
    }
}

fn agent(roots: Vec<Certificate<'static>>) -> Agent {
    let tls = TlsConfig::builder().root_certs(RootCerts::from(roots));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .user_agent(concat!("heterovdiff/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0);
    Agent::with_parts(config.build(), DefaultConnector::new(), TimedResolver)
}

/// Those of `SSL_CERT_FILE` and `SSL_CERT_DIR`, the system's, and Mozilla's for a system with none.
fn roots() -> Vec<Certificate<'static>> {
    let mut found = rustls_native_certs::load_native_certs().certs;
    // Either variable hides the system's from that call.
    if env::var_os("SSL_CERT_FILE").is_some() || env::var_os("SSL_CERT_DIR").is_some() {
        for folder in openssl_probe::candidate_cert_dirs() {
            found.extend(rustls_native_certs::load_certs_from_paths(None, Some(folder)).certs);
        }
    }
    let all = found.iter().chain(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
    all.map(|der| Certificate::from_der(der).to_owned())
        .collect()
}

/// What to do about a server that [`roots`] do not vouch for.
pub(super) fn trust_advice() -> String {
    let named = env::var_os("SSL_CERT_FILE").filter(|path| !path.is_empty());
    if let Some(path) = named.map(PathBuf::from)
        && let Err(why) = heterovdiff_files::open_regular(&path)
    {
        return format!(
            "SSL_CERT_FILE names {}, which cannot be read: {why}",
            path.display()
        );
    }
    "behind a proxy or mirror with an authority of its own, set SSL_CERT_FILE to a PEM file of \
     that authority's certificate"
        .into()
}

/// A look-up can be given up on only from another thread. ureq's own panics if that cannot start.
#[derive(Debug)]
struct TimedResolver;

impl Resolver for TimedResolver {
    fn resolve(
        &self,
        url: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let (url, config, mut endless) = (url.clone(), config.clone(), timeout);
        endless.after = time::Duration::NotHappening;
        let (sender, receiver) = mpsc::channel();
        let look_up = move || {
            let found = DefaultResolver::default().resolve(&url, &config, endless);
            _ = sender.send(found.map_err(|_| ureq::Error::HostNotFound));
        };
        if thread::Builder::new().spawn(look_up.clone()).is_err() {
            look_up();
        }
        let found = receiver.recv_timeout(*timeout.after);
        found.unwrap_or(Err(ureq::Error::Timeout(timeout.reason)))
    }
}
