//! What can go wrong between us and the API server, how `status` tells of it, and when to try again.

use std::{io, time::Duration};

use kube::{config::KubeconfigError, core::Status};

use crate::{engine::Handle, errors::one_line};

const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(600);
/// A proxy can answer with a whole page. This much of it is shown.
const MOST_QUOTED: usize = 400;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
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
    Silent,
    #[error("the API server has answered with status {}: {:.MOST_QUOTED$}", .0.code, .0.message)]
    Refused(Box<Status>),
    #[error("cannot talk to the API server")]
    Client(#[source] Box<dyn std::error::Error + Send + Sync>),
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            kube::Error::Service(cause) => Self::Client(cause),
            other => Self::Client(other.into()),
        }
    }
}

impl From<kube::core::request::Error> for Failure {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Client(error.into())
    }
}

impl From<KubeconfigError> for Failure {
    fn from(error: KubeconfigError) -> Self {
        match error {
            KubeconfigError::Parse(_) => Self::NotAKubeconfig,
            other => Self::Kubeconfig(other),
        }
    }
}

impl Failure {
    /// The HTTP status, if the server has answered.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(status) = self { Some(status.code) } else { None }
    }

    fn retry_after(&self) -> Option<Duration> {
        let Self::Refused(status) = self else { return None };
        let seconds = status.details.as_ref()?.retry_after_seconds;
        Some(Duration::from_secs(seconds.into()).min(LONGEST_RETRY_AFTER))
    }
}

/// One use of the API server. Each can fail by itself, and so is a feature of its own in `status`.
pub struct Part {
    engine: Handle,
    feature: &'static str,
    /// What RBAC must allow for it.
    needs: &'static str,
    /// What `status` shows at present: `Err` has the reason for being off.
    shown: Option<Result<(), String>>,
    failures: u32,
}

impl Part {
    fn new(engine: &Handle, feature: &'static str, needs: &'static str) -> Self {
        Self { engine: engine.clone(), feature, needs, shown: None, failures: 0 }
    }

    pub fn pods(engine: &Handle) -> Self {
        Self::new(engine, "kubernetes", "list and watch pods")
    }

    pub fn claims(engine: &Handle) -> Self {
        Self::new(engine, "kubernetes_claims", "get persistentvolumeclaims")
    }

    pub fn volumes(engine: &Handle) -> Self {
        Self::new(engine, "kubernetes_volumes", "get persistentvolumes")
    }

    pub fn events(engine: &Handle) -> Self {
        Self::new(engine, "kubernetes_events", "create and patch events in events.k8s.io")
    }

    pub fn works(&mut self) {
        if self.shown.replace(Ok(())) != Some(Ok(())) {
            self.engine.report_feature_on(self.feature);
        }
    }

    /// `remedy` must complete the sentence "To get it, ...".
    pub fn is_off(&mut self, reason: &str, remedy: &str) {
        if self.shown.replace(Err(reason.to_owned())) != self.shown {
            self.engine.report_feature_off(self.feature, reason.to_owned(), remedy);
        }
    }

    /// Takes the part out of `status` if it is off there, because nothing is left for it to try.
    pub fn is_idle(&mut self) {
        if self.shown.take_if(|shown| shown.is_err()).is_some() {
            self.engine.withdraw_feature(self.feature);
        }
    }

    /// Reports a failure, and gives the time to wait before the next request.
    pub fn has_failed(&mut self, failure: &Failure) -> Duration {
        let remedy = match failure {
            _ if failure.code() == Some(403) => {
                format!("allow the daemon's account to {}, as the Helm chart does", self.needs)
            }
            _ if failure.code() == Some(401) => {
                "give the daemon a token or a certificate that the API server accepts".to_owned()
            }
            Failure::NotAKubeconfig | Failure::Kubeconfig(_) | Failure::NoUrl | Failure::NotAToken => {
                "correct that file, which the daemon keeps reading".to_owned()
            }
            Failure::Silent | Failure::Refused(_) | Failure::Client(_) => {
                "check the API server and the network; the daemon keeps trying".to_owned()
            }
            _ => "run the daemon in a pod that has its service account's token, or set KUBECONFIG to a \
                  file with a token or a client certificate"
                .to_owned(),
        };
        self.is_off(&one_line(failure), &remedy);
        let backoff = Duration::from_millis(500 << self.failures.min(8)).min(LONGEST_PAUSE);
        self.failures += 1;
        // All the nodes of a cluster fail at the same moment, and must not all come back at one.
        backoff.mul_f64(0.5 + fastrand::f64() / 2.0).max(failure.retry_after().unwrap_or_default())
    }

    /// Makes the pause after the next failure a short one again.
    pub fn reset_backoff(&mut self) {
        self.failures = 0;
    }
}
