//! Builds the inputs of this crate's unit tests.

use mountscope_engine::sources;
use mountscope_model::{
    answers::{
        OpenAlert,
        doctor::{ContainerMount, Finding},
    },
    event::{Health, Text},
    table::{Dev, Entry, Table},
};
use serde_json::{Value, json};

use crate::health::{FilesystemToCheck, Verdict};

/// A table of these lines of mountinfo. Unless one of them is mount 1, that is a root filesystem on 8:1.
pub fn table(lines: &[impl AsRef<str>]) -> Table {
    let mut lines: Vec<&str> = lines.iter().map(AsRef::as_ref).collect();
    if !lines.iter().any(|line| line.starts_with("1 ")) {
        lines.insert(0, "1 0 8:1 / / rw - ext4 /dev/sda1 rw");
    }
    sources::table_from(lines.join("\n").as_bytes()).unwrap()
}

/// The mount with this id, whether or not it is covered.
pub fn entry(table: &Table, id: u32) -> Entry {
    table.select(|mount| mount.id == id).remove(0)
}

/// The filesystem of the mount with the id 2.
pub fn filesystem(lines: &[&str]) -> FilesystemToCheck {
    let table = table(lines);
    FilesystemToCheck::new(&entry(&table, 2), &table, None)
}

pub fn dev(number: &str) -> Dev {
    Dev::parse(number).unwrap()
}

/// A verdict whose texts are placeholders.
pub fn verdict(health: Health) -> Verdict {
    Verdict { health, detail: "DETAIL".to_owned(), remedy: "REMEDY".to_owned(), origin: None }
}

/// The namespace of the process `pid`.
pub fn container(pid: u32) -> ContainerMount {
    ContainerMount { mnt_ns: pid, pid, name: None, target: "/".into(), pod: None, container: None }
}

/// An open alert, from the members of its JSON that matter to a test.
pub fn alert(mut members: Value) -> OpenAlert {
    members["id"] = json!("1");
    members["since"] = json!("2026-01-01T00:00:00Z");
    members["message"] = json!("");
    serde_json::from_value(members).unwrap()
}

/// A finding's kind and its mounts, as in `stale /on/host 42:/in/container`, where 42 is a pid.
pub fn summary(finding: &Finding) -> String {
    let mut words = vec![finding.kind.to_string()];
    words.extend(finding.targets.iter().map(Text::to_string));
    words.extend(finding.containers.iter().map(|mount| format!("{}:{}", mount.pid, mount.target)));
    words.join(" ")
}

pub fn summaries<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Vec<String> {
    findings.into_iter().map(summary).collect()
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "{text:?} does not say {words:?}");
}
