//! Values of flags that can only be mistakes.

use std::path::Path;

use mountscope_tests::{Background, Daemon, Sandbox, container::Container, wait_until};

/// Gives the stderr of a command that must end by itself with `code`.
#[track_caller]
fn refusal(sandbox: &Sandbox, arguments: &[&str], code: i32) -> String {
    let mut command = Background::spawn(sandbox, &mut sandbox.command(arguments));
    wait_until("it to end or to start", || {
        assert!(!command.stderr().contains("listening on"), "{arguments:?} was accepted");
        command.child.try_wait().unwrap().is_some()
    });
    assert_eq!(command.exit_code(), Some(code), "{arguments:?}: {}", command.stderr());
    command.stderr()
}

#[test]
fn a_time_of_zero_and_an_empty_name_are_refused() {
    let sandbox = Sandbox::enter();
    for arguments in [
        &["run", "--stuck-after", "0s"][..],
        &["run", "--stuck-after", "1ns"],
        &["run", "--node", ""],
        &["check", "--timeout", "0s", "/"],
        &["trace", "--since", "0s"],
        &["trace", "--pod", ""],
        &["trace", "--process", ""],
        &["profile", "--for", "0"],
        &["top", "--for", "0s"],
        &["top", "--window", "0s"],
    ] {
        let message = refusal(&sandbox, arguments, 2);
        assert!(message.contains(arguments[1]), "{message}");
    }
}

#[test]
fn a_kubelet_root_that_the_daemons_namespace_lacks_is_refused_and_not_made() {
    let sandbox = Sandbox::enter();
    let absent = sandbox.path("kubelt");
    let plugin = ["run", "--csi-driver", "nfs.csi.k8s.io", "--kubelet-root"];
    let message = refusal(&sandbox, &[&plugin[..], &[&absent]].concat(), 1);
    assert!(message.contains("--kubelet-root") && message.contains(&absent), "{message}");
    assert!(!Path::new(&absent).exists());
    refusal(&sandbox, &["run", "--kubelet-root", &absent], 1);

    let [only_here, only_there] = [sandbox.dir("lib/here"), sandbox.path("lib/there")];
    let script = format!("mount -t tmpfs lib {}; mkdir {only_there}", sandbox.path("lib"));
    let host = Container::unshared("private", &script);
    let namespace = format!("--mount-ns=/proc/{}/ns/mnt", host.pid);
    refusal(&sandbox, &[&plugin[..], &[&only_here, &namespace]].concat(), 1);
    Daemon::start(&sandbox, &[&plugin[1..], &[&only_there, &namespace]].concat());
}

#[test]
fn a_missing_directory_that_may_come_later_gets_a_warning() {
    let sandbox = Sandbox::enter();
    let [logs, volumes] = ["logs", "volumes"].map(|name| sandbox.path(name));
    let daemon = Daemon::start(&sandbox, &["--pod-logs", &logs, "--allow-under", &volumes]);
    for words in [format!("--allow-under {volumes}"), format!("--pod-logs {logs}")] {
        wait_until(&words, || daemon.log().contains(&words));
    }
}
