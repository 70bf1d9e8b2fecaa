//! What can go wrong between us and the API server.

use std::{io, time::Duration};

use kube::{config::KubeconfigError, core::Status};

/// A proxy can answer with a whole page. This much of it is shown.
const MAX_QUOTED_CHARS: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum ApiServerError {
    #[error("the daemon is not in a pod, and KUBECONFIG is not set")]
    NoCredentials,
    #[error("the pod's service account cannot be used")]
    ServiceAccount(#[from] kube::config::InClusterError),
    /// The parser's own message is left out, because it quotes the file with its secrets.
    #[error("the file that KUBECONFIG names is not a kubeconfig")]
    NotAKubeconfig,
    #[error("KUBECONFIG cannot be used")]
    Kubeconfig(#[source] KubeconfigError),
    #[error("KUBECONFIG has a program fetch its credentials, and the daemon runs none")]
    CredentialPlugin,
    #[error("cannot read a token from {0}")]
    TokenFile(String, #[source] io::Error),
    #[error("the token has a line break or a control character in it")]
    NotAToken,
    #[error("the server in KUBECONFIG must be an https:// or http:// URL")]
    NoUrl,
    #[error("the API server has not answered in time")]
    TimedOut,
    #[error("the API server has answered with status {}: {:.MAX_QUOTED_CHARS$}", .0.code, .0.message)]
    Refused(Box<Status>),
    #[error("cannot talk to the API server")]
    Client(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl From<kube::Error> for ApiServerError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            kube::Error::Service(cause) => Self::Client(cause),
            other => Self::Client(other.into()),
        }
    }
}

impl From<kube::core::request::Error> for ApiServerError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Client(error.into())
    }
}

impl From<KubeconfigError> for ApiServerError {
    fn from(error: KubeconfigError) -> Self {
        match error {
            KubeconfigError::Parse(_) => Self::NotAKubeconfig,
            other => Self::Kubeconfig(other),
        }
    }
}

impl ApiServerError {
    /// The HTTP status, if the server has answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        let Self::Refused(status) = self else { return None };
        let seconds = status.details.as_ref()?.retry_after_seconds;
        Some(Duration::from_secs(seconds.into()))
    }
}
