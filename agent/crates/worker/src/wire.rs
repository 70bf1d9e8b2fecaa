//! How a job or a message crosses the pipe between the daemon and a worker. Both run the same
//! program, so the format needs no version.

use std::io;

use serde::{Serialize, de::DeserializeOwned};

/// This byte ends each value, and occurs nowhere inside one.
pub const END: u8 = 0;

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec_cobs(value).map_err(io::Error::other)
}

/// Whatever follows the value is ignored, so an answer that nobody waits for can be read as `()`.
pub fn decode<T: DeserializeOwned>(bytes: &mut [u8]) -> io::Result<T> {
    postcard::from_bytes_cobs(bytes).map_err(io::Error::other)
}
