//! A loop device shares the faults of the filesystem that holds its file.

use std::{fs, process::Command, time::Duration};

use mountscope_tests::{
    Daemon, Sandbox,
    container::alone,
    disk::Disk,
    faults::{self, Frozen, Nested},
    mounts, run,
};
use serde_json::json;

use super::{assert_stack_begins, await_cause, await_no_findings, kinds_in};
use crate::diagnosis::{
    support::{Running, assert_says, doctor, summary, why_alone},
    symptoms::{await_finding, holds_for},
};

#[test]
fn a_full_filesystem_is_the_cause_for_the_loop_devices_that_need_room_in_it_and_for_no_other() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let outer = sandbox.path("outer");
        let disk = Disk::ext4(64);
        disk.mount(&outer);
        let mounted = |name: &str, options: &str, allocates: bool| {
            let image = format!("{outer}/{name}");
            if allocates {
                fs::write(&image, vec![1; 8 << 20]).unwrap();
            }
            run(&[
                "mkfs.ext4",
                "-q",
                "-F",
                "-E",
                "nodiscard,lazy_itable_init=1,lazy_journal_init=1",
                &image,
                "8M",
            ]);
            if allocates {
                run(&["fallocate", "-l", "8M", &image]);
            }
            let target = sandbox.dir(name);
            run(&["mount", "-o", &format!("loop,noinit_itable,{options}"), &image, &target]);
            target
        };
        let sparse = ["first", "second"].map(|name| mounted(name, "rw", false));
        let spared = [mounted("allocated", "rw", true), mounted("read-only", "ro", false)];
        let daemon = Daemon::start(&sandbox, &[]);
        assert_stack_begins(&daemon, &sparse[0], "filesystem loop filesystem loop filesystem");

        faults::fill(&outer);
        for target in &sparse {
            let finding = await_cause(&daemon, "full", target, "filesystem");
            assert_eq!(finding["cause"]["name"], outer);
            assert!(finding["remedy"].as_str().unwrap().contains(&outer), "{finding}");
        }
        assert_stack_begins(&daemon, &sparse[0], "filesystem loop filesystem!");
        let (_, report) = doctor(&sandbox, &[]);
        let expected = [&sparse[0], &outer, &sparse[1]].map(|target| json!(["full", [target], []]));
        assert_eq!(summary(&report), json!(expected));
        let text = String::from_utf8(sandbox.run(&["doctor"]).stdout).unwrap();
        assert!(
            text.matches("full: ").count() == 1 && text.contains("3 filesystems have one cause"),
            "{text}"
        );
        let alone = why_alone(
            &sandbox,
            &["--socket", sandbox.own("no.sock").to_str().unwrap(), &sparse[0]],
        );
        assert!(
            alone["health"] == "full"
                && kinds_in(&alone).starts_with("filesystem loop filesystem!"),
            "{alone}"
        );
        assert!(
            sandbox.stdout(&["why", &sparse[0]]).contains(&format!("└─ filesystem {outer}: full"))
        );

        fs::remove_file(format!("{outer}/filler")).unwrap();
        await_no_findings(&daemon);
        sparse.iter().chain(&spared).for_each(mounts::unmount);
    });
}

#[scenario(Needs(ModuleTypes), Matrix)]
fn a_freeze_names_who_made_it_also_for_the_loop_device_that_waits_for_it() {
    let sandbox = Sandbox::enter();
    let nested = Nested::new(sandbox.path("outer"), sandbox.path("inner"));
    let daemon = Daemon::start(&sandbox, &[]);
    let mut writers = Vec::new();
    let frozen = Frozen::new(&nested.outer);
    // This one fails, and must not take the blame.
    let impostor = sandbox.own("impostor");
    fs::copy(run(&["sh", "-c", "command -v fsfreeze"]), &impostor).unwrap();
    assert!(
        !Command::new(impostor)
            .args(["--freeze", &nested.outer])
            .output()
            .unwrap()
            .status
            .success()
    );
    let finding = await_finding(&daemon, "stalled", &nested.outer);
    assert_says(&finding, "It was frozen by fsfreeze[");
    assert_eq!(finding["cause"]["process"]["comm"], "fsfreeze");
    await_finding(&daemon, "stalled", &nested.inner);
    holds_for(Duration::from_secs(4), || assert_eq!(daemon.status()["alerts"], json!([])));

    writers.push(Running::start(&mut faults::writer(&nested.inner)));
    assert_says(
        &await_cause(&daemon, "stalled", &nested.inner, "filesystem"),
        "It was frozen by fsfreeze[",
    );
    drop(frozen);
    drop(writers);
    await_no_findings(&daemon);
    mounts::unmount(&nested.inner);
}
