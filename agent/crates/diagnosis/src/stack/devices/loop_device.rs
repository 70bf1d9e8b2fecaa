//! A loop device, which rests on the filesystem of its file.

use mountscope_model::event::{LayerKind, Text};
use mountscope_sys::sysfs;

use super::{Device, LayerReader, Support};
use crate::stack::{Coupling, Node};

pub struct Loop;

impl LayerReader for Loop {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        if !device.name.starts_with("loop") {
            return None;
        }
        let path = sysfs::read(&format!("{}/loop/backing_file", device.directory)).ok()?;
        // That path is as the process saw it which has set the device up, so it cannot tell the filesystem.
        let file = device.kernel.and_then(|kernel| kernel.loop_file(device.dev));
        device.reading.rests_on.extend(file.map(|file| Support::Filesystem(file.filesystem)));
        let coupling = Coupling::File {
            is_read_only: device.line("ro").as_deref() == Some("1"),
            may_grow: file.is_some_and(|file| file.may_grow),
        };
        let state = format!("attached to {}", Text::copy(path.trim_ascii_end()));
        Some(Node { coupling, ..Node::new(LayerKind::Loop, device.path(), state) })
    }
}
