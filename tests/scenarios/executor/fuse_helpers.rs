//! Real FUSE helpers, on targets that someone other than root could swap.

use std::{
    fs,
    os::unix::fs::{chown, symlink},
};

use mountscope_tests::{host, mounts};
use serde_json::json;

use super::{
    differential::{assert_all_same, by_executor, by_mount8},
    rig::{Rig, count_at, of_type, refusal, with},
};

const NOBODY: u32 = 65_534;

/// A path in a directory that is not root's.
fn in_users_directory(rig: &Rig, name: &str) -> String {
    chown(rig.sandbox.dir("home"), Some(NOBODY), Some(NOBODY)).unwrap();
    rig.path(&format!("home/{name}"))
}

#[test]
fn bindfs_gives_the_mount_that_it_gives_under_mount8() {
    let rig = Rig::start();
    let source = rig.sandbox.dir("source");
    let cases = [
        "defaults",
        "user",
        "ro,nosuid,_netdev,x-note",
        "noatime,nofail,force-user=nobody",
        "nonsense",
    ];
    let targets = [rig.path("target"), in_users_directory(&rig, "target")];
    let pairs = targets.iter().flat_map(|target| cases.map(|options| (target, options)));
    assert_all_same(pairs.step_by(if host::is_guest() { 3 } else { 1 }).map(|(target, options)| {
        let request = json!({"source": source, "target": target, "fstype": "fuse.bindfs", "options": [options]});
        (request.clone(), by_mount8(&request), by_executor(&rig, &request))
    }));
}

#[test]
fn a_bindfs_mount_serves_its_files_and_is_recognised_after_a_restart() {
    let mut rig = Rig::start();
    let source = rig.sandbox.dir("source");
    fs::write(rig.path("source/file"), "data").unwrap();
    let [typed, old_style] = ["typed", "old-style"].map(|name| in_users_directory(&rig, name));
    let requests = [
        json!({"source": source, "target": typed, "fstype": "fuse.bindfs"}),
        json!({"source": format!("bindfs#{source}"), "target": old_style, "fstype": "fuse"}),
    ];
    assert!(requests.iter().all(|request| rig.changes(request)));
    rig.restart();
    for (request, target) in requests.iter().zip([&typed, &old_style]) {
        assert!(!rig.changes(request));
        assert_eq!(fs::read(format!("{target}/file")).unwrap(), b"data");
        rig.assert_conflict(&with(request, json!({"source": rig.sandbox.dir("other")})), &source);
        rig.unmount(&json!({"target": target})).expect(200);
    }
}

/// Mounts as programs that do not use libfuse do: they hand their path to fusermount3 as they got it,
/// with a socket for the descriptor. Nobody serves the mount, which is enough to see where it lands.
/// socat does not always pass a failure on, so any complaint counts as one.
const BY_FUSERMOUNT: &str = r#"
    said=$(socat -u EXEC:"env _FUSE_COMMFD=1 fusermount3 -o fsname=$SOURCE $TARGET" /dev/null 2>&1)
    echo "$said"; [ -z "$said" ]"#;

#[test]
fn fusermount3_reaches_a_target_whose_parent_is_not_roots_and_its_dead_mount_is_not_done() {
    let rig = Rig::traced();
    rig.helper("direct", BY_FUSERMOUNT);
    let target = in_users_directory(&rig, "target");
    rig.assert_conflict(&of_type("direct", &target), "its server has exited");
    assert_eq!(count_at(&target), 0);
}

#[test]
fn a_fuse_mount_whose_server_is_killed_with_its_helper_is_not_done() {
    let rig = Rig::traced();
    rig.helper("foreground", "bindfs -f $SOURCE $TARGET");
    let fields =
        json!({"source": rig.sandbox.dir("source"), "timeout_ms": 2 * rig.short_deadline_ms()});
    let error = rig.mount(&with(&of_type("foreground", &rig.path("target")), fields)).expect(504);
    assert!(rig.final_state(&error)["error"]["message"].as_str().unwrap().contains("dead"));
}

#[test]
fn a_mount_that_a_swapped_link_led_outside_is_taken_away() {
    let rig = Rig::start();
    let outside = rig.outside("outside");
    let target = in_users_directory(&rig, "target");
    rig.helper("picky", "case $TARGET in /proc/*) exit 1; esac; echo >$OWN/started; hold go; land");
    let before = mounts::mountinfo();
    let pending = rig.begin("mount", &of_type("picky", &target));
    rig.helper_output("started");
    fs::rename(&target, rig.path("home/moved")).unwrap();
    symlink(&outside, &target).unwrap();
    rig.release("go");
    assert!(refusal(pending.answer(), 403, "not_allowed").contains(&outside));
    assert_eq!((count_at(&outside), mounts::mountinfo()), (0, before));
}
