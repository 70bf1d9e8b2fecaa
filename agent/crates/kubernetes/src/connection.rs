//! Sends requests to the API server, with a time limit.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::Stream;
use hyper::{
    Request,
    header::{AUTHORIZATION, HeaderValue, USER_AGENT},
};
use kube::{Client, client::Body, core::WatchEvent};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{
    answer::{self, MAX_LIST_BYTES, MAX_OBJECT_BYTES},
    credentials::{Access, Credentials, Token},
    error::ApiServerError,
};

/// How long the API server gets to answer a request.
pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Session {
    client: Client,
    token: Option<Token>,
}

pub struct ApiClient {
    credentials: Credentials,
    /// This is dropped at each failure that may be its fault, so that every file is then read afresh.
    session: RefCell<Option<Session>>,
    /// Whether the latest session has no credentials.
    is_anonymous: Cell<bool>,
}

impl ApiClient {
    pub fn new(credentials: Credentials) -> Self {
        Self { credentials, session: RefCell::new(None), is_anonymous: Cell::new(false) }
    }

    /// Sends a request whose answer is one object.
    pub async fn request<T: DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<T, ApiServerError> {
        self.send(request, async |body| answer::parse(body, MAX_OBJECT_BYTES).await).await
    }

    pub async fn list<T: DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<T, ApiServerError> {
        self.send(request, async |body| answer::parse(body, MAX_LIST_BYTES).await).await
    }

    /// Begins a watch. The time limit applies only until the server has accepted it.
    pub async fn watch<T: DeserializeOwned>(
        &self,
        request: Request<Vec<u8>>,
    ) -> Result<impl Stream<Item = Result<WatchEvent<T>, ApiServerError>>, ApiServerError> {
        self.send(request, async |body| Ok(answer::changes(body))).await
    }

    async fn send<T>(
        &self,
        mut request: Request<Vec<u8>>,
        read: impl AsyncFnOnce(Body) -> Result<T, ApiServerError>,
    ) -> Result<T, ApiServerError> {
        let attempt = async {
            let Session { client, token } = self.session()?;
            if let Some(token) = token {
                request.headers_mut().insert(AUTHORIZATION, token.header()?);
            }
            let response = client.send(request.map(Body::from)).await?;
            read(answer::accepted(response).await?).await
        };
        let result = timeout(TIMEOUT, attempt).await.unwrap_or(Err(ApiServerError::TimedOut));
        result.map_err(|failure| {
            if matches!(failure.code(), None | Some(401 | 403)) {
                self.session.take();
            }
            match failure.code() {
                Some(401 | 403) if self.is_anonymous.get() => {
                    ApiServerError::Anonymous(failure.into())
                }
                _ => failure,
            }
        })
    }

    fn session(&self) -> Result<Session, ApiServerError> {
        if let Some(session) = self.session.borrow().clone() {
            return Ok(session);
        }
        let access = self.credentials.load()?;
        if !self.is_anonymous.replace(access.is_anonymous()) && access.is_anonymous() {
            tracing::info!(
                "KUBECONFIG has no credentials for this server, so requests go without any"
            );
        }
        let Access { mut config, token } = access;
        // The client's own retries would be requests that the rate limit for Events does not count.
        config.default_retry = false;
        let agent = concat!("mountscope/", env!("CARGO_PKG_VERSION"));
        config.headers.push((USER_AGENT, HeaderValue::from_static(agent)));
        let session = Session { client: Client::try_from(config)?, token };
        self.session.replace(Some(session.clone()));
        Ok(session)
    }
}
