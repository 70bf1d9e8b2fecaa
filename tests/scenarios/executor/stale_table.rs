//! The table goes stale while an attempt is under way.

use mountscope_tests::{mounts, wait_until};
use nix::sys::signal::Signal;

use super::rig::{Rig, count_at, of_type};

#[test]
fn an_attempt_whose_records_were_lost_is_judged_by_a_fresh_table() {
    let mut rig = Rig::with_flags(vec!["--ring-size", "4K"]);
    rig.helper("slow", "echo >$OWN/began; hold go; land");
    let target = rig.path("target");
    let pending = rig.begin("mount", &of_type("slow", &target));
    rig.helper_output("began");

    // The ring is full by the time that the helper mounts, so no record tells of that mount.
    rig.daemon.signal(Signal::SIGSTOP);
    (0..100).for_each(|index| mounts::tmpfs(rig.path(&format!("noise/{index}"))));
    rig.release("go");
    wait_until("the helper's mount", || count_at(&target) == 1);
    rig.daemon.signal(Signal::SIGCONT);

    let answer = pending.answer().expect(200);
    assert_eq!(answer["changed"], true);
    assert_eq!(answer["mount_uid"], rig.daemon.check(&target)["mount"]["uid"]);
    assert_eq!((count_at(&target), rig.runs("slow").len()), (1, 1));
    let resync = rig.daemon.wait_for("resync", |_| true);
    let done = rig.daemon.wait_for("operation", |event| event["operation"]["state"] == "done");
    assert!(resync["seq"].as_u64() < done["seq"].as_u64(), "{resync} {done}");
}
