//! Holds requests until the daemon has started. If that takes long, it answers `/healthz` and
//! `/v1/status` itself.

use std::{convert::Infallible, sync::OnceLock};

use axum::{
    Router,
    http::{Method, Request},
    response::{IntoResponse, Response},
};
use hyper::{body::Incoming, service::Service};
use hyper_util::service::TowerToHyperService;

use super::{json, monitoring};
use crate::services::{Services, Startup};

/// Which routes a listener serves.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Routes {
    All,
    Monitoring,
}

pub struct Gate {
    startup: Startup,
    routes: Routes,
    router: OnceLock<TowerToHyperService<Router>>,
}

impl Gate {
    pub fn new(startup: Startup, routes: Routes) -> Self {
        Self { startup, routes, router: OnceLock::new() }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Result<Response, Infallible> {
        if let Some(router) = self.router.get() {
            return router.call(request).await;
        }
        let route = Some(request.uri().path()).filter(|_| request.method() == Method::GET);
        let is_health = route == Some("/healthz");
        // With a parameter it waits for the router, which refuses it.
        let is_status =
            route == Some("/v1/status") && request.uri().query().is_none_or(str::is_empty);
        // This is boxed so that it does not make the future of every later request larger.
        let waited = Box::pin(async {
            tokio::select! {
                biased;
                services = self.startup.services() => Ok(self.open(services)),
                is_healthy = self.startup.early_health(), if is_health => {
                    Err(monitoring::health_answer(is_healthy).into_response())
                }
                status = self.startup.early_status(), if is_status && self.routes == Routes::All => {
                    Err(json(&*status))
                }
            }
        });
        match waited.await {
            Ok(router) => router.call(request).await,
            Err(early) => Ok(early),
        }
    }

    fn open(&self, services: Services) -> &TowerToHyperService<Router> {
        self.router.get_or_init(|| {
            TowerToHyperService::new(match self.routes {
                Routes::All => super::router(services),
                Routes::Monitoring => monitoring::routes().with_state(services),
            })
        })
    }
}
