//! Prints what a mount rests on, how its volume was set up, and the attempts at mounting it that have failed.

use mountscope_model::{
    answers::{
        Finding,
        set_up::{FailedAttempt, FailedMount, TimedStep},
        why::Why,
    },
    event::{FindingKind, Layer, StepKind, Text},
    units,
};

use crate::{
    findings,
    output::{Ink, Paint, columns, harmless, or_dash},
};

/// A filesystem that rests on nothing known gets no drawing.
pub fn stack(layers: &[Layer]) -> String {
    if layers.len() < 2 {
        return String::new();
    }
    let is_followed_at = |index: usize, depth: u32| {
        layers[index + 1..]
            .iter()
            .take_while(|later| later.depth >= depth)
            .any(|later| later.depth == depth)
    };
    let line = |(index, layer): (usize, &Layer)| {
        let branch = |depth: u32| match (depth == layer.depth, is_followed_at(index, depth)) {
            (true, true) => "├─ ",
            (true, false) => "└─ ",
            (false, true) => "│  ",
            (false, false) => "   ",
        };
        let pod = layer
            .pod
            .as_ref()
            .map(|pod| format!(" (pod {})", findings::pod_name(pod)))
            .unwrap_or_default();
        let words = harmless(&format!("{} {}: {}{pod}", layer.kind, layer.name, layer.state));
        let words = if layer.ok {
            words
        } else {
            Paint::for_stdout().with(Ink::Red, words + "  <- not ok")
        };
        let label = if index == 0 { "Stack" } else { "" };
        format!("{label:<8} {}{words}\n", String::from_iter((1..=layer.depth).map(branch)))
    };
    layers.iter().enumerate().map(line).collect()
}

/// A mount that was all there was to do gets no table.
pub fn timeline(steps: &[TimedStep]) -> String {
    let is_plain = |step: &TimedStep| {
        step.kind == StepKind::Mount && step.duration_ns < 100_000_000 && !step.running
    };
    if steps.iter().all(|step| is_plain(step) || step.kind == StepKind::Container) {
        return String::new();
    }
    let row = |step: &TimedStep| {
        let took = match (step.kind, step.running) {
            (StepKind::Container, _) => "-".to_owned(),
            (_, true) => format!("{} so far", units::duration(step.duration_ns)),
            (_, false) => units::duration(step.duration_ns),
        };
        let files = step.files.map(|files| units::counted(files, "file"));
        let place = if step.kind == StepKind::Mount {
            step.target.as_ref()
        } else {
            step.device.as_ref().or(step.target.as_ref())
        };
        let doubt = if step.certain { "" } else { " (?)" };
        [
            step.start.time_of_day(),
            format!("{}{doubt}", step.kind),
            took,
            or_dash(files),
            or_dash(step.process.as_ref()),
            or_dash(place),
        ]
    };
    format!(
        "\nSet-up\n{}",
        columns(["START (UTC)", "STEP", ">TOOK", "CHANGED", "BY", "ON"], steps.iter().map(row))
    )
}

pub fn failed_mounts(all: &[FailedMount], findings: &[Finding]) -> String {
    let describe = |failed: &FailedMount| {
        let row = |attempt: &FailedAttempt| {
            [
                attempt.time.to_the_second(),
                harmless(&or_dash(attempt.error.as_ref())),
                attempt.process.with_parent(),
            ]
        };
        let of = |word: &str, path: &Option<Text>| {
            path.as_ref().map(|path| format!(" {word} {path}")).unwrap_or_default()
        };
        let is_finding = findings.iter().any(|finding| {
            finding.kind == FindingKind::MountFailing
                && (finding.targets.first() == failed.target.as_ref()
                    || failed.target.is_none() && finding.targets.first() == failed.source.as_ref())
        });
        let explanation = format!(
            "Why      {}\nTo fix   {}\n",
            harmless(&failed.explanation),
            harmless(&failed.remedy)
        );
        format!(
            "\n{} at the mount{}{}\n{}{}",
            units::counted(failed.count, "failed attempt"),
            of("of", &failed.source),
            of("on", &failed.target),
            columns(["TIME", "ERROR", "BY"], failed.attempts.iter().map(row)),
            if is_finding { "" } else { &explanation }
        )
    };
    all.iter().map(describe).collect()
}

pub fn files_in_mount_point(why: &Why, path: &Text) -> String {
    let Some(count @ 1..) = why.files_in_mount_point else { return String::new() };
    format!(
        "\nNothing is mounted here, but the directory is not empty: it holds {}{}, on the node's own disk. \
         kubelet cannot \
         remove it, so an unpublish fails until they have gone. They were written while the volume was not \
         mounted, and \
         may be the only copy, so move them away: `ls -lA {}`\n",
        if count >= 1000 { "at least " } else { "" },
        units::counted(count, "file"),
        path.for_shell()
    )
}

#[cfg(test)]
mod tests {
    use mountscope_model::event::LayerKind::{Filesystem, Iscsi, Multipath, Scsi};

    use super::Layer;

    #[test]
    fn the_stack_is_drawn_as_a_tree() {
        let layers = [(Filesystem, 0), (Multipath, 1), (Scsi, 2), (Iscsi, 3), (Scsi, 2)].map(
            |(kind, depth)| Layer {
                kind,
                name: "x\u{1b}".to_owned(),
                state: "up".to_owned(),
                ok: true,
                depth,
                process: None,
                pod: None,
            },
        );
        let expected = [
            r"Stack    filesystem x\033: up",
            r"         └─ multipath x\033: up",
            r"            ├─ scsi x\033: up",
            r"            │  └─ iscsi x\033: up",
            r"            └─ scsi x\033: up",
        ];
        assert_eq!(Vec::from_iter(super::stack(&layers).lines()), expected);
    }
}
