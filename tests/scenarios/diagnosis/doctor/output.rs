//! The bundle for a support ticket, and the progress on a terminal.

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Container, alone},
    fuse::Fuse,
    run,
};

use crate::diagnosis::support::raised;

#[test]
fn the_bundle_has_the_findings_and_the_events_and_no_secret() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut daemon = Daemon::start(&sandbox, &[]);
        let mut server = Fuse::mount_named("https://user:CANARY@host/bucket", sandbox.path("dead"));
        let _container = Container::unshared("private", "");
        server.die();
        raised(&mut daemon, "fuse_disconnected", |_| true);
        let file = sandbox.path("ticket.tar.gz");
        let unpacked =
            |name: &str| run(&["tar", "-xzOf", &file, "--wildcards", &format!("*/{name}")]);
        for has_daemon in [true, false] {
            assert_eq!(sandbox.run(&["doctor", "--bundle", &file]).status.code(), Some(32));
            assert!(
                unpacked("findings.json").contains("disconnected")
                    && unpacked("kernel.txt").contains("Linux")
            );
            assert!(
                unpacked("status.json").contains("features")
                    && unpacked("mountinfo").contains("/bucket")
            );
            assert_eq!(unpacked("events.jsonl").contains("fuse_disconnected"), has_daemon);
            assert!(!unpacked("*").contains("CANARY"));
            has_daemon.then(|| daemon.stop());
        }
        let output = sandbox.run(&["doctor", "--bundle", "/no/such/ticket.tar.gz"]);
        assert!(
            String::from_utf8_lossy(&output.stderr).contains("cannot write /no/such/ticket.tar.gz")
        );
    });
}

#[test]
fn a_terminal_is_shown_progress() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let server = Fuse::mount(sandbox.path("hung"));
        server.stop_reading();
        let terminal = nix::pty::openpty(None, None).unwrap();
        let output = sandbox.command(&["doctor"]).stderr(terminal.slave).output().unwrap();
        let mut shown = [0; 4096];
        let length = nix::unistd::read(&terminal.master, &mut shown).unwrap();
        assert!(String::from_utf8_lossy(&shown[..length]).contains("\rChecking every mount"));
        assert_eq!(output.status.code(), Some(32));
    });
}
