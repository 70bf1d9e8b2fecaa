//! An NVMe namespace, with the controller of each path to it.

use mountscope_model::{event::LayerKind, remedy::Remedy};
use mountscope_sys::sysfs;

use super::{Device, LayerReader};
use crate::stack::{Coupling, Effect, Node};

pub struct Nvme;

impl LayerReader for Nvme {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        let (subsystem, namespace) = device.name.strip_prefix("nvme")?.split_once('n')?;
        let parent = device.directory.rsplit_once('/')?.0.to_owned();
        if !parent.contains("nvme-subsystem") {
            let path = device.path();
            return controller(&parent, path, device);
        }
        // Each controller that has a path to the namespace has a hidden disk for it, such as `nvme0c2n1`.
        let has_path = |name: &String| {
            let number = name.strip_prefix("nvme").filter(|number| number.parse::<u32>().is_ok());
            number.is_some_and(|number| {
                sysfs::file(&format!("{parent}/{name}/nvme{subsystem}c{number}n{namespace}"))
                    .is_ok()
            })
        };
        let mut names: Vec<String> = sysfs::names(&parent).into_iter().filter(has_path).collect();
        names.sort();
        let below = names
            .into_iter()
            .filter_map(|name| controller(&format!("{parent}/{name}"), name, device))
            .collect();
        Some(Node {
            below,
            coupling: Coupling::Paths { given_up: Vec::new() },
            ..Node::new(LayerKind::Nvme, device.path(), "")
        })
    }
}

fn controller(directory: &str, name: String, device: &mut Device<'_>) -> Option<Node> {
    let state = device.watch(format!("{directory}/state"))?;
    // That of a fabric is `traddr=10.0.0.5,trsvcid=4420`.
    let address = sysfs::line(&format!("{directory}/address")).unwrap_or_default();
    let target = address.split(',').find_map(|part| part.strip_prefix("traddr="));
    let node = Node::new(
        LayerKind::Nvme,
        target.map_or(name.clone(), |target| format!("{name} at {target}")),
        &state,
    );
    let advice = if target.is_some() {
        "check the NVMe target and the network to it"
    } else {
        "check the disk and the kernel's log"
    };
    let remedies = vec![Remedy::command(advice, "dmesg")];
    Some(match &*state {
        "connecting" => node.broken(
            Effect::Stalled,
            "has lost its connection, so requests wait while it is reconnecting",
            remedies,
        ),
        "resetting" => node.broken(Effect::Stalled, "is being reset, so requests wait", remedies),
        "dead" => node.broken(Effect::Failed, "is dead, so every request fails", remedies),
        _ => node,
    })
}
