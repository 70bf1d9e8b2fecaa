//! `nfs_unresponsive`, `nfs.timeout` and RPC latency, against a real server.

use std::{
    fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use mountscope_tests::{
    Daemon, Sandbox, mounts,
    nfs::{NfsServer, Outage},
    wait_until, while_repeating,
};
use rustix::fs::statfs;
use serde_json::{Value, json};

use super::support::{
    Running, STUCK_AFTER, all_alerts, assert_health, assert_says, cleared, doctor, list,
    nanoseconds, raised, show, why_route, with_slack,
};

type Fault = fn(&NfsServer) -> Outage<'_>;

const FAULTS: [(&str, Fault); 3] = [
    ("silent", NfsServer::never_reply),
    ("refusing", NfsServer::refuse_connections),
    ("dropped", NfsServer::drop_traffic),
];

/// A server of its own, and a mount of it.
struct Share {
    server: NfsServer,
    target: String,
}

impl Share {
    fn mount(sandbox: &Sandbox, name: &str, options: &str) -> Self {
        let share = Self { server: NfsServer::start(), target: sandbox.path(name) };
        share.server.mount(&share.target, options);
        share
    }

    fn is_named_in(&self, facts: &Value) -> bool {
        facts["server"] == self.server.address().to_string() && facts["port"] == 2049
    }

    #[track_caller]
    fn alert(&self, daemon: &mut Daemon) -> Value {
        raised(daemon, "nfs_unresponsive", |alert| self.is_named_in(alert))
    }

    /// The histogram of one procedure's replies.
    #[track_caller]
    fn latencies(&self, daemon: &Daemon, procedure: &str) -> Vec<u64> {
        let counters = daemon.get("/v1/counters");
        let found = list(&counters["nfs"])
            .iter()
            .find(|row| self.is_named_in(row) && row["procedure"] == procedure)
            .unwrap_or_else(|| panic!("no {procedure} in {counters}"));
        list(&found["buckets"]).iter().map(|count| count.as_u64().unwrap()).collect()
    }
}

fn is_traced(daemon: &Daemon) -> bool {
    list(&daemon.status()["features"])
        .iter()
        .any(|feature| feature["name"] == "nfs" && feature["on"] == true)
}

/// sunrpc stays loaded, so this name must sort before that of every other test that uses NFS.
#[scenario(GuestOnly, Ci(Linux6_1))]
fn a_daemon_older_than_the_modules_traces_latency_and_timeouts() {
    assert!(!Path::new("/sys/module/sunrpc").exists(), "an earlier test has used NFS");
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    assert!(!is_traced(&daemon));
    let share = Share::mount(&sandbox, "soft", "vers=3,soft,timeo=20,retrans=1");
    wait_until("the NFS probes", || is_traced(&daemon));

    let replies = || {
        statfs(&share.target).unwrap();
        share.latencies(&daemon, "FSSTAT").iter().sum::<u64>()
    };
    let first = replies();
    assert_eq!([replies(), replies()], [first + 1, first + 2]);

    let outage = share.server.never_reply();
    assert!(!Running::statfs(&share.target).succeeds());
    for stage in ["minor", "major", "gave_up"] {
        let event = daemon.wait_for("nfs.timeout", |event| event["nfs"]["stage"] == stage);
        assert!(share.is_named_in(&event["nfs"]), "{event}");
        assert_eq!(event["nfs"]["procedure"], "FSSTAT");
    }
    assert_eq!(share.latencies(&daemon, "FSSTAT").iter().sum::<u64>(), first + 2);

    // Nobody waits any more, and yet nothing has shown that the server is back.
    let alert = share.alert(&mut daemon);
    assert_eq!(list(&daemon.status()["alerts"]).len(), 1);
    outage.heal();
    assert_health(&daemon, &share.target, "ok");
    assert_says(&cleared(&mut daemon, &alert), "has replied");

    let deleted = share.server.directory().join("doomed");
    let part = sandbox.dir("part");
    fs::create_dir(&deleted).unwrap();
    mounts::bind(format!("{}/doomed", share.target), &part);
    fs::remove_dir(deleted).unwrap();
    assert_health(&daemon, &part, "stale");
    assert_health(&daemon, &share.target, "ok");
    raised(&mut daemon, "stale", |alert| alert["targets"] == json!([part]));
    assert_eq!(all_alerts(&mut daemon).len(), 2);
}

#[scenario(GuestOnly, Ci(Linux6_1), Matrix)]
fn each_dead_server_is_one_alert_and_slow_or_healthy_ones_are_none() {
    let sandbox = Sandbox::enter();
    let mut dying = Vec::new();
    for (name, fault) in FAULTS {
        for options in ["vers=3,hard", "vers=3,soft", "vers=4.2,hard", "vers=4.2,soft"] {
            let name = format!("{name},{options}");
            dying.push((Share::mount(&sandbox, &name, options), fault, name));
        }
    }
    let healthy = Share::mount(&sandbox, "healthy", "");
    let slow = Share::mount(&sandbox, "slow", "");
    // Under emulation this can take over a minute, after which the slow server would rightly be `slow`.
    let mut daemon = Daemon::start(&sandbox, &["--slow-after", "1h"]);
    // The first diagnosis reads the kernel's types and starts workers, which takes many seconds under emulation.
    assert_eq!(daemon.get("/v1/doctor?timeout=60s")["findings"], json!([]));

    let _slowness = slow.server.delay_replies(Duration::from_secs(1));
    let ask_healthy = || _ = statfs(&healthy.target).unwrap();
    // With two who ask, the slow server is never without an RPC to answer.
    let ask_slow = || _ = statfs(&slow.target).unwrap();
    let alerts = while_repeating(&[&ask_healthy, &ask_slow, &ask_slow], || {
        let outages: Vec<_> = dying
            .iter()
            .map(|(share, fault, _)| (fault(&share.server), Running::statfs(&share.target)))
            .collect();
        let mut alerts = Vec::new();
        for ((share, _, name), (outage, waiter)) in dying.iter().zip(outages) {
            let alert = share.alert(&mut daemon);
            let facts = &alert["alert"];
            let age = nanoseconds(&alert["alert"]["age_ns"]);
            show(name, age);
            assert!((STUCK_AFTER..with_slack(5)).contains(&age), "{alert}");
            assert_eq!(facts["targets"], json!([share.target]));
            // NFS 4 renews its lease by itself, so the alert can be older than the waiter.
            let names_waiter = |facts: &Value| {
                list(&facts["waiters"]).iter().any(|process| process["pid"] == waiter.pid())
            };
            wait_until("the waiter to be named", || {
                names_waiter(facts) || list(&daemon.status()["alerts"]).iter().any(names_waiter)
            });
            outage.heal();
            alerts.push((alert, waiter));
        }
        alerts
    });
    for (alert, mut waiter) in alerts {
        assert_says(&cleared(&mut daemon, &alert), "has replied");
        assert!(waiter.succeeds(), "{alert}");
    }

    // Bucket 20 begins at half a second.
    assert!(slow.latencies(&daemon, "STATFS")[20..].iter().sum::<u64>() >= 4);
    assert!(healthy.latencies(&daemon, "STATFS")[..20].iter().sum::<u64>() >= 4);
    assert_eq!(daemon.status()["alerts"], json!([]));
    let alerts = all_alerts(&mut daemon);
    assert_eq!(alerts.len(), dying.len(), "{alerts:?}");
}

#[scenario(GuestOnly, Needs(Symptoms), Matrix)]
fn outages_older_than_the_daemon_are_found_and_explained() {
    let sandbox = Sandbox::enter();
    let shares = ["vers=3", "vers=4.2"].map(|options| Share::mount(&sandbox, options, options));
    let _healthy = Share::mount(&sandbox, "healthy", "");
    let second_mount = sandbox.dir("bound");
    mounts::bind(&shares[0].target, &second_mount);
    let outages = [shares[0].server.never_reply(), shares[1].server.drop_traffic()];
    let _waiters = shares.each_ref().map(|share| {
        let waiter = Running::statfs(&share.target);
        let wchan = format!("/proc/{}/wchan", waiter.pid());
        wait_until("an RPC", || fs::read_to_string(&wchan).unwrap().starts_with("rpc_wait"));
        waiter
    });

    let mut daemon = Daemon::start(&sandbox, &[]);
    let ready = Instant::now();
    let alerts = shares.each_ref().map(|share| share.alert(&mut daemon));
    show("old outages, after `ready`", ready.elapsed());
    assert!(ready.elapsed() < with_slack(10), "it waited for the kernel's own timeout");
    assert_eq!(alerts[0]["alert"]["targets"], json!([shares[0].target, second_mount]));

    for query in ["", "&probe=false"] {
        let asked = Instant::now();
        let why = daemon.get(&(why_route(&shares[1].target) + query));
        assert!(asked.elapsed() < with_slack(2));
        assert_eq!(why["health"], "unresponsive");
    }
    let (code, report) = doctor(&sandbox, &[]);
    let kinds: Vec<&Value> =
        list(&report["findings"]).iter().map(|finding| &finding["kind"]).collect();
    assert_eq!((code, kinds), (32, vec![&json!("unresponsive"); 2]), "{report}");
    // The daemon's health check of this filesystem is still unanswered.
    mounts::unmount(&second_mount);

    drop(outages);
    for alert in &alerts {
        cleared(&mut daemon, alert);
    }
    assert_eq!(all_alerts(&mut daemon).len(), 2);
}

#[scenario(GuestOnly, Matrix)]
fn doctor_finds_the_one_directory_of_an_export_that_is_stale() {
    let sandbox = Sandbox::enter();
    let share = Share::mount(&sandbox, "export", "vers=4.2,noac");
    let [kept, deleted] = ["kept", "deleted"].map(|name| {
        fs::create_dir(share.server.directory().join(name)).unwrap();
        mounts::bind(format!("{}/{name}", share.target), sandbox.dir(name));
        sandbox.path(name)
    });
    fs::remove_dir(share.server.directory().join("deleted")).unwrap();
    let (_, report) = doctor(&sandbox, &[]);
    let findings: Vec<_> = list(&report["findings"])
        .iter()
        .map(|finding| json!([finding["kind"], finding["targets"]]))
        .collect();
    assert_eq!(findings, [json!(["stale", [deleted]])], "{report}");
    mounts::unmount(kept);
}

#[scenario(GuestOnly, Matrix)]
fn a_server_that_completes_other_requests_is_not_unresponsive() {
    let sandbox = Sandbox::enter();
    let busy = Share::mount(&sandbox, "busy", "vers=3");
    fs::File::create(busy.server.directory().join("large")).unwrap().set_len(64 << 20).unwrap();
    let daemon = Daemon::start(&sandbox, &[]);
    let _slowness = busy.server.delay_replies(Duration::from_millis(300));
    // The answer to a health check has to queue behind all that this reads.
    let input = format!("if={}/large", busy.target);
    let reader = Running::start(Command::new("dd").args([&input, "bs=16M", "iflag=direct"]));
    wait_until("the read to wait", || {
        fs::read_to_string(format!("/proc/{}/stack", reader.pid())).unwrap().contains("direct")
    });
    let why = daemon.get(&why_route(&busy.target));
    let verdict = json!([why["health"], why["stack"][1]["state"], why["findings"]]);
    assert_eq!(verdict, json!(["ok", "answering", []]), "{why}");
}
