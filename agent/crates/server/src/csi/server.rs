//! Serves gRPC on the plugin's sockets, and answers the methods that concern no volume.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{Request, Response, body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::sleep,
};
use tonic::{Status, body::Body, server::Grpc};
use tonic_prost::ProstCodec;

use super::{
    Plugin, Socket,
    messages::{
        Choice, GET_VOLUME_STATS, NodeCapabilities, NodeCapability, NodeInfo, PluginInfo,
        Readiness, RegistrationInfo, RegistrationStatus, SINGLE_NODE_MULTI_WRITER,
    },
    node::CsiCall,
};
use crate::services::Peer;

/// kubelet opens a connection for each call. Further ones wait in the socket's backlog.
const MAX_CONNECTIONS: usize = 2048;
/// A request may carry a whole Secret, which can have 1 MiB.
const MAX_REQUEST_BYTES: usize = 2 << 20;

pub async fn serve(socket: Socket, listener: UnixListener) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let connection = serve_connection(socket.clone(), stream);
                tokio::spawn(async move { (connection.await, slot) });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection from kubelet: {error}");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn serve_connection(socket: Socket, stream: UnixStream) {
    let peer = Arc::new(Peer::of(&stream));
    let service = service_fn(|request| {
        let socket = socket.clone();
        let peer = peer.clone();
        Box::pin(async move {
            Ok::<_, Infallible>(match &socket {
                Socket::Csi(plugin) => answer_csi(plugin, &peer, request).await,
                Socket::Registration(plugin) => answer_registration(plugin, request).await,
            })
        })
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service);
    if let Err(error) = connection.await {
        tracing::debug!("a connection to the CSI plugin failed: {error}");
    }
}

async fn answer_csi(plugin: &Plugin, peer: &Peer, request: Request<Incoming>) -> Response<Body> {
    let call = &CsiCall { plugin, peer, caller_timeout: timeout_of(&request) };
    match request.uri().path() {
        "/csi.v1.Identity/GetPluginInfo" => {
            let vendor_version = env!("CARGO_PKG_VERSION").to_owned();
            constant(request, PluginInfo { name: plugin.name.clone(), vendor_version }).await
        }
        // There is no controller, and a volume can be reached from any node.
        "/csi.v1.Identity/GetPluginCapabilities" => constant(request, ()).await,
        "/csi.v1.Identity/Probe" => {
            unary(request, |()| async { Ok(Readiness { ready: Some(call.is_ready()?) }) }).await
        }
        "/csi.v1.Node/NodeGetInfo" => {
            constant(request, NodeInfo { node_id: plugin.node.clone() }).await
        }
        "/csi.v1.Node/NodeGetCapabilities" => {
            let capability = |value| NodeCapability { rpc: Some(Choice { value }) };
            let capabilities = [GET_VOLUME_STATS, SINGLE_NODE_MULTI_WRITER].map(capability).into();
            constant(request, NodeCapabilities { capabilities }).await
        }
        "/csi.v1.Node/NodePublishVolume" => unary(request, |message| call.publish(message)).await,
        "/csi.v1.Node/NodeUnpublishVolume" => {
            unary(request, |message| call.unpublish(message)).await
        }
        "/csi.v1.Node/NodeGetVolumeStats" => unary(request, |message| call.stats(message)).await,
        _ => unimplemented(),
    }
}

async fn answer_registration(plugin: &Plugin, request: Request<Incoming>) -> Response<Body> {
    match request.uri().path() {
        "/pluginregistration.Registration/GetInfo" => {
            let info = RegistrationInfo {
                kind: "CSIPlugin".to_owned(),
                name: plugin.name.clone(),
                endpoint: plugin.endpoint.display().to_string(),
                supported_versions: vec!["1.0.0".to_owned()],
            };
            constant(request, info).await
        }
        "/pluginregistration.Registration/NotifyRegistrationStatus" => {
            let record = |RegistrationStatus { plugin_registered, error }| async move {
                plugin
                    .registration
                    .send_replace(Some(plugin_registered.then_some(()).ok_or(error)));
                Ok(())
            };
            unary(request, record).await
        }
        _ => unimplemented(),
    }
}

fn unimplemented() -> Response<Body> {
    Status::unimplemented("mountscope is a node plugin that stages nothing and has no controller")
        .into_http()
}

async fn constant(request: Request<Incoming>, answer: impl Message + 'static) -> Response<Body> {
    unary(request, |()| async { Ok(answer) }).await
}

/// Decodes a request, has `method` answer it, and encodes that answer.
async fn unary<Input, Output, Work>(
    request: Request<Incoming>,
    method: impl FnOnce(Input) -> Work,
) -> Response<Body>
where
    Input: Message + Default + 'static,
    Output: Message + 'static,
    Work: Future<Output = Result<Output, Status>>,
{
    // tonic calls the service once, but wants one that could be called again.
    let mut method = Some(method);
    let service = tower::service_fn(|request: tonic::Request<Input>| {
        let work = method.take().map(|method| method(request.into_inner()));
        async {
            work.ok_or_else(|| Status::internal("asked twice"))?.await.map(tonic::Response::new)
        }
    });
    let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_REQUEST_BYTES);
    grpc.unary(service, request).await
}

/// How long the caller will wait. gRPC writes that as a number and a letter for its unit.
fn timeout_of(request: &Request<Incoming>) -> Option<Duration> {
    let text = request.headers().get("grpc-timeout")?.to_str().ok()?;
    let (number, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(number.parse().ok()?)
}
