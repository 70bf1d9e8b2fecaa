//! Prints the space, the operations, the latency and the errors of volumes.

use mountscope_model::{answers::symptoms::VolumeUse, units};

use crate::{
    findings,
    output::{and_more, columns_by_node, harmless, or_dash},
};

/// `nodes` has the node of each volume, if they are of a cluster.
pub fn render(nodes: Option<&[&str]>, volumes: &[VolumeUse]) -> String {
    if volumes.is_empty() {
        return "There is no such volume. --all also shows the kernel's filesystems, container roots and \
                secrets.\n".to_owned();
    }
    let row = |volume: &VolumeUse| {
        let errors = volume
            .errors
            .iter()
            .flatten()
            .map(|(name, count)| format!("{} {}", units::count(*count), harmless(name)));
        let errors = Some(Vec::from_iter(errors).join(", ")).filter(|errors| !errors.is_empty());
        [
            name(volume),
            pods(volume),
            volume.fstype.to_string(),
            if volume.lacks_inodes {
                "full (inodes)".to_owned()
            } else {
                volume.health.to_string()
            },
            or_dash(volume.total_bytes.map(units::bytes)),
            used(volume),
            operations(volume),
            or_dash(volume.bytes_per_second.map(units::bytes)),
            latency(volume),
            waiting(volume),
            or_dash(errors),
        ]
    };
    let header = [
        "VOLUME", "POD", "TYPE", "HEALTH", ">SIZE", ">USED", ">OPS/S", ">BYTES/S", ">LATENCY",
        ">WAITING", "ERRORS",
    ];
    let mut text = columns_by_node(nodes, header, volumes.iter().map(row));
    if volumes.iter().any(|volume| volume.shared) {
        text.push_str(
            "* Several volumes are on this filesystem, and the rates are those of them all.\n",
        );
    }
    if volumes.iter().any(|volume| operations(volume).starts_with('~')) {
        text.push_str(
            "~ The kernel has no counters for it, so this is estimated from its waiting threads.\n",
        );
    }
    text
}

/// Its claim if it has one, and otherwise its shortest path.
pub fn name(volume: &VolumeUse) -> String {
    let claims = and_more(volume.claims.iter().map(|claim| harmless(&claim.to_string())));
    let target = volume.targets.iter().min_by_key(|target| target.len()).map(ToString::to_string);
    let name = match (claims, target) {
        (_, Some(root)) if root == "/" => root,
        (claims, target) => {
            claims.or(target).unwrap_or_else(|| format!("{} in a container", harmless(&volume.dev)))
        }
    };
    if volume.shared { format!("{name}*") } else { name }
}

pub fn pods(volume: &VolumeUse) -> String {
    or_dash(and_more(volume.pods.iter().map(findings::pod_name)))
}

pub fn error_count(volume: &VolumeUse) -> Option<u64> {
    volume.errors.as_ref().map(|errors| errors.values().sum())
}

pub fn used(volume: &VolumeUse) -> String {
    // As in `df`, what is reserved for root is left out.
    let room = volume.used_bytes.zip(volume.available_bytes);
    let share =
        room.map(|(used, available)| used as f64 / used.saturating_add(available).max(1) as f64);
    or_dash(share.map(|share| format!("{:.0}%", (share * 100.0).ceil())))
}

pub fn operations(volume: &VolumeUse) -> String {
    let mark = if volume.sampled && volume.ops_per_second > Some(0.0) { "~" } else { "" };
    or_dash(volume.ops_per_second.map(|rate| format!("{mark}{}", units::rate(rate))))
}

/// If no operation has ended, the oldest wait says how long they take at least.
pub fn latency(volume: &VolumeUse) -> String {
    let at_least = volume.oldest_wait_ns.map(|age| format!(">{}", units::duration(age)));
    or_dash(volume.latency_ns.map(units::duration).or(at_least))
}

pub fn waiting(volume: &VolumeUse) -> String {
    or_dash(volume.waiting.map(|threads| format!("{threads:.1}")))
}
