//! The options that name the directories of an overlay.

use serde::{Deserialize, Serialize};

use super::{split_unescaped, unquoted};
use crate::{event::Text, table::split_option};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum LayerKind {
    Lower,
    /// A lower layer that holds only the contents of files, and none of their names.
    Data,
    Upper,
    Work,
}

#[derive(Clone, Debug, Eq, Hash, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub kind: LayerKind,
    pub path: Text,
}

impl LayerKind {
    /// The option that adds one layer of this kind.
    pub fn key(self) -> &'static str {
        match self {
            Self::Lower => "lowerdir+",
            Self::Data => "datadir+",
            Self::Upper => "upperdir",
            Self::Work => "workdir",
        }
    }
}

/// Takes the layers out of an overlay's options. They come sorted by kind, and the lower ones
/// from the top down.
pub fn take_layers(options: &mut Vec<Text>) -> Vec<Layer> {
    let mut layers: Vec<Layer> = Vec::new();
    options.retain(|option| {
        let (key, value) = split_option(option);
        let value = unquoted(value.unwrap_or_default());
        let mut replace = |kind: LayerKind| {
            layers.retain(|layer| layer.kind != kind);
            layers.push(Layer { kind, path: without_escapes(value) });
        };
        match key {
            b"upperdir" => replace(LayerKind::Upper),
            b"workdir" => replace(LayerKind::Work),
            b"lowerdir+" => layers.push(Layer { kind: LayerKind::Lower, path: Text::copy(value) }),
            b"datadir+" => layers.push(Layer { kind: LayerKind::Data, path: Text::copy(value) }),
            b"lowerdir" => {
                layers.retain(|layer| layer.kind > LayerKind::Data);
                layers.extend(lower_layers(value));
            }
            _ => return true,
        }
        false
    });
    layers.sort_by_key(|layer| layer.kind);
    layers
}

/// Colons separate the layers of `lowerdir`, and a double colon comes before each data layer.
fn lower_layers(list: &[u8]) -> Vec<Layer> {
    let mut layers = Vec::new();
    let mut kind = LayerKind::Lower;
    for path in split_unescaped(list, b':') {
        if path.is_empty() {
            kind = LayerKind::Data;
        } else {
            layers.push(Layer { kind, path: without_escapes(path) });
        }
    }
    layers
}

/// In an overlay's paths, a backslash makes the next byte stand for itself.
fn without_escapes(path: &[u8]) -> Text {
    let mut bytes = path.iter().copied();
    let next =
        || bytes.next().and_then(|byte| if byte == b'\\' { bytes.next() } else { Some(byte) });
    std::iter::from_fn(next).collect::<Vec<u8>>().into()
}

#[cfg(test)]
mod tests {
    use super::{
        LayerKind::{Data, Lower, Upper},
        Text, take_layers,
    };

    #[test]
    fn escapes_and_double_colons_are_read_as_overlayfs_reads_them() {
        let written = [r"upperdir=/u\,v", "lowerdir=/old", "xino=on", r"lowerdir=/a\:b:/c::/d"];
        let mut options = written.map(Text::from).to_vec();
        let layers: Vec<_> =
            take_layers(&mut options).into_iter().map(|layer| (layer.kind, layer.path)).collect();
        let expected = [(Lower, "/a:b"), (Lower, "/c"), (Data, "/d"), (Upper, "/u,v")];
        assert_eq!(layers, expected.map(|(kind, path)| (kind, Text::from(path))));
        assert_eq!(options, [Text::from("xino=on")]);
    }
}
