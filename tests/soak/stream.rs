//! Reads the daemon's stdout as a log pipeline would, and rebuilds the table from it.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Lines},
    process::ChildStdout,
    thread::{self, JoinHandle},
};

use serde_json::Value;

/// A soak that never caused one of these did not do its job.
const EXPECTED: [&str; 11] = [
    "call",
    "container.setup",
    "helper",
    "io.error",
    "fix",
    "operation",
    "fuse_unresponsive",
    "retry_storm",
    "kernel",
    "flood",
    "resync",
];

const OVERFLOWS: [&str; 2] = ["the probes' records were lost", "fanotify's queue overflowed"];

#[derive(Default)]
struct Seen {
    /// By type. Alerts are counted by their kind, and losses by their `where`.
    counts: BTreeMap<String, u64>,
    /// The target of each uid that was added since the start.
    table: BTreeMap<String, Value>,
}

pub struct Stream(JoinHandle<Seen>);

impl Stream {
    /// Waits for `ready`.
    pub fn follow(stdout: ChildStdout) -> Self {
        let mut lines = BufReader::with_capacity(1 << 16, stdout).lines();
        lines.next().expect("the daemon ended").unwrap();
        Self(thread::spawn(|| read(lines)))
    }

    /// `mounts` are those under test, as the daemon listed them last.
    pub fn assert_adds_up_to(self, mounts: &Value) {
        let seen = self.0.join().unwrap();
        println!("events: {:?}", seen.counts);
        for name in EXPECTED {
            assert!(seen.counts.contains_key(name), "there was no `{name}`");
        }
        assert!(!seen.counts.contains_key("stdout"), "this machine is too busy to read the stream");
        let entry = |mount: &Value| (mount["uid"].to_string(), mount["target"].clone());
        assert_eq!(seen.table, mounts.as_array().unwrap().iter().map(entry).collect());
    }
}

fn read(lines: Lines<BufReader<ChildStdout>>) -> Seen {
    let mut seen = Seen::default();
    for line in lines {
        let event: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let mut name = event["type"].as_str().unwrap();
        let mount = &event["mount"];
        match name {
            "mount.added" | "mount.changed" => {
                seen.table.insert(mount["uid"].to_string(), mount["target"].clone());
            }
            "mount.removed" => drop(seen.table.remove(&mount["uid"].to_string())),
            "alert" => name = event["alert"]["kind"].as_str().unwrap(),
            "lost" => name = event["lost"]["where"].as_str().unwrap(),
            // Any other reason would mean that a change was missed, and reconciled.
            "resync" => assert!(
                OVERFLOWS.iter().any(|reason| event["resync"]["reason"] == *reason),
                "{event}"
            ),
            _ => {}
        }
        *seen.counts.entry(name.to_owned()).or_default() += 1;
    }
    seen
}
