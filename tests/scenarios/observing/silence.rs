//! Real containers start without a warning, unless something is wrong with them.

use mountscope_tests::{Daemon, Sandbox, bundle::Bundle, host};
use serde_json::{Value, json};

use super::support::events_naming;

#[test]
fn healthy_containers_cause_nothing_above_info_and_a_broken_one_warns() {
    let sandbox = Sandbox::enter();
    let mut daemon =
        Daemon::start(&sandbox, &["--scope", "host", "--calls", "all", "--slow", "1h"]);
    let healthy = Bundle::new(&sandbox, &[(&sandbox.dir("volume"), "/data")], &["/bin/true"]);
    // This many of one failure would be a storm however quickly they came.
    let starts = host::rounds(55, 3);
    assert!((0..starts).all(|_| healthy.run()));
    let mut broken = Bundle::new(&sandbox, &[], &["/bin/true"]);
    let bad =
        json!({"source": "x", "destination": "/x", "type": "tmpfs", "options": ["size=wrong"]});
    broken.config["mounts"].as_array_mut().unwrap().push(bad);
    assert!(!broken.run());
    assert!(daemon.stop().success());

    let events = events_naming(&mut daemon, &healthy.name);
    let loud: Vec<&Value> = events.iter().filter(|event| event["level"] != "info").collect();
    assert_eq!(loud, [] as [&Value; 0]);
    let masks = events.iter().filter(|event| event["call"]["error"] == "ENOENT").count();
    assert!(masks >= starts, "the routine failures must stay in a stream of all calls: {masks}");

    let events = events_naming(&mut daemon, &broken.name);
    let warning = events.iter().find(|event| event["level"] == "warn").unwrap();
    assert_eq!(warning["call"]["error"], "EINVAL");
    assert!(warning["message"].as_str().unwrap().contains("/rootfs/x by"), "{warning}");
}
