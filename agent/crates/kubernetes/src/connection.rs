//! Finds the API server and our credentials, and sends requests with a time limit.

use std::{cell::RefCell, env, fs, path::PathBuf, time::Duration};

use futures_util::Stream;
use hyper::{
    Request,
    header::{AUTHORIZATION, HeaderValue, USER_AGENT},
};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
    core::WatchEvent,
};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::error::ApiServerError;

/// How long the API server gets to answer a request.
pub const TIMEOUT: Duration = Duration::from_secs(10);

/// Where the address of the API server and our credentials are to be found.
pub enum Credentials {
    Kubeconfigs(Vec<PathBuf>),
    ServiceAccount,
    Missing,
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

    async fn load(&self) -> Result<Config, ApiServerError> {
        match self {
            Self::Kubeconfigs(files) => {
                // As for kubectl, a list may name files that do not exist.
                let mut present = files.iter().filter(|file| files.len() == 1 || file.exists());
                let merged = present.try_fold(Kubeconfig::default(), |merged, file| {
                    merged.merge(Kubeconfig::read_from(file)?)
                })?;
                Ok(Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await?)
            }
            Self::ServiceAccount => Ok(Config::incluster()?),
            Self::Missing => Err(ApiServerError::NoCredentials),
        }
    }
}

#[derive(Clone)]
struct Session {
    client: Client,
    token: Option<Token>,
}

/// We send the token ourselves. The client would keep an old one for a minute, and panics on one that
/// ends in a newline.
#[derive(Clone)]
enum Token {
    Fixed(HeaderValue),
    /// The file is read for each request.
    InFile(String),
}

impl Token {
    fn header(self) -> Result<HeaderValue, ApiServerError> {
        match self {
            Self::Fixed(header) => Ok(header),
            Self::InFile(file) => bearer(
                &fs::read_to_string(&file)
                    .map_err(|error| ApiServerError::TokenFile(file, error))?,
            ),
        }
    }
}

pub struct ApiClient {
    credentials: Credentials,
    /// This is dropped at each failure that may be its fault, so that every file is then read afresh.
    session: RefCell<Option<Session>>,
}

impl ApiClient {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, session: RefCell::new(None) }
    }

    pub async fn request<T: DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<T, ApiServerError> {
        self.send(request, async |client, request| client.request(request).await).await
    }

    /// Begins a watch. The time limit applies only until the server has accepted it.
    pub async fn watch<T: Clone + DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<impl Stream<Item = kube::Result<WatchEvent<T>>>, ApiServerError> {
        self.send(request, async |client, request| client.request_events(request).await).await
    }

    async fn send<T>(
        &self,
        mut request: Request<Vec<u8>>,
        exchange: impl AsyncFnOnce(Client, Request<Vec<u8>>) -> kube::Result<T>,
    ) -> Result<T, ApiServerError> {
        let attempt = async {
            let Session { client, token } = self.session().await?;
            if let Some(token) = token {
                request.headers_mut().insert(AUTHORIZATION, token.header()?);
            }
            Ok(exchange(client, request).await?)
        };
        let result = timeout(TIMEOUT, attempt).await.unwrap_or(Err(ApiServerError::TimedOut));
        result.inspect_err(|failure| {
            if matches!(failure.code(), None | Some(401 | 403)) {
                self.session.take();
            }
        })
    }

    async fn session(&self) -> Result<Session, ApiServerError> {
        if let Some(session) = self.session.borrow().clone() {
            return Ok(session);
        }
        let mut config = self.credentials.load().await?;
        // The daemon reaps every child that is not a worker, and would take such a program's exit status.
        if config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some() {
            return Err(ApiServerError::CredentialPlugin);
        }
        // The client would panic on any other.
        if !matches!(config.cluster_url.scheme_str(), Some("http" | "https")) {
            return Err(ApiServerError::NoUrl);
        }
        // The client's own retries would be requests that the rate limit for Events does not count.
        config.default_retry = false;
        let agent = concat!("mountscope/", env!("CARGO_PKG_VERSION"));
        config.headers.push((USER_AGENT, HeaderValue::from_static(agent)));
        let token = match (config.auth_info.token_file.take(), config.auth_info.token.take()) {
            (Some(file), _) => Some(Token::InFile(file)),
            (None, Some(token)) => Some(Token::Fixed(bearer(token.expose_secret())?)),
            (None, None) => None,
        };
        let session = Session { client: Client::try_from(config)?, token };
        self.session.replace(Some(session.clone()));
        Ok(session)
    }
}

fn bearer(token: &str) -> Result<HeaderValue, ApiServerError> {
    let header = format!("Bearer {}", token.trim_start_matches('\u{feff}').trim());
    let mut header = HeaderValue::try_from(header).map_err(|_| ApiServerError::NotAToken)?;
    header.set_sensitive(true);
    Ok(header)
}
