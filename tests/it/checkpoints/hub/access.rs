//! Tokens, gated repositories and TLS.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::*;

#[test]
fn the_token_goes_only_to_the_hub() {
    let hub = Hub::start();
    hub.converts(&mut hub.convert());
    let requests = hub.server.state().requests.clone();
    assert!(requests.iter().any(|request| request.is_to_storage));
    for request in requests {
        let expected = (!request.is_to_storage).then_some(TOKEN);
        assert_eq!(request.token.as_deref(), expected, "{request:?}");
    }
}

#[test]
fn the_saved_token_is_found_where_python_keeps_it() {
    let hub = Hub::start();
    hub.home.write("home/token", "saved\n");
    hub.home.write("elsewhere", "named");
    for (path, expected) in [
        ("", Some("saved")),
        ("~/elsewhere", Some("named")),
        ("absent", None),
    ] {
        let mut convert = hub.command("convert some/other");
        convert.envs([("HF_TOKEN", ""), ("HF_TOKEN_PATH", path)]);
        convert.env("HOME", &hub.home).refuses(&[]);
        let request = hub.server.state().requests.pop().unwrap();
        assert_eq!(request.token.as_deref(), expected);
    }
}

#[test]
fn each_refusal_has_its_own_advice() {
    let hub = Hub::start();
    hub.server.state().repository.is_gated = true;
    for (name, token, words) in [
        ("some/DCM", "", ["401", "gated", "set HF_TOKEN"]),
        ("some/DCM", "hf_other", ["403", "gated", "token's account"]),
        ("some/other", "", ["401", "check the name", "private"]),
        ("some/other", TOKEN, ["404", "check the name", "is valid"]),
        ("some/DCM@v9", TOKEN, ["404", "some/DCM", "revision"]),
        ("some/DCM", "hf_\na", ["token", "control", "HF_TOKEN"]),
    ] {
        let mut convert = hub.command("convert");
        convert.arg(name).env("HF_TOKEN_PATH", "absent");
        let message = convert.env("HF_TOKEN", token).refuses(&words);
        assert!(!message.contains("resume") && !message.contains("hf_"));
    }
    hub.converts(&mut hub.convert());
    // What is in the cache needs no token.
    hub.converts(hub.convert().env("HF_TOKEN", ""));
}

/// Writes `roots/authority.pem`, and returns a server's settings with a certificate signed by it.
fn private_authority(folder: &Folder) -> ServerConfig {
    folder.write("roots/authority.pem", "");
    for own in [
        "-subj /CN=authority -keyout authority.key -out roots/authority.pem",
        "-subj /CN=server -keyout server.key -out server.pem -CA roots/authority.pem \
         -CAkey authority.key -addext basicConstraints=CA:FALSE \
         -addext subjectAltName=IP:127.0.0.1,IP:127.0.0.2",
    ] {
        let mut openssl = Command::new("openssl");
        openssl.flags("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc");
        openssl.flags(own).current_dir(folder).succeeds();
    }
    let certificate = CertificateDer::from_pem_file(folder.join("server.pem")).unwrap();
    let key = PrivateKeyDer::from_pem_file(folder.join("server.key")).unwrap();
    #[allow(deprecated, reason = "its successor wants AWS-LC")]
    let config = ServerConfig::builder().with_no_client_auth();
    config.with_single_cert(vec![certificate], key).unwrap()
}

#[test]
fn tls_trusts_the_systems_roots_and_ssl_cert_file() {
    let keys = Folder::new();
    let tls = Arc::new(private_authority(&keys));
    let server = Server::start(repository(), Some(tls));

    let hub = Hub::on(server.clone());
    let authority = keys.join("roots/authority.pem");
    hub.converts(hub.convert().env("SSL_CERT_FILE", authority));

    let system = format!("mount --bind {}/roots /etc/ssl/certs", keys.display());
    for variables in ["unset SSL_CERT_FILE", "export SSL_CERT_FILE=/dev/null"] {
        let hub = Hub::on(server.clone());
        let mounts = format!("{system}; unset SSL_CERT_DIR; {variables}");
        hub.converts(&mut with_mounts(&mounts, &hub.convert()));
    }

    let hub = Hub::on(server);
    let message = hub.convert().refuses(&["UnknownIssuer", "SSL_CERT_FILE"]);
    assert!(!message.contains("check the name"), "{message}");
    (hub.convert().env("SSL_CERT_FILE", "absent.pem")).refuses(&["absent.pem", "No such file"]);
}
