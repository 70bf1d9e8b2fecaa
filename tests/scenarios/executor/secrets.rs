//! A secret reaches its filesystem, and no argument, error, event or log.

use std::{fs, path::Path};

use mountscope_tests::host;
use serde_json::json;

use super::rig::{Rig, of_type, refusal, shows, tmpfs, with};

#[track_caller]
fn assert_never_printed(rig: &mut Rig) {
    rig.daemon.stop();
    let stream = fs::read_to_string(&rig.daemon.stream_path).unwrap();
    assert!(stream.contains("\"operation\""));
    for printed in [stream, rig.daemon.log()] {
        assert!(!printed.contains("CANARY"), "{printed}");
    }
}

#[test]
fn a_secret_goes_by_syscall_and_is_not_quoted_when_it_is_refused() {
    let mut rig = Rig::start();
    let request = tmpfs(&rig.path("target"));
    for (fields, status) in [
        (json!({"secret_options": ["password=my,CANARY"]}), 422),
        (json!({"secret_options": ["CANARY"]}), 422),
        (json!({"secret_options": ["size=CANARY"]}), 422),
        (json!({"secret_options": "password=CANARY"}), 400),
        (json!({"options": ["password=my,CANARY"]}), 400),
        (json!({"source": "//me:CANARY@server/share", "fstype": "ext4"}), 422),
    ] {
        let error = rig.mount(&with(&request, fields)).expect(status);
        assert!(!error.to_string().contains("CANARY"), "{error}");
    }

    let file = rig.sandbox.own("secrets");
    fs::write(&file, "nr_inodes=4321\n").unwrap();
    let file = file.to_str().unwrap();
    let target = rig.path("target");
    rig.sandbox.stdout(&["mount", "-t", "tmpfs", "--secret-options-file", file, "a", &target]);
    assert!(shows(&target, "nr_inodes=4321"));
    assert_never_printed(&mut rig);
}

#[test]
fn a_helper_with_a_known_channel_gets_the_password_there_and_its_output_is_scrubbed() {
    if !host::can_run(!Path::new("/sbin/mount.smb3").exists(), "no real mount.smb3") {
        return;
    }
    let mut rig = Rig::start();
    let script = "{ echo \"$@\"; env; } >$OWN/visible; secret=$(cat <&$PASSWD_FD)
        echo \"$secret\" >$OWN/received; echo \"denied: $secret, that is ${secret#*,}\"; exit 1";
    rig.helper("smb3", script);
    let secret = json!({"secret_options": ["password=my,CANARY"]});
    let reply = rig.mount(&with(&of_type("smb3", &rig.path("target")), secret));
    let message = refusal(reply, 422, "helper_failed");
    assert!(message.contains("denied") && !message.contains("CANARY"), "{message}");
    assert_eq!(rig.helper_output("received"), "my,CANARY");
    assert!(!rig.helper_output("visible").contains("CANARY"));
    assert_never_printed(&mut rig);
}

#[test]
fn a_helper_that_could_take_a_secret_only_as_an_argument_is_not_run() {
    let mut rig = Rig::start();
    rig.helper("plain", "land");
    for fields in [
        json!({"secret_options": ["password=CANARY"]}),
        json!({"source": "me:CANARY@server"}),
        json!({"source": "s3://KEY:CANARY/bucket"}),
        json!({"source": ":sftp,key_pem=CANARY:dir"}),
    ] {
        let reply = rig.mount(&with(&of_type("plain", &rig.path("target")), fields));
        assert!(!refusal(reply, 400, "malformed").contains("CANARY"));
    }
    assert!(rig.runs("plain").is_empty());
    assert_never_printed(&mut rig);
}

#[test]
fn a_helper_gets_an_unusual_source_that_has_no_credential() {
    let rig = Rig::start();
    rig.helper("plain", "echo \"$SOURCE\" >$OWN/source; land");
    let sources = ["a:b:c", ":sftp,host=example.com:dir", "me@host:/home/me@example.com", "id=7"];
    for (index, source) in sources.into_iter().enumerate() {
        let target = rig.path(&format!("target{index}"));
        let request = with(&of_type("plain", &target), json!({"source": source}));
        assert!(rig.changes(&request));
        assert_eq!(rig.helper_output("source"), source);
        assert!(!rig.changes(&request));
    }
}

#[test]
fn the_credentials_file_of_mount_cifs_reaches_its_helper_outside_the_arguments() {
    if !host::can_run(!Path::new("/sbin/mount.smb3").exists(), "no real mount.smb3") {
        return;
    }
    let mut rig = Rig::start();
    // mount.cifs reads the file again when it retries.
    let script = "{ echo \"$@\"; env; } >$OWN/visible; file=${4##*credentials=}
        cat $file; cat $file >$OWN/received; exit 1";
    rig.helper("smb3", script);
    let file = rig.sandbox.own("secrets").display().to_string();
    let clean = "username=CANARY1\npassword=a, CANARY2=\ndomain=CANARY3\n";
    for (index, text) in [
        clean.to_owned(),
        format!("\u{feff}# The share\r\n\r\n{}", clean.replace('\n', "\r\n")),
        "DOM = CANARY3 \n  user = CANARY1\npass\t= a, CANARY2=".to_owned(),
    ]
    .into_iter()
    .enumerate()
    {
        fs::write(&file, text).unwrap();
        let target = rig.path(&format!("target{index}"));
        let command = ["mount", "-t", "smb3", "--secret-options-file", &file, "//a/b", &target];
        let message = String::from_utf8(rig.sandbox.run(&command).stderr).unwrap();
        assert!(message.contains("exited with code 1") && !message.contains("CANARY"), "{message}");
        assert_eq!(rig.helper_output("received") + "\n", clean);
        assert!(!rig.helper_output("visible").contains("CANARY"));
        fs::remove_file(rig.sandbox.own("received")).unwrap();
    }
    assert_never_printed(&mut rig);
}

#[test]
fn a_secrets_file_may_have_spaces_around_its_equals_sign_and_must_not_be_empty() {
    let rig = Rig::start();
    let file = rig.sandbox.own("secrets").display().to_string();
    let target = rig.path("target");
    let command = ["mount", "-t", "tmpfs", "--secret-options-file", &file, "a", &target];
    for text in ["", "\u{feff}\r\n \n", "# password=old\n"] {
        fs::write(&file, text).unwrap();
        let message = String::from_utf8(rig.sandbox.run(&command).stderr).unwrap();
        assert!(message.contains("holds no secret option"), "{text:?}: {message}");
    }
    fs::write(&file, "nr_inodes = 4321\n").unwrap();
    rig.sandbox.stdout(&command);
    assert!(shows(&target, "nr_inodes=4321"));
}
