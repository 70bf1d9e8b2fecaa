//! `list --from`: a mount table from another machine.

use std::{
    fs::{self, File},
    process::{Command, Output},
};

use mountscope_tests::{Sandbox, mounts, run};
use serde_json::{Value, json};

use super::support::exited_with;

const AWKWARD: &str = concat!(
    "20 1 8:1 / / rw - ext4 /dev/sda1 rw,context=\"system_u:object_r:a_t:s0:c1,c2\",noload\n",
    "21 20 0:5 / /c rw shared:1 - 9p C:\\134 rw,aname=drvfs;path=C:\\Program Files,mmap\n",
    "22 20 0:6 / /empty rw - tmpfs  rw\n",
);

fn list(sandbox: &Sandbox, contents: impl AsRef<[u8]>, format: &str) -> Output {
    let file = sandbox.own("saved");
    fs::write(&file, contents).unwrap();
    let mut command = sandbox.command(&["list", "--from", "-", "--format", format]);
    command.stdin(File::open(file).unwrap()).output().unwrap()
}

/// One field of each item in a JSON list.
fn each(output: &Output, list: &str, field: &str) -> Vec<Value> {
    let body: Value = serde_json::from_slice(&output.stdout).unwrap();
    body[list].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn raw_spaces_and_quoted_commas_parse_and_print_back_the_same() {
    let sandbox = Sandbox::enter();
    assert_eq!(list(&sandbox, AWKWARD, "mountinfo").stdout, AWKWARD.as_bytes());
    assert_eq!(
        each(&list(&sandbox, AWKWARD, "json"), "mounts", "super_options"),
        [
            json!(["rw", "context=\"system_u:object_r:a_t:s0:c1,c2\"", "noload"]),
            json!(["rw", "aname=drvfs;path=C:\\134Program Files", "mmap"]),
            json!(["rw"]),
        ]
    );
}

#[test]
fn a_bad_line_is_named_by_number_and_the_rest_is_kept() {
    let sandbox = Sandbox::enter();
    let output = list(&sandbox, AWKWARD.replacen('\n', "\n23 20 0:7 / /cut\n", 1), "mountinfo");
    assert!(exited_with(0, &output).contains("line 2 "));
    assert_eq!(output.stdout, AWKWARD.as_bytes());
}

#[test]
fn a_file_without_mounts_is_told_what_is_wrong_with_it() {
    let sandbox = Sandbox::enter();
    for (contents, mentions) in [
        ("\n", "is empty"),
        ("hello\n", "/proc/PID/mountinfo"),
        (include_str!("../../fixtures/v1.jsonl"), "mountscope trace --from"),
        (&run(&["findmnt"]), "as from `list`, `findmnt` or `df`"),
        (&AWKWARD.repeat(2), "two mount tables joined, since line 4"),
    ] {
        let message = exited_with(1, &list(&sandbox, contents, "tree"));
        assert!(message.contains(mentions), "{message}");
    }
}

#[test]
fn a_file_without_end_is_refused_at_the_limit() {
    let output = Sandbox::enter().run(&["list", "--from", "/dev/zero"]);
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(error.contains("larger than the limit of 134,217,728 bytes"), "{error}");
}

#[test]
fn the_targets_are_those_that_findmnt_reads() {
    let sandbox = Sandbox::enter();
    for name in ["a b", "a b", "a b/tab\tand\nnewline", "é"] {
        mounts::tmpfs(sandbox.path(name));
    }
    let ours = list(&sandbox, mounts::mountinfo(), "json");
    let mut findmnt = Command::new("findmnt");
    findmnt.args(["--list", "--json", "--output", "TARGET", "-F"]).arg(sandbox.own("saved"));
    let theirs = findmnt.env("LC_ALL", "C.UTF-8").output().unwrap();
    assert_eq!(each(&ours, "mounts", "target"), each(&theirs, "filesystems", "target"));
}

#[test]
fn proc_mounts_and_the_output_of_mount_list_the_same_mounts_as_mountinfo() {
    let sandbox = Sandbox::enter();
    ["a b", "a b", "a b/c"].into_iter().for_each(|name| mounts::tmpfs(sandbox.path(name)));
    let expected = list(&sandbox, mounts::mountinfo(), "json");
    for contents in [fs::read_to_string("/proc/thread-self/mounts").unwrap(), run(&["mount"])] {
        let listed = list(&sandbox, &contents, "json");
        assert!(exited_with(0, &listed).contains("inferred from the paths"));
        for field in ["target", "fstype"] {
            assert_eq!(each(&listed, "mounts", field), each(&expected, "mounts", field));
        }
        assert!(
            each(&listed, "mounts", "covered").ends_with(&[true, false, false].map(Value::from))
        );
        assert!(exited_with(1, &list(&sandbox, &contents, "mountinfo")).contains("has no ids"));
    }
}

#[test]
fn a_gzipped_table_is_listed_and_the_advice_for_a_bundle_of_several_works() {
    let sandbox = Sandbox::enter();
    for node in ["a", "b"] {
        let directory = sandbox.dir(&format!("mountscope-bundle/nodes/{node}"));
        fs::write(format!("{directory}/mountinfo"), AWKWARD).unwrap();
    }
    let table = sandbox.path("mountscope-bundle/nodes/a/mountinfo");
    let gzipped = Command::new("gzip").args(["--stdout", &table]).output().unwrap().stdout;
    assert_eq!(list(&sandbox, gzipped, "mountinfo").stdout, AWKWARD.as_bytes());

    let bundle = sandbox.path("the cluster.tar.gz");
    run(&["tar", "-czf", &bundle, "-C", &sandbox.path(""), "mountscope-bundle"]);
    let message = exited_with(1, &sandbox.run(&["list", "--from", &bundle]));
    assert!(message.contains("has 2 mount tables"), "{message}");
    let advice = message.split('`').nth(1).unwrap();
    let program = format!("| {}", mountscope_tests::binary().display());
    assert!(run(&["sh", "-c", &advice.replace("| mountscope", &program)]).contains("/empty"));
}
