//! Finds the address of the API server and our credentials.

mod certificate;
mod kubeconfig;
mod token;

use std::{env, path::PathBuf};

use kube::Config;

pub use self::{kubeconfig::KubeconfigFault, token::Token};
use super::error::ApiServerError;

/// Where the address of the API server and our credentials are to be found.
pub enum Credentials {
    Kubeconfigs(Vec<PathBuf>),
    ServiceAccount,
    Missing,
}

/// How to reach the API server.
pub(crate) struct Access {
    /// This has no token, since that is sent apart.
    pub config: Config,
    pub token: Option<Token>,
}

impl Credentials {
    /// Call this before the working directory is changed.
    pub fn from_environment() -> Self {
        let list = env::var_os("KUBECONFIG").unwrap_or_default();
        let files: Vec<PathBuf> = env::split_paths(&list).flat_map(std::path::absolute).collect();
        if !files.is_empty() {
            Self::Kubeconfigs(files)
        } else if env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
            Self::ServiceAccount
        } else {
            Self::Missing
        }
    }

    pub(crate) fn load(&self) -> Result<Access, ApiServerError> {
        certificate::allow_every_version();
        let mut config = match self {
            Self::Kubeconfigs(files) => kubeconfig::load(files)?,
            Self::ServiceAccount => Config::incluster()?,
            Self::Missing => return Err(ApiServerError::NoCredentials),
        };
        let token = Token::take_from(&mut config.auth_info);
        Ok(Access { config, token })
    }
}

impl Access {
    /// Whether requests will say nothing of who makes them. That is right only behind a proxy such as kubectl's.
    pub fn is_anonymous(&self) -> bool {
        let user = &self.config.auth_info;
        let has_password = user.username.is_some() && user.password.is_some();
        let has_certificate =
            user.client_certificate.is_some() || user.client_certificate_data.is_some();
        let shows_certificate =
            has_certificate && self.config.cluster_url.scheme_str() == Some("https");
        self.token.is_none() && !has_password && !shows_certificate
    }
}
