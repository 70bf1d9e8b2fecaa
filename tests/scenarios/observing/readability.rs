//! What the commands print for people.

use std::fs;

use mountscope_tests::Sandbox;

use super::support::exited_with;

#[test]
fn list_keeps_its_columns_aligned() {
    let sandbox = Sandbox::enter();
    let pod = "/var/lib/kubelet/pods/0f3a1b2c-1111-2222-3333-444455556666";
    let long = format!("{pod}/volumes/kubernetes.io~csi/pvc-1/mount");
    let file = sandbox.path("mountinfo");
    let lines = [
        "1 0 8:1 / / rw - ext4 /dev/sda1 rw".to_owned(),
        "2 1 0:5 / /日本 rw - ext4 /dev/sdb1 rw".to_owned(),
        r"3 2 0:6 / /日本/a\012b rw - ext4 /dev/sdc1 rw".to_owned(),
        format!("4 1 0:7 / {long} rw - ext4 /dev/sdd1 rw"),
        format!("5 1 8:1 {long} /bind rw - ext4 /dev/sda1 rw"),
    ];
    fs::write(&file, lines.join("\n")).unwrap();

    let text = sandbox.stdout(&["list", "--from", &file]);
    let (header, rows) = text.split_once('\n').unwrap();
    assert_eq!(rows.lines().count(), lines.len(), "{text}");
    // Each of these two characters takes two cells of a terminal.
    for row in rows.replace("日本", "wide").lines() {
        let column_of = |cell: &str| row.split_once(cell).map(|(before, _)| before.chars().count());
        assert_eq!(column_of("/dev/"), header.find("SOURCE"), "\n{text}");
        assert_eq!(column_of("ext4"), header.find("TYPE"), "\n{text}");
    }
}

#[test]
fn a_missing_command_gets_the_help_without_the_hidden_commands() {
    let sandbox = Sandbox::enter();
    let mut bare = sandbox.command(&[]);
    bare.env_remove("MOUNTSCOPE_SOCKET");
    let with_flag = sandbox.command(&["--socket", &sandbox.path("socket")]);
    let with_variable = sandbox.command(&[]);
    for mut command in [bare, with_flag, with_variable] {
        let help = exited_with(2, &command.output().unwrap());
        let words: Vec<&str> = help.split(|character: char| !character.is_alphabetic()).collect();
        assert!(!words.contains(&"worker") && !words.contains(&"man"), "{help}");
        assert!(help.contains("Commands:") && words.contains(&"status"), "{help}");
    }
}
