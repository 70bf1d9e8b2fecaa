//! A software RAID array.

use mountscope_model::{event::LayerKind, remedy::Remedy};

use super::{Device, LayerReader};
use crate::stack::{Coupling, Effect, Node};

pub struct Md;

impl LayerReader for Md {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        let level = device.name.starts_with("md").then(|| device.line("md/level"))??;
        device.rest_on_members();
        let number = |line: Option<String>| line?.split(' ').next()?.parse::<usize>().ok();
        let total = number(device.line("md/raid_disks")).unwrap_or(0);
        // Only a level that can lose a member has this file.
        let lost = number(device.watch(format!("{}/md/degraded", device.directory)));
        let state_file = format!("{}/md/array_state", device.directory);
        // The state of one that can goes from `clean` to `active` with every write.
        let state =
            if lost.is_some() { device.line("md/array_state") } else { device.watch(state_file) };
        let node =
            |state: &str| Node::new(LayerKind::Md, device.path(), format!("{level}, {state}"));
        let detail = format!("mdadm --detail {}", device.path());
        let remedies = vec![Remedy::command("see which member has failed, and replace it", detail)];
        let node = match lost {
            _ if state.as_deref() == Some("broken") => node("broken").broken(
                Effect::Failed,
                "has lost more members than it can do without",
                remedies,
            ),
            Some(lost @ 1..) => node("degraded").broken(
                Effect::Degraded,
                format!("has lost {lost} of its {total} members"),
                remedies,
            ),
            _ => node("running"),
        };
        Some(Node {
            coupling: if lost.is_some() { Coupling::Redundant } else { Coupling::Direct },
            ..node
        })
    }
}
