//! Prints the threads that wait for a mount.

use std::time::Duration;

use mountscope_model::{
    answers::symptoms::{Blocked, BlockedTask},
    event::Text,
    units,
};

use crate::{
    findings,
    output::{columns_by_node, harmless, or_dash},
};

/// A mistyped path must not pass for the volume that was meant.
pub fn not_a_mount_point(around: Option<&Text>) -> String {
    let note = |around| {
        format!(
            "That path is not a mount point, so this is about {around} and any mounts below the path.\n"
        )
    };
    around.map(note).unwrap_or_default()
}

pub fn render(blocked: &Blocked, longer: Duration) -> String {
    let mut text = match &blocked.tasks[..] {
        [] => none(blocked.complete, longer),
        tasks => table(None, tasks),
    };
    if !blocked.whole_node && blocked.complete {
        text.push_str("This ran inside a pid namespace, so processes outside it were not seen.\n");
    }
    text + &findings::unchecked(&blocked.unchecked)
}

/// What to say in place of an empty table.
pub fn none(is_complete: bool, longer: Duration) -> String {
    if is_complete {
        format!("No thread has been waiting for a mount for {}.\n", units::elapsed(longer))
    } else {
        "No waiting thread was found, but not everything could be checked.\n".to_owned()
    }
}

/// `nodes` has the node of each task, if they are of a cluster.
pub fn table(nodes: Option<&[&str]>, tasks: &[BlockedTask]) -> String {
    let row = |task: &BlockedTask| {
        let pod = findings::workload(task.pod.as_ref(), task.container.as_ref());
        let call = harmless(task.call());
        [
            units::duration(task.age_ns),
            thread(task),
            or_dash(pod),
            call,
            state(task).to_owned(),
            mount(task),
            or_dash(task.path.as_ref()),
        ]
    };
    let header = [">WAITED", "PROCESS", "POD", "CALL", "STATE", "MOUNT", "FILE"];
    let note = tasks
        .iter()
        .any(|task| !task.certain)
        .then_some("A mount with (?) is inferred from the thread's stack, and may be wrong.\n");
    columns_by_node(nodes, header, tasks.iter().map(row)) + note.unwrap_or_default()
}

/// The process, with the thread's id unless that is its first.
pub fn thread(task: &BlockedTask) -> String {
    match task.process.tid.filter(|tid| Some(*tid) != task.process.pid) {
        Some(tid) => format!("{}/{tid}", task.process),
        None => task.process.to_string(),
    }
}

fn state(task: &BlockedTask) -> &'static str {
    match (task.dying, task.killable) {
        (true, _) => "cannot exit",
        (false, true) => "killable",
        (false, false) => "unkillable",
    }
}

/// The claim or the volume if it is one, since kubelet's paths are long.
pub fn mount(task: &BlockedTask) -> String {
    let volume = task.volume.as_ref();
    let claim =
        volume.and_then(|volume| volume.claim.as_ref()).map(|claim| format!("claim {claim}"));
    let name = claim.or_else(|| Some(format!("volume {}", volume?.name.as_ref()?)));
    let name = name.map(|name| harmless(&name)).or(task.target.as_ref().map(ToString::to_string));
    let name = name
        .unwrap_or_else(|| format!("{} on {}, not mounted here", task.fstype, harmless(&task.dev)));
    if task.certain { name } else { format!("{name} (?)") }
}
