//! Nothing is mounted, exposed or removed outside `--allow-under`.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use mountscope_tests::{Daemon, Sandbox, host, mounts};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde_json::json;

use super::rig::{Rig, bind, count_at, of_type, refusal, tmpfs, with};

/// A directory outside the allowed one, which holds `in/secret`.
fn outside(rig: &Rig) -> String {
    let outside = rig.outside("outside");
    fs::create_dir_all(format!("{outside}/in")).unwrap();
    fs::write(format!("{outside}/in/secret"), "").unwrap();
    outside
}

#[test]
fn without_an_allowed_directory_the_daemon_only_observes() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--without", "all"]);
    let message = refusal(daemon.post("/v1/mount", &tmpfs(&sandbox.path("a"))), 403, "not_allowed");
    assert!(message.contains("--allow-under"), "{message}");
    assert_eq!(count_at(&sandbox.path("a")), 0);
}

#[test]
fn a_way_out_is_403_as_a_target_a_source_or_a_layer() {
    let rig = Rig::start();
    let outside = outside(&rig);
    let inside = rig.sandbox.dir("inside");
    mounts::tmpfs(format!("{outside}/mount"));
    symlink(&outside, rig.path("absolute")).unwrap();
    symlink("../own/outside", rig.path("relative")).unwrap();
    symlink("absolute", rig.path("chained")).unwrap();
    symlink(format!("{outside}/new"), rig.path("dangling")).unwrap();
    let before = mounts::mountinfo();
    let names =
        ["absolute", "absolute/new", "relative/mount", "chained/in", "dangling", "../own/outside"];
    let sibling = format!("{}-sibling", rig.sandbox.root().display());
    for path in names.map(|name| rig.path(name)).iter().chain([&outside, &sibling]) {
        refusal(rig.mount(&tmpfs(path)), 403, "not_allowed");
        refusal(rig.mount(&bind(path, &inside, "bind")), 403, "not_allowed");
        refusal(rig.unmount(&json!({"target": path})), 403, "not_allowed");
        refusal(rig.unmount(&json!({"target": path, "remove": true})), 403, "not_allowed");
    }
    for layer in [&outside, &rig.path("absolute")] {
        let layers = json!({"options": [format!("lowerdir={inside}:{layer}")]});
        refusal(rig.mount(&with(&of_type("overlay", &inside), layers)), 403, "not_allowed");
    }
    assert_eq!(mounts::mountinfo(), before);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 2);
}

#[test]
fn a_symlink_that_stays_inside_is_followed() {
    let rig = Rig::start();
    mounts::tmpfs(rig.path("other"));
    symlink("real", rig.path("other/second")).unwrap();
    symlink("../other/second", format!("{}/first", rig.sandbox.dir("links"))).unwrap();
    let written = rig.path("links/first/target");
    let real = rig.path("other/real/target");
    assert_eq!(rig.mount(&tmpfs(&written)).expect(200)["target"], real);
    assert_eq!(rig.mount(&tmpfs(&written)).expect(200)["changed"], false);
    assert_eq!(count_at(&real), 1);
    rig.unmount(&json!({"target": written})).expect(200);
    assert_eq!(count_at(&real), 0);
}

#[test]
fn a_symlink_swapped_in_mid_request_never_leads_out() {
    let rig = Rig::start();
    let outside = outside(&rig);
    rig.sandbox.dir("swapped/in");
    let [swapped, link] = ["swapped", "link"].map(|name| rig.path(name));
    symlink(&outside, &link).unwrap();
    let stop = AtomicBool::new(false);
    let mut statuses = BTreeSet::new();
    let mut exposed = false;
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                renameat_with(CWD, &swapped, CWD, &link, RenameFlags::EXCHANGE).unwrap();
            }
        });
        // Until the race has gone both ways.
        for round in 0..5000 {
            let view = rig.path(&format!("view{round}"));
            statuses.insert(rig.mount(&bind(&format!("{swapped}/in"), &view, "bind")).status);
            exposed |= Path::new(&view).join("secret").exists();
            statuses.insert(rig.mount(&tmpfs(&format!("{swapped}/new{round}"))).status);
            if round >= host::rounds(300, 5) && statuses.is_superset(&[200, 403].into()) {
                break;
            }
        }
        stop.store(true, Ordering::Relaxed);
    });
    assert!(statuses.is_superset(&[200, 403].into()), "{statuses:?}");
    assert!(!exposed);
    assert!(!String::from_utf8_lossy(&mounts::mountinfo()).contains("/outside"));
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
}

#[test]
fn a_helper_gets_a_pinned_target_where_others_could_swap_it() {
    let rig = Rig::start();
    let outside = outside(&rig);
    let open = rig.sandbox.dir("open");
    fs::set_permissions(&open, fs::Permissions::from_mode(0o777)).unwrap();
    rig.helper("slow", "echo >$OWN/started; hold go; land");
    let pending = rig.begin("mount", &of_type("slow", &rig.path("open/target")));
    rig.helper_output("started");
    fs::rename(rig.path("open/target"), rig.path("open/moved")).unwrap();
    symlink(&outside, rig.path("open/target")).unwrap();
    rig.release("go");
    assert_ne!(pending.answer().status, 200);
    assert_eq!((count_at(&outside), count_at(&rig.path("open/moved"))), (0, 1));
}
