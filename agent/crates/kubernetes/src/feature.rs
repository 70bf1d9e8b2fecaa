//! Shows in `status` whether each use of the API server works, and says when to try again if it does not.

use std::time::Duration;

use mountscope_engine::Handle;
use mountscope_model::{backoff::Backoff, errors::one_line, features::Features};

use super::{credentials::KubeconfigFault, error::ApiServerError};

/// All the nodes of a cluster fail at the same moment. The wide jitter keeps them from coming back together.
const BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(500), Duration::from_secs(30)).with_jitter(0.5);

/// One use of the API server. Each can fail by itself, and so is a feature of its own in `status`.
pub struct ApiFeature {
    features: Features,
    name: &'static str,
    /// What RBAC must allow for it.
    needs: &'static str,
    backoff: Backoff,
}

impl ApiFeature {
    fn new(engine: &Handle, name: &'static str, needs: &'static str) -> Self {
        Self { features: engine.features().clone(), name, needs, backoff: BACKOFF }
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

    pub fn turn_on(&self) {
        self.features.on(self.name);
    }

    /// `remedy` must complete the sentence "To get it, ...".
    pub fn turn_off(&self, reason: &str, remedy: &str) {
        self.features.off(self.name, reason.to_owned(), remedy);
    }

    /// Takes the feature out of `status` if it is off there, because nothing is left for it to try.
    pub fn withdraw_if_off(&self) {
        if self.features.get(self.name).is_some_and(|feature| !feature.on) {
            self.features.withdraw(self.name);
        }
    }

    /// Reports a failure, and gives the time to wait before the next request.
    pub fn report_failure(&mut self, failure: &ApiServerError) -> Duration {
        self.turn_off(&one_line(failure), &self.remedy(failure));
        self.backoff.next_delay_at_least(failure.retry_after())
    }

    /// Counts a failure without reporting it, and gives the time to wait, unless it follows another failure.
    pub fn excuse_once(&mut self, failure: &ApiServerError) -> Option<Duration> {
        let is_first = self.backoff.failures() == 0;
        is_first.then(|| self.backoff.next_delay_at_least(failure.retry_after()))
    }

    /// Reports a failure that may concern only one namespace.
    pub fn report_failure_in(&self, namespace: &str, failure: &ApiServerError) {
        self.turn_off(
            &format!("in the namespace {namespace}, {}", one_line(failure)),
            &format!("see that no webhook or quota there refuses it, and {}", self.remedy(failure)),
        );
    }

    /// Makes the pause after the next failure a short one again.
    pub fn reset_backoff(&mut self) {
        self.backoff.reset();
    }

    fn remedy(&self, failure: &ApiServerError) -> String {
        let remedy = match failure {
            _ if failure.code() == Some(403) => {
                return format!(
                    "allow the daemon's account to {}, as the Helm chart does",
                    self.needs
                );
            }
            _ if failure.code() == Some(401) => {
                "give the daemon a token or a certificate that the API server accepts"
            }
            ApiServerError::NoCredentials
            | ApiServerError::ServiceAccount(_)
            | ApiServerError::TokenFile(..)
            | ApiServerError::Kubeconfig(KubeconfigFault::CredentialPlugin) => {
                "run the daemon in a pod that has its service account's token, or set KUBECONFIG to a \
                 file with a token or a client certificate"
            }
            ApiServerError::Anonymous(_) => {
                "give the user of its current context a token, or a client certificate and an https:// server"
            }
            ApiServerError::Kubeconfig(_)
            | ApiServerError::NotAToken
            | ApiServerError::EmptyToken => "correct that file, which the daemon keeps reading",
            ApiServerError::TooLarge(_) => {
                "delete this node's finished pods if it has thousands, or else check what answers at that address"
            }
            ApiServerError::TimedOut
            | ApiServerError::Refused { .. }
            | ApiServerError::NotUnderstood
            | ApiServerError::Client(_) => {
                "check the API server and the network; the daemon keeps trying"
            }
        };
        remedy.to_owned()
    }
}
