//! The iSCSI session through which a SCSI disk is reached.

use mountscope_model::{event::LayerKind, remedy::Remedy};
use mountscope_sys::sysfs;

use super::{Device, LayerReader};
use crate::stack::{Effect, Node};

pub struct Iscsi;

impl LayerReader for Iscsi {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        let number =
            device.directory.split('/').find_map(|name| name.strip_prefix("session"))?.to_owned();
        let session = format!("class/iscsi_session/session{number}");
        let state = device.watch(format!("{session}/state"))?;
        let target = sysfs::line(&format!("{session}/targetname")).unwrap_or_default();
        // `address` would take the lock of a socket that may be stuck.
        let portal =
            sysfs::line(&format!("class/iscsi_connection/connection{number}:0/persistent_address"));
        let name = portal.map_or(target.clone(), |portal| format!("{target} at {portal}"));
        let node = Node::new(LayerKind::Iscsi, name, &state);
        let remedies = vec![Remedy::command(
            "check the iSCSI target, the network to it, and iscsid",
            "iscsiadm -m session -P 1",
        )];
        Some(match &*state {
            "LOGGED_IN" => node,
            "FAILED" => node.broken(
                Effect::Stalled,
                "has failed, so requests wait while it tries to log in again",
                remedies,
            ),
            _ => node.broken(
                Effect::Failed,
                "has failed for so long that every request fails",
                remedies,
            ),
        })
    }
}
