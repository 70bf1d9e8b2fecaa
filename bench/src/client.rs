//! An HTTP client that costs next to nothing, so that the server is what is measured.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use mountscope_tests::Sandbox;

pub struct Client {
    stream: UnixStream,
    buffer: Vec<u8>,
}

pub fn request(method: &str, route: &str, body: &str) -> Vec<u8> {
    let length = body.len();
    format!(
        "{method} {route} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n{body}"
    )
    .into_bytes()
}

impl Client {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, buffer: vec![0; 1 << 16] }
    }

    pub fn of_daemon(sandbox: &Sandbox) -> Self {
        Self::new(UnixStream::connect(sandbox.socket()).unwrap())
    }

    /// Sends a request and returns the whole answer, which must be a 200 whose body is one line of
    /// JSON, or `ok`.
    pub fn ask(&mut self, request: &[u8]) -> &str {
        self.stream.write_all(request).unwrap();
        let mut length = 0;
        while !matches!(self.buffer[..length], [.., b'}', b'\n'] | [.., b'o', b'k', b'\n']) {
            let read = self.stream.read(&mut self.buffer[length..]).unwrap();
            assert!(read > 0, "the server hung up");
            length += read;
        }
        let answer = str::from_utf8(&self.buffer[..length]).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        answer
    }
}
