//! What can go wrong between us and the API server.

use std::{io, time::Duration};

use kube::core::Status;

use super::credentials::KubeconfigFault;

/// A proxy can answer with a whole page. This much of it is shown.
const MAX_QUOTED_CHARS: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum ApiServerError {
    #[error("the daemon is not in a pod, and KUBECONFIG is not set")]
    NoCredentials,
    #[error("the pod's service account cannot be used")]
    ServiceAccount(#[from] kube::config::InClusterError),
    #[error("KUBECONFIG cannot be used")]
    Kubeconfig(#[from] KubeconfigFault),
    #[error("the request went without credentials, since KUBECONFIG has none for this server")]
    Anonymous(#[source] Box<Self>),
    #[error("cannot read a token from {0}")]
    TokenFile(String, #[source] io::Error),
    #[error("the token has a line break or a control character in it")]
    NotAToken,
    #[error("the token is empty")]
    EmptyToken,
    #[error("the API server has not answered in time")]
    TimedOut,
    #[error("the API server has answered with status {}: {:.MAX_QUOTED_CHARS$}", .status.code, .status.message)]
    Refused { status: Box<Status>, retry_after: Option<Duration> },
    #[error("the API server's answer is over the limit of {} MiB", .0 >> 20)]
    TooLarge(usize),
    /// The parser's own message is left out, because it can quote a pod's secrets.
    #[error("the answer is not what an API server would send")]
    NotUnderstood,
    #[error("cannot talk to the API server")]
    Client(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl From<kube::Error> for ApiServerError {
    fn from(error: kube::Error) -> Self {
        match error {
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

impl ApiServerError {
    /// The HTTP status, if the server has answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused { status, .. } = self { Some(status.code) } else { None }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Refused { retry_after, .. } = self { *retry_after } else { None }
    }
}
