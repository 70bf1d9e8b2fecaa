//! What the daemon holds between two laps.

use std::{fmt, process::Command};

use mountscope_tests::{processes, wait_until};
use serde_json::Value;

/// Of `BPF_MAP_TYPE_HASH`. The others are arrays, or evict by themselves.
const HASH: &str = "1";

/// The map that counts the calls which the rate limit drops. Its entries outlast a lap, so it is checked
/// only at the end.
const FLOOD_COUNTS: &str = "DROPPED_CALLS";

const MAX_IDLE_WORKERS: usize = 4;

pub struct Holdings {
    kibibytes: usize,
    threads: usize,
    descriptors: usize,
    workers: usize,
    map_entries: usize,
}

/// A measure's name, how to read it, and by how much it may differ between laps with no leak.
type Measure = (&'static str, fn(&Holdings) -> usize, usize);

const MEASURES: [Measure; 5] = [
    // The allocator keeps some of what a backlog took.
    ("KiB", |held| held.kibibytes, 8 * 1024),
    // One that encoded a listing stays for a while.
    ("threads", |held| held.threads, 2),
    ("descriptors but for workers", |held| held.descriptors - 3 * held.workers, 0),
    ("workers", |held| held.workers, MAX_IDLE_WORKERS),
    // Other programs on the host may be mounting.
    ("entries in kernel maps", |held| held.map_entries, 2),
];

impl Holdings {
    /// Fails if a zombie or a worker too many stays.
    pub fn at_rest(pid: u32) -> Self {
        wait_until("only idle workers to be left", || {
            let children = processes::children(pid);
            children.len() <= MAX_IDLE_WORKERS && children.into_iter().all(processes::is_alive)
        });
        let descriptors = processes::descriptors(pid);
        Self {
            kibibytes: processes::resident_bytes(pid) / 1024,
            threads: processes::threads(pid),
            descriptors: descriptors.len(),
            workers: processes::children(pid).len(),
            map_entries: map_entries(&descriptors, |name| name != FLOOD_COUNTS),
        }
    }
}

pub fn await_end_of_floods(pid: u32) {
    wait_until("the counts of floods to be removed", || {
        map_entries(&processes::descriptors(pid), |name| name == FLOOD_COUNTS) == 0
    });
}

/// How many entries the hash maps with the `wanted` names have together.
fn map_entries(descriptors: &[String], wanted: fn(&str) -> bool) -> usize {
    let field = |info: &str, name: &str| {
        info.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
    };
    let hashes =
        descriptors.iter().filter(|info| field(info, "map_type:").as_deref() == Some(HASH));
    let ask = |verb: &str, id: &str| {
        let output = Command::new("bpftool").args(["--json", "map", verb, "id", id]).output();
        serde_json::from_slice::<Value>(&output.unwrap().stdout).unwrap()
    };
    let ids = hashes.filter_map(|info| field(info, "map_id:"));
    let ids = ids.filter(|id| wanted(ask("show", id)["name"].as_str().unwrap()));
    let counts: Vec<usize> = ids.map(|id| ask("dump", &id).as_array().unwrap().len()).collect();
    assert!(!counts.is_empty(), "the daemon has no probes");
    counts.iter().sum()
}

impl fmt::Display for Holdings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = MEASURES.map(|(name, read, _)| format!("{} {name}", read(self)));
        formatter.write_str(&parts.join(", "))
    }
}

/// The least of the last third against the most of the first: a leak lifts every later lap.
pub fn assert_flat(history: &[Holdings]) {
    let third = history.len() / 3;
    for (name, read, play) in MEASURES {
        let early = history[..third].iter().map(read).max().unwrap();
        let late = history[history.len() - third..].iter().map(read).min().unwrap();
        assert!(late <= early + play, "from {early} {name} early on to {late} at the end");
    }
}
