//! Each remedy is followed as it is printed, with util-linux and with BusyBox, and the processes work afterwards.

use std::{fs, process::Command};

use mountscope_tests::{
    Sandbox,
    container::alone,
    disk::Disk,
    faults::{self, Frozen},
    fuse::Fuse,
    mounts, run,
};
use serde_json::{Value, json};

use super::{await_findings, start};
use crate::diagnosis::support::{Running, Undo, list};

/// A shell whose `mount` and `umount` are those of util-linux, and one in which they are BusyBox's.
const SHELLS: [&str; 2] =
    ["", r#"mount() { busybox mount "$@"; }; umount() { busybox umount "$@"; };"#];

/// Runs the commands of a finding's remedies, each of which must succeed.
#[track_caller]
fn follow(finding: &Value, shell: &str) {
    let commands: Vec<&str> =
        list(&finding["remedies"]).iter().filter_map(|step| step["command"].as_str()).collect();
    assert!(!commands.is_empty(), "{finding}");
    for command in commands {
        assert!(finding["remedy"].as_str().unwrap().contains(command));
        // e2fsck puts its questions to a terminal, and exits with 1 after a repair.
        let script =
            format!(r#"{shell} e2fsck() {{ command e2fsck -y "$@" || [ $? = 1 ]; }}; {command}"#);
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
    }
}

#[test]
fn the_remedies_for_a_hung_and_then_dead_server_free_its_users() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let target = sandbox.path("it's a bucket");
        for shell in SHELLS {
            let server = Fuse::mount(&target);
            server.withhold_answers();
            let mut user = Running::statfs(&target);
            let hung = await_findings(&daemon, &json!([["unresponsive", [target], []]]));
            assert!(list(&hung[0]["remedies"]).iter().any(|step| step["loses"].is_string()));
            follow(&hung[0], shell);
            assert!(!user.succeeds());
            follow(&await_findings(&daemon, &json!([["disconnected", [target], []]]))[0], shell);
            drop(server);
            let _fresh = Fuse::mount(&target);
            await_findings(&daemon, &json!([]));
            assert!(Running::statfs(&target).succeeds());
            mounts::unmount(&target);
        }
    });
}

#[test]
fn a_failed_filesystem_takes_writes_again_after_its_remedy() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let [target, bound] = ["disk", "bound"].map(|name| sandbox.dir(name));
        for (fstype, shell) in
            [("ext4", SHELLS[0]), ("xfs", SHELLS[0]), ("ext4", SHELLS[1]), ("xfs", SHELLS[1])]
        {
            // The loop device goes with the last mount, so only the image can be repaired.
            let disk = Disk::made_by(&[&format!("mkfs.{fstype}"), "-q"], 320);
            let image = sandbox.own("disk image").to_str().unwrap().to_owned();
            run(&["cp", "--sparse=always", disk.image(), &image]);
            run(&["mount", "-o", "loop", &image, &target]);
            mounts::bind(&target, &bound);
            mounts::bind(&bound, &bound);
            mounts::tmpfs(format!("{target}/inside"));
            faults::shut_down(&target);
            let finding = &await_findings(&daemon, &json!([["failed", [target, bound], []]]))[0];
            assert!(list(&finding["remedies"]).iter().any(|step| step["loses"].is_string()));
            follow(finding, shell);
            await_findings(&daemon, &json!([]));
            run(&["mount", "-o", "loop", &image, &target]);
            assert!(faults::writer(&target).status().unwrap().success());
            await_findings(&daemon, &json!([]));
            mounts::unmount(&target);
        }
    });
}

#[test]
fn the_disk_under_an_overlay_is_thawed_even_if_it_is_mounted_nowhere() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let [layers, merged] = ["layers", "merged"].map(|name| sandbox.dir(name));
        let disk = faults::mounted("ext4", &layers, "rw");
        mounts::overlay(&sandbox.dir("lower"), &layers, &merged);
        for targets in [json!([layers, merged]), json!([merged])] {
            let _frozen = Frozen::new(&layers);
            let mut writer = Running::start(&mut faults::writer(&merged));
            let thaw = format!("mount {} {layers}; fsfreeze --unfreeze {layers}", disk.device);
            let _if_it_fails = Undo::with("sh", &["-c", &thaw]);
            if list(&targets).len() == 1 {
                mounts::unmount(&layers);
            }
            follow(&await_findings(&daemon, &json!([["stalled", targets, []]]))[0], SHELLS[0]);
            assert!(writer.succeeds());
            await_findings(&daemon, &json!([]));
        }
    });
}

#[test]
fn the_remedy_for_a_deleted_source_removes_the_old_bind() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = start(&sandbox);
        let [source, bound] = ["source", "bound"].map(|name| sandbox.path(name));
        for shell in SHELLS {
            [&source, &bound].into_iter().for_each(|file| fs::write(file, "old").unwrap());
            mounts::bind(&source, &bound);
            fs::remove_file(&source).unwrap();
            follow(&await_findings(&daemon, &json!([["source_deleted", [bound], []]]))[0], shell);
            assert!(mounts::lines_at(&bound).is_empty());
        }
    });
}
