//! Reads kubeconfigs as kubectl does, and names what is wrong with one.
//!
//! kube parses and merges the files. Unlike kubectl, it takes an empty field for one that is set, and allows no line
//! break in base64. It also takes a user that does not exist for one without credentials.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{
    Config,
    config::{AuthInfo, Cluster, Kubeconfig, KubeconfigError},
};
use secrecy::ExposeSecret;

use super::certificate;

/// Each of these follows the words "KUBECONFIG cannot be used". None quotes a secret.
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigFault {
    /// The parser's own message is left out, because it quotes the file.
    #[error("{} is not a kubeconfig{}", .0.display(), .1.map(|line| format!(" (see line {line})")).unwrap_or_default())]
    Syntax(PathBuf, Option<u64>),
    #[error("{} is in UTF-16, and ends in half a character", .0.display())]
    HalfCharacter(PathBuf),
    #[error("it has no user named {0}, which its current context names")]
    UnknownUser(String),
    #[error("it has a program fetch its credentials, and the daemon runs none")]
    CredentialPlugin,
    #[error("its server must be an https:// or http:// URL")]
    NoUrl,
    #[error("its {0}-data is not base64")]
    NotBase64(&'static str),
    #[error("cannot read its {0} from {1}")]
    File(&'static str, String, #[source] io::Error),
    #[error("its {0} has no certificate in PEM format")]
    NoCertificate(&'static str),
    #[error("its user has a client-certificate, but no client-key")]
    NoKey,
    #[error("its client-key has no private key in PEM format, or only an encrypted one")]
    UnreadableKey,
    #[error(
        "its client-key must be RSA of 2,048 to 8,192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519"
    )]
    UnsupportedKey,
    #[error("its client-key is not the key of its client-certificate")]
    WrongKey,
    #[error(transparent)]
    Other(#[from] KubeconfigError),
}

pub fn load(files: &[PathBuf]) -> Result<Config, KubeconfigFault> {
    // A list may name files that do not exist, as long as one does.
    let is_any_present = files.iter().any(|file| file.exists());
    let mut merged = Kubeconfig::default();
    for file in files.iter().filter(|file| !is_any_present || file.exists()) {
        merged = merged.merge(read(file)?)?;
    }
    check_user_exists(&merged)?;
    let mut config = Config::try_from(merged)?;
    // The daemon reaps every child that is not a worker, and would take such a program's exit status.
    if config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some() {
        return Err(KubeconfigFault::CredentialPlugin);
    }
    // kube would panic on any other.
    if !matches!(config.cluster_url.scheme_str(), Some("http" | "https")) {
        return Err(KubeconfigFault::NoUrl);
    }
    if config.root_cert.as_ref().is_some_and(Vec::is_empty) && !config.accept_invalid_certs {
        return Err(KubeconfigFault::NoCertificate("certificate-authority"));
    }
    check_identity(&mut config.auth_info)?;
    Ok(config)
}

fn read(file: &Path) -> Result<Kubeconfig, KubeconfigFault> {
    // kube would panic on such a file, which is what appending a line to one from PowerShell can give.
    let is_cut = |bytes: Vec<u8>| {
        matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) && bytes.len() % 2 == 1
    };
    if fs::read(file).is_ok_and(is_cut) {
        return Err(KubeconfigFault::HalfCharacter(file.to_owned()));
    }
    let mut config = Kubeconfig::read_from(file).map_err(|error| match error {
        KubeconfigError::Parse(error) => {
            KubeconfigFault::Syntax(file.to_owned(), error.location().map(|place| place.line()))
        }
        other => other.into(),
    })?;
    let directory = file.parent().unwrap_or(file);
    [&mut config.current_context, &mut config.kind, &mut config.api_version]
        .into_iter()
        .for_each(tidy_text);
    for context in config.contexts.iter_mut().filter_map(|named| named.context.as_mut()) {
        tidy_text(&mut context.user);
    }
    for cluster in config.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
        tidy_cluster(cluster, directory);
    }
    for user in config.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        tidy_user(user, directory);
    }
    Ok(config)
}

fn tidy_cluster(cluster: &mut Cluster, directory: &Path) {
    tidy_text(&mut cluster.server);
    tidy_text(&mut cluster.tls_server_name);
    tidy_path(&mut cluster.certificate_authority, directory);
    cluster.certificate_authority_data =
        cluster.certificate_authority_data.as_deref().and_then(unwrapped);
}

fn tidy_user(user: &mut AuthInfo, directory: &Path) {
    [&mut user.username, &mut user.impersonate, &mut user.impersonate_uid]
        .into_iter()
        .for_each(tidy_text);
    for path in [&mut user.token_file, &mut user.client_certificate, &mut user.client_key] {
        tidy_path(path, directory);
    }
    user.token.take_if(|token| token.expose_secret().is_empty());
    user.client_certificate_data = user.client_certificate_data.as_deref().and_then(unwrapped);
    user.client_key_data =
        user.client_key_data.take().and_then(|key| Some(unwrapped(key.expose_secret())?.into()));
}

fn tidy_text(field: &mut Option<String>) {
    field.take_if(|text| text.is_empty());
}

/// kube has already resolved the path, so an empty one has become the kubeconfig's directory.
fn tidy_path(field: &mut Option<String>, directory: &Path) {
    field.take_if(|path| Path::new(path) == directory);
}

/// The base64 without its white space, unless nothing is left.
fn unwrapped(base64: &str) -> Option<String> {
    Some(base64.split_ascii_whitespace().collect::<String>()).filter(|joined| !joined.is_empty())
}

fn check_user_exists(config: &Kubeconfig) -> Result<(), KubeconfigFault> {
    let current =
        config.contexts.iter().find(|named| Some(&named.name) == config.current_context.as_ref());
    match current.and_then(|named| named.context.as_ref()?.user.as_ref()) {
        Some(user) if config.auth_infos.iter().all(|named| named.name != *user) => {
            Err(KubeconfigFault::UnknownUser(user.clone()))
        }
        _ => Ok(()),
    }
}

/// Checks the client certificate and its key. As for kubectl, a key without a certificate is ignored.
fn check_identity(user: &mut AuthInfo) -> Result<(), KubeconfigFault> {
    let data = user.client_certificate_data.as_deref();
    let Some(certificate) =
        contents("client-certificate", data, user.client_certificate.as_deref())?
    else {
        user.client_key = None;
        user.client_key_data = None;
        return Ok(());
    };
    let data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key =
        contents("client-key", data, user.client_key.as_deref())?.ok_or(KubeconfigFault::NoKey)?;
    certificate::check(&certificate, &key)
}

/// The value of a field that can be given as base64 or as a file.
fn contents(
    field: &'static str,
    data: Option<&str>,
    file: Option<&str>,
) -> Result<Option<Vec<u8>>, KubeconfigFault> {
    let decode = |data| BASE64_STANDARD.decode(data).map_err(|_| KubeconfigFault::NotBase64(field));
    let read = |file: &str| {
        fs::read(file).map_err(|error| KubeconfigFault::File(field, file.to_owned(), error))
    };
    data.map(decode).or_else(|| file.map(read)).transpose()
}
