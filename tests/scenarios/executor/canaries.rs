//! A canary in any secret position of generated sources, options and secrets files reaches no output.

use std::fs;

use fastrand::Rng;
use mountscope_tests::{host, run};
use rustix::mount::{FsOpenFlags, MountFlags, fsconfig_set_string, fsopen, mount};
use serde_json::json;

use super::rig::{Rig, of_type, tmpfs, with};

/// In each of these, `{}` stands for the secret.
const SOURCES: [&str; 12] = [
    "s3fs#KEY:{}:bucket",
    "KEY:{}:bucket",
    "s3://KEY:{}/bucket",
    "me@example.com:/{}@host",
    ":sftp,key_pem={}:dir",
    ":storj,access_grant={}:b",
    "remote,anything={}:dir",
    "https://me:{}@dav.example/x",
    "https://dav.example/x?t={}",
    "//me%{}@server/share",
    "me:{}@server:/export",
    "Endpoint=a;Shared={}",
];
const SECRET_OPTIONS: [&str; 7] =
    ["{}==", "{}", "password={}", "password = {}", "size={}", "subvol={}", "source={}"];

fn with_secret(form: &str, random: &mut Rng) -> String {
    let parts = ["CANARY", "/", "+", ",", " ", "=", "#", "7"];
    let middle: String = (0..random.usize(..4)).filter_map(|_| random.choice(parts)).collect();
    form.replace("{}", &format!("CANARY{middle}CANARY"))
}

/// The stdout and the stderr of a command, whether or not it succeeds.
fn output_of(rig: &Rig, arguments: &[&str]) -> String {
    let output = rig.sandbox.run(arguments);
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

#[track_caller]
fn assert_clean(place: &str, text: &str) {
    assert!(!text.is_empty(), "{place} is empty");
    let leaks: Vec<&str> = text.lines().filter(|line| line.contains("CANARY")).collect();
    assert!(leaks.is_empty(), "in {place}:\n{}", leaks.join("\n"));
}

fn assert_all_outputs_clean(rig: &mut Rig, targets: &[String]) {
    let bundle = rig.sandbox.own("bundle.tar.gz").display().to_string();
    let history = rig.daemon.api().get("/v1/history").body;
    assert_clean("the history", &String::from_utf8_lossy(&history));
    for has_daemon in [true, false] {
        for format in ["tree", "json", "mountinfo"] {
            assert_clean("list", &rig.sandbox.stdout(&["list", "--format", format]));
        }
        for target in targets.iter().take(if has_daemon { targets.len() } else { 1 }) {
            assert_clean("why", &output_of(rig, &["why", "--json", target]));
        }
        assert_clean("doctor", &output_of(rig, &["doctor", "--timeout=2s", "--bundle", &bundle]));
        assert_clean("the bundle", &run(&["tar", "-xzOf", &bundle]));
        has_daemon.then(|| rig.daemon.stop());
    }
    assert_clean("the stream", &fs::read_to_string(&rig.daemon.stream_path).unwrap());
    assert_clean("the log", &rig.daemon.log());
}

#[test]
fn a_secret_in_a_source_reaches_no_output() {
    let mut rig = Rig::traced();
    let mut random = Rng::with_seed(host::seed());
    rig.helper("echoing", "echo \"cannot reach '$SOURCE', or ${SOURCE#*:}\"; exit 1");
    let mut targets = Vec::new();
    for (index, form) in SOURCES.into_iter().enumerate() {
        let source = with_secret(form, &mut random);
        let target = rig.sandbox.dir(&format!("mounted{index}"));
        mount(&source, &target, "tmpfs", MountFlags::empty(), None).unwrap();
        let context = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
        fsconfig_set_string(&context, "source", &source).unwrap();

        let fresh = rig.path(&format!("fresh{index}"));
        for request in [
            tmpfs(&target),
            of_type("ext4", &target),
            of_type("ext4", &fresh),
            of_type("echoing", &fresh),
            json!({"target": fresh, "options": ["bind"]}),
        ] {
            let reply = rig.mount(&with(&request, json!({"source": source})));
            assert_clean("an answer", &reply.json().to_string());
        }
        targets.push(target);
    }
    let saved = rig.sandbox.own("mountinfo").display().to_string();
    fs::write(&saved, mountscope_tests::mounts::mountinfo()).unwrap();
    assert_clean("a saved table", &rig.sandbox.stdout(&["list", "--from", &saved]));
    assert_all_outputs_clean(&mut rig, &targets);
}

#[test]
fn no_part_of_a_secrets_file_reaches_an_output() {
    let mut rig = Rig::traced();
    let mut random = Rng::with_seed(host::seed());
    let file = rig.sandbox.own("secrets").display().to_string();
    // A long source makes the executor use mount(2).
    let sources = ["short".to_owned(), "long".repeat(80)];
    let mut targets = Vec::new();
    for (index, form) in SECRET_OPTIONS.into_iter().enumerate() {
        let target = rig.path(&format!("target{index}"));
        for source in &sources {
            fs::write(&file, with_secret(form, &mut random)).unwrap();
            let command = ["mount", "-t", "tmpfs", "--secret-options-file", &file, source, &target];
            assert_clean("the command's error", &output_of(&rig, &command));
            let secrets = [with_secret(form, &mut random)];
            let request =
                with(&tmpfs(&target), json!({"source": source, "secret_options": secrets}));
            assert_clean("an answer", &rig.mount(&request).json().to_string());
        }
        targets.push(target);
    }
    assert_all_outputs_clean(&mut rig, &targets);
}
