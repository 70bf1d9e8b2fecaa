//! Opens connections to the collector for either protocol: TCP, then a proxy's tunnel if there is a proxy,
//! and then TLS if the URL begins with `https://`.

use std::{sync::Arc, time::Duration};

use hyper::{HeaderMap, Uri, header};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::connect::{HttpConnector, proxy::Tunnel},
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt, util::BoxCloneSyncService};

use super::USER_AGENT;

/// A stream that leads to the collector. It has TLS of its own only if it is a tunnel through an
/// `https://` proxy.
type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

pub type Connector = HttpsConnector<BoxCloneSyncService<Uri, Stream, BoxError>>;

/// `timeout` is the time for a whole request.
pub fn new(tls: ClientConfig, proxy: Option<Intercept>, timeout: Option<Duration>) -> Connector {
    let tls = Arc::new(tls);
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // This is shared among a name's addresses, so that a silent one does not use up all the time. It ends
    // before the request's timeout, so that the same failure always has the same message.
    tcp.set_connect_timeout(timeout.map(|timeout| timeout.mul_f64(0.9)));
    let stream = match proxy {
        None => BoxCloneSyncService::new(tcp.map_response(Stream::Http).map_err(BoxError::from)),
        Some(proxy) => {
            let mut headers = HeaderMap::from_iter([(header::USER_AGENT, USER_AGENT)]);
            if let Some(credentials) = proxy.basic_auth() {
                headers.insert(header::PROXY_AUTHORIZATION, credentials.clone());
            }
            let to_proxy = HttpsConnector::from((tcp, tls.clone()));
            let tunnel = Tunnel::new(proxy.uri().clone(), to_proxy).with_headers(headers);
            BoxCloneSyncService::new(tunnel.map_err(BoxError::from))
        }
    };
    HttpsConnector::from((stream, tls))
}
