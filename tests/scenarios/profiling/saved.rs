//! `profile --from` reads what a real daemon wrote.

use std::{fs, process::Command};

use mountscope_tests::{Daemon, Sandbox, mounts};
use serde_json::{Value, json};

#[test]
fn a_gzipped_journal_with_log_lines_and_a_cut_end_is_read_from_stdin() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    (0..20).for_each(|index| mounts::tmpfs(sandbox.path(&index.to_string())));
    daemon.stop();
    let stream = fs::read_to_string(&daemon.stream_path).unwrap();
    let lines = ["INFO starting"].into_iter().chain(stream.lines()).chain([&stream[..60]]);
    let journal: Vec<_> = lines.map(|line| format!("Jan 02 03:04:05 n1 unit[7]: {line}")).collect();
    let file = sandbox.path("journal");
    fs::write(&file, journal.join("\n")).unwrap();
    assert!(Command::new("gzip").arg(&file).status().unwrap().success());

    let read = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        let mut command = sandbox.command(&["profile", "--json", "--from", "-"]);
        let output = command.stdin(fs::File::open(&file).unwrap()).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let gzipped = fs::read(format!("{file}.gz")).unwrap();
    let report = read(&gzipped);
    assert_eq!((&report["total"]["count"], &report["input"]["skipped"]), (&json!(20), &json!(2)));
    assert_eq!(report["filtered"], true);
    let cut = read(&gzipped[..gzipped.len() - 4]);
    assert!(cut["notes"].to_string().contains("stdin is cut short"), "{}", cut["notes"]);
    assert_eq!(cut["total"], report["total"]);
}

#[test]
fn what_holds_no_events_is_an_error_that_says_why() {
    let sandbox = Sandbox::enter();
    let file = sandbox.path("input");
    for (contents, more, cause) in [
        (&b""[..], &[][..], "no events"),
        (b"hello\n{\"a\":1}\n", &[], "2 lines skipped"),
        (&[b'x'; 300_000], &[], "256 KiB"),
        (b"\x28\xb5\x2f\xfd", &[], "zstdcat"),
        (b"kept", &["--html", &file], "also the input"),
    ] {
        fs::write(&file, contents).unwrap();
        let output = sandbox.command(&["profile", "--from", &file]).args(more).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && stderr.contains(cause), "{stderr}");
        assert_eq!(fs::read(&file).unwrap(), contents);
    }
}
