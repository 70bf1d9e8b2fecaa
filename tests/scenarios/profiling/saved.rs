//! `profile --from` and `trace --from` read what a real daemon wrote.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use mountscope_tests::{Background, Daemon, Sandbox, mounts, run, wait_until};
use serde_json::{Value, json};

/// It has a sequence of the new mount API, changes before their calls, and a time that goes back.
const STREAM: &str = include_str!("../../fixtures/v1.jsonl");

/// What `profile` and both forms of `trace` print for files with these contents.
fn results(sandbox: &Sandbox, contents: &[Vec<u8>]) -> [String; 3] {
    let files =
        Vec::from_iter((0..contents.len()).map(|index| sandbox.path(&format!("file-{index}"))));
    files.iter().zip(contents).for_each(|(file, contents)| fs::write(file, contents).unwrap());
    [&["profile", "--json"][..], &["trace"], &["trace", "--json"]].map(|command| {
        sandbox.stdout(
            &[command, &["--from"], &Vec::from_iter(files.iter().map(String::as_str))].concat(),
        )
    })
}

fn each_line(change: impl Fn(&str) -> String) -> Vec<u8> {
    String::from_iter(STREAM.lines().map(|line| change(line) + "\n")).into()
}

#[test]
fn overlapping_reversed_and_rotated_files_read_like_the_clean_stream() {
    let sandbox = Sandbox::enter();
    let lines = Vec::from_iter(STREAM.split_inclusive('\n'));
    let clean = results(&sandbox, &[STREAM.into()]);
    for (what, files) in [
        ("overlapping", vec![lines[..15].concat(), lines[12..].concat()]),
        ("reversed", vec![lines.iter().rev().copied().collect()]),
        ("newest first", vec![lines[14..].concat(), lines[4..14].concat(), lines[..4].concat()]),
    ] {
        assert_eq!(
            results(&sandbox, &Vec::from_iter(files.into_iter().map(Vec::from))),
            clean,
            "{what}"
        );
    }
}

#[test]
fn a_stream_that_other_programs_have_rewritten_reads_like_the_clean_one() {
    let sandbox = Sandbox::enter();
    let clean = results(&sandbox, &[STREAM.into()]);
    let array = format!("[{}]", Vec::from_iter(STREAM.lines()).join(","));
    let utf16 = format!("\u{feff}{}", STREAM.replace('\n', "\r\n"));
    for (what, contents) in [
        ("indented", STREAM.replace(",\"", ",\n  \"").replace("\":", "\": ").into()),
        ("an array", array.into()),
        ("a shipper's", each_line(|line| json!({"message": line, "host": "a"}).to_string())),
        (
            "parsed by a shipper",
            each_line(|line| format!(r#"{{"jsonPayload":{line},"severity":"INFO"}}"#)),
        ),
        ("after a hole", [&vec![0; 300_000], STREAM.as_bytes()].concat()),
        ("UTF-16", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect()),
    ] {
        assert_eq!(results(&sandbox, &[contents]), clean, "{what}");
    }
}

#[test]
fn events_that_journalctl_has_emptied_are_blamed_on_it() {
    let sandbox = Sandbox::enter();
    let file = sandbox.path("journal");
    let entry =
        |line: &str| json!({"MESSAGE": Some(line).filter(|line| line.len() < 600)}).to_string();
    fs::write(&file, each_line(entry)).unwrap();
    assert!(sandbox.stdout(&["profile", "--from", &file]).contains("`--all`"));
    assert!(
        String::from_utf8(sandbox.run(&["trace", "--from", &file]).stderr)
            .unwrap()
            .contains("`--all`")
    );
}

#[test]
fn the_nodes_of_a_bundle_are_traced_side_by_side_in_the_order_of_time() {
    let sandbox = Sandbox::enter();
    for node in ["node-1", "second-node"] {
        let directory = sandbox.dir(&format!("mountscope-bundle/nodes/{node}"));
        fs::write(format!("{directory}/events.jsonl"), STREAM.replace("node-1", node)).unwrap();
        fs::write(format!("{directory}/status.json"), "{}").unwrap();
    }
    let bundle = sandbox.path("bundle");
    run(&["tar", "-czf", &bundle, "-C", &sandbox.path(""), "mountscope-bundle"]);
    let output = sandbox.run(&["trace", "--from", &bundle]);
    assert_eq!(String::from_utf8(output.stderr).unwrap(), "");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.starts_with("TIME (UTC)   NODE        PROCESS"), "{text}");
    assert!(text.lines().skip(2).map(|line| &line[..12]).is_sorted(), "{text}");
    let [_, alone, _] = results(&sandbox, &[STREAM.into()]);
    for column in [" node-1      ", " second-node "] {
        let own =
            text.lines().filter(|line| line.contains(column)).map(|line| line.replace(column, " "));
        assert_eq!(Vec::from_iter(own), Vec::from_iter(alone.lines().skip(2)));
    }
}

#[test]
fn with_follow_a_pipe_is_traced_before_it_ends() {
    let sandbox = Sandbox::enter();
    let (reader, mut writer) = std::io::pipe().unwrap();
    let mut command = sandbox.command(&["trace", "--from", "-", "--follow"]);
    let trace = Background::spawn(&sandbox, command.stdin(Stdio::from(reader)));
    writer.write_all(STREAM.as_bytes()).unwrap();
    wait_until("a line of the trace", || trace.stdout().contains("scratch on /mnt/data"));
}

#[test]
fn our_own_bundle_gives_its_events_and_its_table() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    let volume = sandbox.path("volume");
    mounts::tmpfs(&volume);
    let bundle = sandbox.own("bundle.tar.gz");
    let bundle = bundle.to_str().unwrap();
    sandbox.run(&["doctor", "--bundle", bundle]);
    for command in ["trace", "profile", "list"] {
        let output = sandbox.run(&[command, "--from", bundle]);
        assert_eq!(String::from_utf8(output.stderr).unwrap(), "", "{command}");
        assert!(String::from_utf8(output.stdout).unwrap().contains(&volume), "{command}");
    }
    for (member, cause) in [
        ("findings.json", "findings of `doctor`"),
        ("findings.txt", "findings of `doctor`"),
        ("status.json", "daemon's status"),
    ] {
        let file = sandbox.path(member);
        fs::write(&file, run(&["tar", "-xOf", bundle, &format!("mountscope-bundle/{member}")]))
            .unwrap();
        let error = String::from_utf8(sandbox.run(&["trace", "--from", &file]).stderr).unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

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
        (b"hello\n{\"a\":1}\n", &[], "Skipped 2 lines"),
        (&[&br#"{"v":1,"a":""#[..], &[b'x'; 300_000]].concat(), &[], "256 KiB"),
        (br#"{"v":"1","type":"ready"}"#, &[], r#"invalid type: string "1""#),
        (STREAM.replace(r#""v":1"#, r#""v":2"#).as_bytes(), &[], "version 2 of the format"),
        (b"{\x1b[34m\"v\"\x1b[0m:1}", &[], "colour codes"),
        (b"{\"MESSAGE\":null}\n", &[], "`--all`"),
        (b"20 1 8:1 / / rw - ext4 /dev/sda1 rw\n", &[], "mountscope list --from"),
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
