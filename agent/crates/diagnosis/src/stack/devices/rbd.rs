//! An RBD image, which rests on a Ceph cluster.

use mountscope_model::event::LayerKind;
use mountscope_sys::sysfs;

use super::{Device, LayerReader, Support};
use crate::stack::Node;

pub struct Rbd;

impl LayerReader for Rbd {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        let number = device.name.strip_prefix("rbd")?;
        let line = |file: &str| sysfs::line(&format!("bus/rbd/devices/{number}/{file}")).ok();
        let name = format!("{}/{}", line("pool")?, line("name")?);
        device.reading.rests_on.push(Support::Ceph(device.dev));
        Some(Node::new(LayerKind::Rbd, name, format!("mapped as {}", device.path())))
    }
}
