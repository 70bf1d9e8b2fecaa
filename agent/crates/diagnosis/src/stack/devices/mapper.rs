//! Any other device of the device mapper, such as an LVM volume, an encrypted one, a thin one or a mirror.

use mountscope_model::{
    event::{LayerKind, Text},
    remedy::Remedy,
};

use super::{Device, LayerReader};
use crate::stack::{Coupling, Effect, Node};

/// The targets whose status changes while their table does not. A thin device's follows that of its pool.
const CHANGING: [&str; 3] = ["mirror", "raid", "snapshot"];
/// How those say that they have stopped working.
const DEAD: [&str; 4] = ["Fail", "Error", "Invalid", "Overflow"];

pub struct DeviceMapper;

impl LayerReader for DeviceMapper {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        if !device.name.starts_with("dm-") {
            return None;
        }
        device.rest_on_members();
        let targets = device.targets;
        device.reading.needs_status =
            targets.iter().any(|target| CHANGING.contains(&&*target.kind));
        let name = device.mapped_name();
        let quoted = Text::from(&*name).for_shell();
        let check = || {
            vec![Remedy::command(
                "check the devices under it and the kernel's log",
                format!("dmsetup status --noflush {quoted}"),
            )]
        };
        let node = |state: &str| Node::new(LayerKind::DeviceMapper, &name, state);
        if let Some(target) = targets.iter().find(|target| DEAD.contains(&target.status.trim())) {
            let predicate = format!(
                "has stopped working, since its target {} is in the state {}",
                target.kind,
                target.status.trim()
            );
            return Some(node(target.status.trim()).broken(Effect::Failed, predicate, check()));
        }
        if !targets.is_empty() && targets.iter().all(|target| target.kind == "error") {
            return Some(node("error").broken(
                Effect::Failed,
                "has a table that fails every request",
                check(),
            ));
        }
        let mirror = device.status_of("raid").or(device.status_of("mirror")).and_then(lost_members);
        let coupling = if mirror.is_some() { Coupling::Redundant } else { Coupling::Direct };
        let node = match mirror {
            Some((lost @ 1.., total)) => {
                let effect = if lost == total { Effect::Failed } else { Effect::Degraded };
                node("degraded").broken(
                    effect,
                    format!("has lost {lost} of its {total} members"),
                    check(),
                )
            }
            _ if device.line("dm/suspended").as_deref() == Some("1") => {
                let advice = "unless a resize or a snapshot is under way, resume the device";
                node("suspended").broken(
                    None,
                    "is suspended",
                    vec![Remedy::command(advice, format!("dmsetup resume {quoted}"))],
                )
            }
            _ => node(targets.first().map_or("live", |target| &target.kind)),
        };
        Some(Node { coupling, ..node })
    }
}

/// How many members of a `raid` or a `mirror` have failed, and how many it has. Its status has a letter for each.
fn lost_members(status: &str) -> Option<(usize, usize)> {
    let is_letters = |word: &&str| word.bytes().all(|letter| b"AaDFSRU-".contains(&letter));
    let letters =
        status.split_whitespace().find(is_letters).filter(|_| !status.starts_with("raid0"))?;
    Some((
        letters.bytes().filter(|letter| !letter.eq_ignore_ascii_case(&b'a')).count(),
        letters.len(),
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_member_that_is_being_filled_is_not_lost() {
        for (status, expected) in [
            ("raid1 2 AA 8/8 idle 0 0 -", Some((0, 2))),
            ("raid5_ls 3 Aaa 1/8 resync 0 0 -", Some((0, 3))),
            ("raid1 2 DA 8/8 idle 0 0 -", Some((1, 2))),
            ("2 253:1 253:2 8/8 1 AF 3 disk 253:0 A", Some((1, 2))),
            ("raid0 2 AA 8/8 idle 0 0 -", None),
        ] {
            assert_eq!(super::lost_members(status), expected, "{status}");
        }
    }
}
