//! A client for the CSI plugin, in the place of kubelet. It shares no declaration with the plugin: each
//! field has its number from the specification here.

use std::{collections::BTreeMap, path::Path};

use bytes::{Buf, Bytes};
use h2::client::SendRequest;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use tokio::{net::UnixStream, runtime::Runtime, time::timeout};

use crate::WAIT_TIMEOUT;

/// gRPC's status codes.
pub const OK: u32 = 0;
pub const INVALID_ARGUMENT: u32 = 3;
pub const DEADLINE_EXCEEDED: u32 = 4;
pub const NOT_FOUND: u32 = 5;
pub const ALREADY_EXISTS: u32 = 6;
pub const FAILED_PRECONDITION: u32 = 9;
pub const UNIMPLEMENTED: u32 = 12;
pub const INTERNAL: u32 = 13;

/// An encoded protobuf message.
#[derive(Clone, Debug, Default)]
pub struct Message(Vec<u8>);

impl Message {
    pub fn with(mut self, field: u32, value: impl AsRef<[u8]>) -> Self {
        encode_key(field, WireType::LengthDelimited, &mut self.0);
        encode_varint(value.as_ref().len() as u64, &mut self.0);
        self.0.extend(value.as_ref());
        self
    }

    pub fn with_number(mut self, field: u32, value: u64) -> Self {
        encode_key(field, WireType::Varint, &mut self.0);
        encode_varint(value, &mut self.0);
        self
    }

    /// Each field with its number: a length and the bytes, or a number and no bytes.
    fn fields(&self, wanted: u32) -> Vec<(u64, Self)> {
        let mut rest = &self.0[..];
        let mut found = Vec::new();
        while rest.has_remaining() {
            let (field, kind) = decode_key(&mut rest).unwrap();
            let value = decode_varint(&mut rest).unwrap();
            let bytes =
                rest.copy_to_bytes(if kind == WireType::Varint { 0 } else { value as usize });
            found.extend((field == wanted).then(|| (value, Self(bytes.into()))));
        }
        found
    }

    pub fn messages(&self, field: u32) -> Vec<Self> {
        self.fields(field).into_iter().map(|(_, message)| message).collect()
    }

    pub fn text(&self, field: u32) -> String {
        String::from_utf8(self.messages(field).pop().unwrap_or_default().0).unwrap()
    }

    pub fn number(&self, field: u32) -> u64 {
        self.fields(field).pop().map_or(0, |(number, _)| number)
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A request to publish a volume.
#[derive(Clone, Debug, Default)]
pub struct Volume {
    pub id: String,
    pub target: String,
    pub attributes: BTreeMap<String, String>,
    pub flags: Vec<String>,
    pub is_read_only: bool,
    /// Whether its access mode is `SINGLE_NODE_SINGLE_WRITER` instead of `MULTI_NODE_MULTI_WRITER`.
    pub is_exclusive: bool,
}

impl Volume {
    pub fn new(server: impl ToString, share: &str, target: &str) -> Self {
        let volume =
            Self { id: "volume-1".to_owned(), target: target.to_owned(), ..Self::default() };
        volume.with("server", &server.to_string()).with("share", share)
    }

    pub fn with(&self, attribute: &str, value: &str) -> Self {
        let mut volume = self.clone();
        volume.attributes.insert(attribute.to_owned(), value.to_owned());
        volume
    }

    pub fn at(&self, target: &str) -> Self {
        Self { target: target.to_owned(), ..self.clone() }
    }

    pub fn with_flags(&self, flags: &[&str]) -> Self {
        Self { flags: flags.iter().map(ToString::to_string).collect(), ..self.clone() }
    }

    pub fn encode(&self) -> Message {
        let new = Message::default;
        let mount = self.flags.iter().fold(new(), |mount, flag| mount.with(2, flag));
        let mode = new().with_number(1, if self.is_exclusive { 6 } else { 5 });
        let request = new().with(1, &self.id).with(4, &self.target);
        let request = request.with(5, new().with(2, mount).with(3, mode));
        let request = request.with_number(6, self.is_read_only.into());
        self.attributes
            .iter()
            .fold(request, |built, (key, value)| built.with(8, new().with(1, key).with(2, value)))
    }
}

#[must_use]
#[derive(Debug)]
pub struct Answer {
    pub code: u32,
    pub message: String,
    body: Message,
}

impl Answer {
    #[track_caller]
    pub fn ok(self) -> Message {
        assert_eq!(self.code, OK, "{}", self.message);
        self.body
    }

    /// Checks that the call has failed with this code, and that its message has each of the `words`.
    #[track_caller]
    pub fn fails(self, code: u32, words: &[&str]) -> String {
        let is_right = self.code == code && words.iter().all(|word| self.message.contains(word));
        assert!(is_right, "expected the code {code} with {words:?}, and got {self:?}");
        self.message
    }
}

pub struct Client {
    runtime: Runtime,
    sender: SendRequest<Bytes>,
    /// kubelet's registration sends the socket's path as this.
    authority: String,
    /// The value of `grpc-timeout`.
    pub deadline: &'static str,
}

impl Client {
    #[track_caller]
    pub fn connect(socket: impl AsRef<Path>) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let stream = runtime.block_on(UnixStream::connect(&socket)).unwrap();
        let (sender, connection) = runtime.block_on(h2::client::handshake(stream)).unwrap();
        runtime.spawn(connection);
        let path = socket.as_ref().display().to_string();
        let authority =
            if path.contains('@') { path.replace('/', "%2F") } else { "localhost".into() };
        Self { runtime, sender, authority, deadline: "120S" }
    }

    /// `method` is as in `csi.v1.Identity/Probe`.
    pub fn call(&self, method: &str, request: &Message) -> Answer {
        let head = http::Request::post(format!("http://{}/{method}", self.authority))
            .header("content-type", "application/grpc")
            .header("te", "trailers")
            .header("grpc-timeout", self.deadline);
        let frame = [&[0][..], &(request.0.len() as u32).to_be_bytes(), &request.0].concat();
        let exchange = async {
            let mut sender = self.sender.clone().ready().await?;
            let (response, mut stream) = sender.send_request(head.body(()).unwrap(), false)?;
            stream.send_data(frame.into(), true)?;
            let (head, mut body) = response.await?.into_parts();
            let mut bytes = Vec::new();
            while let Some(chunk) = body.data().await.transpose()? {
                body.flow_control().release_capacity(chunk.len())?;
                bytes.extend(chunk);
            }
            Ok::<_, h2::Error>((body.trailers().await?.unwrap_or(head.headers), bytes))
        };
        let answered = self.runtime.block_on(async { timeout(WAIT_TIMEOUT, exchange).await });
        let (status, bytes) = answered.expect("the plugin did not answer").unwrap();
        let message = status.get("grpc-message").map(|value| value.as_bytes()).unwrap_or_default();
        Answer {
            code: status["grpc-status"].to_str().unwrap().parse().unwrap(),
            message: percent_encoding::percent_decode(message).decode_utf8().unwrap().into_owned(),
            body: Message(bytes.get(5..).unwrap_or_default().to_vec()),
        }
    }

    pub fn publish(&self, volume: &Volume) -> Answer {
        self.call("csi.v1.Node/NodePublishVolume", &volume.encode())
    }

    pub fn unpublish(&self, target: &str) -> Answer {
        self.call(
            "csi.v1.Node/NodeUnpublishVolume",
            &Message::default().with(1, "volume-1").with(2, target),
        )
    }

    pub fn stats(&self, path: &str) -> Answer {
        self.call(
            "csi.v1.Node/NodeGetVolumeStats",
            &Message::default().with(1, "volume-1").with(2, path),
        )
    }
}
