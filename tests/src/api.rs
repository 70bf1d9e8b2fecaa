//! A plain HTTP client that shares no code with the product.

use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use serde_json::Value;

use crate::WAIT_TIMEOUT;

/// One connection to the daemon's socket, which is kept alive between requests.
pub struct Api(BufReader<UnixStream>);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    headers: Vec<String>,
    pub body: Vec<u8>,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|error| panic!("{error}: {}", String::from_utf8_lossy(&self.body)))
    }

    /// Asserts that the reply has this status, and returns its body as JSON.
    #[track_caller]
    pub fn expect(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", String::from_utf8_lossy(&self.body));
        self.json()
    }

    /// The value of a header. `name` must be in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }
}

/// Percent-encodes a value for a query string.
pub fn encoded(value: impl AsRef<[u8]>) -> String {
    value
        .as_ref()
        .iter()
        .map(|byte| {
            if byte.is_ascii_alphanumeric() || *byte == b'/' {
                char::from(*byte).to_string()
            } else {
                format!("%{byte:02X}")
            }
        })
        .collect()
}

impl Api {
    pub fn connect(socket: &Path) -> Self {
        let stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn get(&mut self, route: &str) -> Reply {
        self.send("GET", route, b"");
        self.receive().expect("the daemon hung up")
    }

    pub fn post(&mut self, route: &str, body: &Value) -> Reply {
        self.send("POST", route, body.to_string().as_bytes());
        self.receive().expect("the daemon hung up")
    }

    /// Sends a request. A failure to write is ignored, because the daemon may refuse a request and
    /// hang up before all of it is written.
    pub fn send(&mut self, method: &str, route: &str, body: &[u8]) {
        let head = format!(
            "{method} {route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        let _ = self.0.get_mut().write_all(&[head.as_bytes(), body].concat());
    }

    /// Reads a reply, or returns `None` if the daemon hung up. The body of a stream is left unread.
    pub fn receive(&mut self) -> Option<Reply> {
        let status = self.line()?.split(' ').nth(1)?.parse().ok()?;
        let headers = std::iter::from_fn(|| self.line().filter(|line| !line.is_empty())).collect();
        let mut reply = Reply { status, headers, body: Vec::new() };
        reply
            .body
            .resize(reply.header("content-length").map_or(0, |length| length.parse().unwrap()), 0);
        self.0.read_exact(&mut reply.body).ok()?;
        Some(reply)
    }

    /// Subscribes to a `/v1/events` route, and returns its events. The subscription is active by
    /// the time this returns.
    pub fn subscribe(mut self, route: &str) -> impl Iterator<Item = Value> + use<> {
        assert_eq!(self.get(route).status, 200);
        let chunk = move || {
            let mut chunk =
                vec![
                    0;
                    usize::from_str_radix(&self.line()?, 16).ok().filter(|length| *length > 0)? + 2
                ];
            self.0.read_exact(&mut chunk).ok()?;
            Some(
                serde_json::Deserializer::from_slice(&chunk)
                    .into_iter()
                    .map(Result::unwrap)
                    .collect::<Vec<Value>>(),
            )
        };
        std::iter::from_fn(chunk).flatten()
    }

    fn line(&mut self) -> Option<String> {
        let mut line = String::new();
        self.0
            .read_line(&mut line)
            .ok()
            .filter(|length| *length > 0)
            .map(|_| line.trim_end().to_owned())
    }
}
