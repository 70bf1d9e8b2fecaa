//! What the daemon holds between two laps.

use std::{collections::BTreeMap, fmt, fs, process::Command};

use mountscope_tests::{
    processes::{self, descriptor_field},
    wait_until,
};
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
    /// How many descriptors lead to each file, or to each kind of thing that is no file, such as `socket`.
    descriptors: BTreeMap<String, usize>,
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
    (
        "descriptors but for workers",
        |held| held.descriptors.values().sum::<usize>() - 3 * held.workers,
        0,
    ),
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
        Self {
            kibibytes: processes::resident_bytes(pid) / 1024,
            threads: processes::threads(pid),
            descriptors: count_descriptors(pid),
            workers: processes::children(pid).len(),
            map_entries: map_entries(pid, |name| name != FLOOD_COUNTS),
        }
    }
}

fn count_descriptors(pid: u32) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    for link in entries.filter_map(|entry| fs::read_link(entry.path()).ok()) {
        let link = link.to_string_lossy();
        let kind = ["pipe", "socket"].into_iter().find(|kind| link.starts_with(kind));
        *counts.entry(kind.unwrap_or(&link).to_owned()).or_default() += 1;
    }
    counts
}

pub fn await_end_of_floods(pid: u32) {
    wait_until("the counts of floods to be removed", || {
        map_entries(pid, |name| name == FLOOD_COUNTS) == 0
    });
}

/// How many entries the hash maps with the `wanted` names have together.
fn map_entries(pid: u32, wanted: fn(&str) -> bool) -> usize {
    let descriptors = processes::descriptors(pid);
    let hashes = descriptors.iter().filter(|info| descriptor_field(info, "map_type") == Some(HASH));
    let ask = |verb: &str, id: &str| {
        let output = Command::new("bpftool").args(["--json", "map", verb, "id", id]).output();
        serde_json::from_slice::<Value>(&output.unwrap().stdout).unwrap()
    };
    let ids = hashes.filter_map(|info| descriptor_field(info, "map_id"));
    let ids = ids.filter(|id| wanted(ask("show", id)["name"].as_str().unwrap()));
    let counts: Vec<usize> = ids.map(|id| ask("dump", id).as_array().unwrap().len()).collect();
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
        assert!(
            late <= early + play,
            "from {early} {name} early on to {late} at the end, with the descriptors {:?} and then {:?}",
            history[0].descriptors,
            history[history.len() - 1].descriptors
        );
    }
}
