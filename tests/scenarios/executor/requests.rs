//! Requests that are repeated, different, or malformed, by the API and by the commands.

use std::{fs, path::Path};

use mountscope_tests::{
    fuse::{self, Fuse},
    mounts,
};
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount_bind_recursive, mount_change, mount_remount,
};
use serde_json::{Value, json};

use super::rig::{Rig, bind, count_at, of_type, refusal, tmpfs, with};

#[test]
fn the_same_request_is_done_already_and_a_different_one_conflicts_also_after_a_restart() {
    let mut rig = Rig::start();
    let [source, other] = ["source", "other"].map(|name| rig.sandbox.dir(name));
    let [memory, bound] = ["memory", "bound"].map(|name| rig.path(name));
    let sized = |options: &str| with(&tmpfs(&memory), json!({"options": [options]}));
    let same = [sized("size=1m"), bind(&source, &bound, "bind,ro")];
    let different = [
        sized("size=2m"),
        sized("size=1m,ro"),
        sized("size=1m,noatime"),
        with(&same[0], json!({"source": "another"})),
        with(&same[0], json!({"propagation": "shared"})),
        bind(&source, &memory, "bind"),
        bind(&source, &bound, "bind"),
        bind(&other, &bound, "bind,ro"),
        tmpfs(&bound),
    ];
    for request in &same {
        assert_eq!(rig.mount(request).expect(200)["changed"], true);
    }
    let before = mounts::mountinfo();
    for restarts in [true, false] {
        for request in same.iter().chain([&sized("size=1024k")]) {
            assert_eq!(rig.mount(request).expect(200)["changed"], false, "{request}");
        }
        for request in &different {
            assert_eq!(rig.mount(request).status, 409, "{request}");
        }
        if restarts {
            rig.restart();
        }
    }
    assert_eq!(mounts::mountinfo(), before);
}

#[test]
fn a_mount_that_only_resembles_the_request_conflicts() {
    let rig = Rig::start();
    let unlimited = rig.path("unlimited");
    mounts::tmpfs(&unlimited);
    let request = with(&tmpfs(&unlimited), json!({"source": "scratch"}));
    assert_eq!(rig.mount(&request).expect(200)["changed"], false);
    refusal(rig.mount(&with(&request, json!({"options": ["size=1m"]}))), 409, "conflict");

    let [source, half] = ["source", "half"].map(|name| rig.sandbox.dir(name));
    mounts::tmpfs(rig.path("source/child"));
    mount_bind_recursive(&source, &half).unwrap();
    mount_remount(&half, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
    refusal(rig.mount(&bind(&source, &half, "rbind,ro")), 409, "conflict");
}

#[test]
fn a_dead_fuse_mount_is_not_done_already() {
    let rig = Rig::start();
    for propagation in [MountPropagationFlags::PRIVATE, MountPropagationFlags::UNBINDABLE] {
        let target = rig.path("fuse");
        let mut server = Fuse::mount(&target);
        mount_change(&target, propagation).unwrap();
        let request = json!({"source": fuse::SOURCE, "target": target, "fstype": fuse::FSTYPE});
        assert_eq!(rig.mount(&request).expect(200)["changed"], false);
        server.die();
        let message = refusal(rig.mount(&request), 409, "conflict");
        assert!(message.contains("dead"), "{message}");
        rig.unmount(&json!({"target": target})).expect(200);
        assert_eq!(count_at(&target), 0);
    }
}

#[test]
fn a_malformed_request_is_400_and_does_nothing() {
    let rig = Rig::start();
    let target = rig.path("target");
    let before = mounts::mountinfo();
    for fields in [
        json!({"surprise": 1}),
        json!({"target": null}),
        json!({"target": format!("{target}\0")}),
        json!({"target": format!("{target}/{}", "a/".repeat(2048))}),
        json!({"target": "relative"}),
        json!({"fstype": "../x"}),
        json!({"fstype": "a/b"}),
        json!({"fstype": null}),
        json!({"source": "-oremount"}),
        json!({"options": "ro"}),
        json!({"options": ["move"]}),
        json!({"options": ["--bind"]}),
        json!({"options": ["bind"]}),
        json!({"options": vec!["ro"; 257]}),
        json!({"propagation": "sideways"}),
        json!({"volume": "v".repeat(256)}),
        json!({"timeout_ms": 0}),
        json!({"timeout_ms": -1}),
        json!({"timeout_ms": u64::MAX}),
    ] {
        let reply = rig.mount(&with(&tmpfs(&target), fields.clone()));
        assert_eq!(reply.status, 400, "{fields}");
    }
    for fields in [
        json!({"recursive": true, "lazy": true}),
        json!({"mount_uid": "x"}),
        json!({"lazy": "yes"}),
    ] {
        refusal(rig.unmount(&with(&json!({"target": target}), fields)), 400, "malformed");
    }
    for body in ["", "[]", "{", "{} {}"] {
        let mut api = rig.daemon.api();
        api.send("POST", "/v1/mount", body.as_bytes());
        refusal(api.receive().unwrap(), 400, "malformed");
    }
    refusal(rig.mount(&of_type(&"x".repeat(70_000), &target)), 413, "too_large");
    assert_eq!(mounts::mountinfo(), before);
    assert!(!Path::new(&target).exists());
}

#[test]
fn a_target_can_hold_any_byte() {
    let rig = Rig::start();
    let target = rig.path("a b\n\\351");
    assert_eq!(rig.mount(&tmpfs(&target)).expect(200)["target"], target);
    let printed = b"/a\\040b\\012\xe9 ";
    let is_mounted = || mounts::mountinfo().windows(printed.len()).any(|part| part == printed);
    assert!(is_mounted());
    rig.unmount(&json!({"target": target, "remove": true})).expect(200);
    assert!(!is_mounted());
    assert_eq!(fs::read_dir(rig.sandbox.root()).unwrap().count(), 0);
}

#[test]
fn an_operation_records_who_asked() {
    let mut rig = Rig::start();
    let done = rig.mount(&tmpfs(&rig.path("target"))).expect(200);
    let kept = rig.daemon.get(&format!("/v1/operations/{}", done["id"].as_str().unwrap()));
    let event = rig.daemon.wait_for("operation", |event| event["operation"]["state"] == "done");
    for record in [&done, &kept, &event] {
        assert_eq!(record["process"]["pid"], std::process::id(), "{record}");
        assert_eq!(record["process"]["uid"], 0);
    }
    refusal(rig.daemon.api().get("/v1/operations/999"), 404, "not_found");
}

#[test]
fn the_commands_mount_unmount_and_fail_with_the_reason() {
    let rig = Rig::start();
    let target = rig.path("target");
    rig.sandbox.stdout(&["mount", "-t", "tmpfs", "-o", "size=1m", "volume", &target]);
    assert_eq!(count_at(&target), 1);
    let mut relative = rig.sandbox.command(&["mount", "-o", "bind", "target", "view"]);
    assert!(relative.current_dir(rig.sandbox.root()).output().unwrap().status.success());
    assert_eq!(count_at(&rig.path("view")), 1);

    let conflict = rig.sandbox.run(&["mount", "-t", "ramfs", "volume", &target]);
    assert_eq!(conflict.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&conflict.stderr).contains("different mount"));

    let printed = rig.sandbox.stdout(&["umount", "--remove", "--json", &target]);
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["detached"], true);
    assert!(!Path::new(&target).exists());
}

#[test]
fn a_bind_refuses_an_option_that_no_filesystem_has() {
    let rig = Rig::start();
    let source = rig.sandbox.dir("source");
    let target = rig.path("target");
    for (options, advice) in [
        ("bind,readonly", "did you mean ro?"),
        ("rbind,read-only", "did you mean ro?"),
        ("bind,RO", "did you mean ro?"),
        ("bind,discard,nosiud", "did you mean nosuid?"),
        ("bind,noexec=true", "did you mean noexec?"),
        ("bind,nonsense", "nonsense"),
    ] {
        let message = refusal(rig.mount(&bind(&source, &target, options)), 400, "malformed");
        assert!(message.contains(advice), "{options}: {message}");
    }
    let of_volumes = "bind,discard,nouuid,vers=4.1,data=ordered,subvol=a,mfsymlinks,allow_other";
    assert!(rig.changes(&bind(&source, &target, of_volumes)));
    refusal(rig.mount(&bind(&source, &target, "remount,bind,readonly")), 400, "malformed");
}
