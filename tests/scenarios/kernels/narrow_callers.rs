//! 32-bit programs have syscall numbers and registers of their own.

use std::process::Command;

use mountscope_tests::{Daemon, Sandbox, host};
use serde_json::json;

#[scenario(GuestOnly, Ci(Linux6_18), Matrix)]
fn the_calls_of_a_32_bit_program_are_traced_by_every_source() {
    let sandbox = Sandbox::enter();
    for source in host::function_sources().iter().chain(&["tracepoint"]) {
        let mut daemon = Daemon::start(&sandbox, &["--call-source", source]);
        let directory = sandbox.dir(source);
        let target = sandbox.dir(&format!("{source}/place"));
        // Busybox tells what to be from its own name.
        let script = "exec -a busybox busybox32 \"$@\"";
        let run = |arguments: &[&str]| {
            let mut command = Command::new("bash");
            command.args(["-c", script, "-"]).args(arguments).current_dir(&directory);
            let mut child = command.spawn().unwrap();
            assert!(child.wait().unwrap().success(), "{arguments:?}");
            child.id()
        };
        let pid = run(&["mount", "-t", "tmpfs", "-o", "nosuid,size=1m", "narrow", "place"]);
        let event = daemon.wait_for("call", |event| event["process"]["pid"] == pid);
        let call = &event["call"];
        assert_eq!(
            json!([
                call["syscall"],
                call["source"],
                call["fstype"],
                call["options"],
                call["error"]
            ]),
            json!(["mount", "narrow", "tmpfs", ["size=1m"], null]),
            "{source}: {event}"
        );
        assert!(
            call["flags"].as_array().unwrap().contains(&json!("MS_NOSUID")),
            "{source}: {event}"
        );
        assert_eq!(call["resolved_target"], target, "{source}: {event}");
        daemon.wait_for("mount.added", |event| event["call_id"] == call["id"]);

        let pid = run(&["umount", "-l", &target]);
        let event = daemon.wait_for("call", |event| event["process"]["pid"] == pid);
        let call = &event["call"];
        assert_eq!(
            json!([call["syscall"], call["target"], call["flags"], call["error"]]),
            json!(["umount2", target, ["MNT_DETACH"], null]),
            "{source}: {event}"
        );
        daemon.assert_table_is_exact();
    }
}
