//! An overlay's layers expose directories as a bind does, so they are confined in the same way.

use std::os::fd::OwnedFd;

use super::{filesystem::Context, paths};
use crate::{
    event::Text,
    table::{path, split_option},
    worker::protocol::JobError,
};

pub fn names_layers(option: &[u8]) -> bool {
    matches!(
        split_option(option).0,
        b"lowerdir" | b"lowerdir+" | b"datadir+" | b"upperdir" | b"workdir"
    )
}

/// Passes the layers by handle. The handles must stay open until the filesystem is created.
pub fn set_layers(
    context: &Context<'_>,
    option: &[u8],
    roots: &[Text],
) -> Result<Vec<OwnedFd>, JobError> {
    let (key, value) = split_option(option);
    let (key, value) = (String::from_utf8_lossy(key), value.unwrap_or_default());
    let open = |layer: &[u8]| {
        paths::open_confined(
            &path::normalize(layer)
                .map_err(|error| JobError::Malformed(format!("in {key}, {error}")))?,
            roots,
        )
    };
    let layers: Vec<OwnedFd> = if key == "lowerdir" {
        split_layers(value).iter().map(|layer| open(layer)).collect::<Result<_, _>>()?
    } else {
        vec![open(value)?]
    };

    let by_handle = if key == "lowerdir" { "lowerdir+" } else { &key };
    // Before Linux 6.13 a handle goes by its path in procfs, which mountinfo then shows.
    if !layers.iter().all(|layer| context.try_set_directory(by_handle, layer)) {
        context.set(
            format!("{key}={}", layers.iter().map(paths::pinned).collect::<Vec<_>>().join(":"))
                .as_bytes(),
        )?;
    }
    Ok(layers)
}

/// Splits at colons, but not at one after a backslash.
fn split_layers(list: &[u8]) -> Vec<Vec<u8>> {
    let (mut layers, mut layer, mut bytes) = (Vec::new(), Vec::new(), list.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => layer.extend(bytes.next()),
            b':' => layers.push(std::mem::take(&mut layer)),
            _ => layer.push(*byte),
        }
    }
    layers.push(layer);
    layers
}
