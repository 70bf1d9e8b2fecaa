//! A SCSI disk, which includes those on SATA, Fibre Channel and iSCSI.

use mountscope_model::{event::LayerKind, remedy::Remedy};

use super::{Device, LayerReader, iscsi::Iscsi};
use crate::stack::{Effect, Node};

pub struct Scsi;

impl LayerReader for Scsi {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        device.line("device/scsi_level")?;
        let state = device.watch(format!("{}/device/state", device.directory))?;
        let node = Node {
            below: Vec::from_iter(Iscsi.read(device)),
            ..Node::new(LayerKind::Scsi, device.path(), &state)
        };
        let check =
            || Remedy::command("check the disk, the path to it, and the kernel's log", "dmesg");
        Some(match &*state {
            "offline" => {
                let command = format!("echo running > /sys/block/{}/device/state", device.name);
                let remedies =
                    vec![check(), Remedy::command("once it works again, bring it back", command)];
                node.broken(Effect::Failed, "is offline, so every request fails", remedies)
            }
            "transport-offline" => node.broken(
                Effect::Failed,
                "has lost its transport, so every request fails",
                vec![check()],
            ),
            "blocked" | "created-blocked" => node.broken(
                Effect::Stalled,
                "is blocked while its transport recovers, so requests wait",
                vec![check()],
            ),
            // The other states pass by themselves, or the disk goes.
            _ => node,
        })
    }
}
