//! The daemon goes on when what it relies on goes wrong: its log, its signals, its socket and its clock.

use std::{
    fs,
    io::{Read, Write},
    net::Shutdown,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    process::Command,
};

use mountscope_tests::{
    Api, Background, Daemon, Sandbox, binary, eventually,
    fuse::{self, Fuse},
    mounts, processes, run, wait_until,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::support::mount_and_unmount;

#[test]
fn a_log_on_a_hung_filesystem_holds_up_only_the_log() {
    let sandbox = Sandbox::enter();
    let server = Fuse::mount(sandbox.path("logs"));
    let script = r#"exec "$0" run --scope namespace --allow-under "$2" <"$1" >>"$1" 2>>"$1""#;
    let log = sandbox.path(&format!("logs/{}", fuse::LOG));
    let mut command = Command::new("sh");
    command.args(["-c", script]).arg(binary()).args([log, sandbox.dir("volumes")]);
    let mut daemon =
        Background::spawn(&sandbox, command.env("MOUNTSCOPE_SOCKET", sandbox.socket()));
    // If a check fails, the server must die first, or the daemon could not be reaped.
    let server = server;
    wait_until("ready", || server.logged().contains(r#""ready""#));

    server.withhold_answers();
    let mut api = Api::connect(&sandbox.socket());
    for round in 0..3 {
        for worker in processes::children(daemon.child.id()) {
            let _ = kill(Pid::from_raw(worker as i32), Signal::SIGKILL);
        }
        let target = sandbox.path(&format!("volumes/{round}"));
        let wrong = json!({"fstype": "nonsense", "source": "x", "target": target});
        api.post("/v1/mount", &wrong).expect(422);
        api.post("/v1/mount", &json!({"fstype": "tmpfs", "target": target})).expect(200);
    }
    server.resume();
    daemon.signal(Signal::SIGTERM);
    assert_eq!(daemon.exit_code(), Some(0));
    let logged = server.logged();
    assert_eq!(logged.matches(r#""mount.added""#).count(), 3);
    assert_eq!(logged.matches("WARN the mount of").count(), 3, "{logged}");
}

#[test]
fn an_error_at_the_start_reaches_a_stderr_that_is_a_file() {
    let sandbox = Sandbox::enter();
    let mut command = sandbox.command(&["run", "--without", "all", "--call-source", "tracepoint"]);
    let mut daemon = Background::spawn(&sandbox, &mut command);
    assert_eq!(daemon.exit_code(), Some(1));
    assert!(daemon.stderr().contains("cannot work here"), "{}", daemon.stderr());
}

#[test]
fn stray_signals_change_nothing_and_sigquit_flushes() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    for signal in
        [Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGXFSZ, Signal::SIGALRM]
    {
        daemon.signal(signal);
        daemon.status();
    }
    daemon.signal(Signal::SIGSTOP);
    mount_and_unmount(&sandbox.path("a"), 10);
    daemon.signal(Signal::SIGQUIT);
    daemon.signal(Signal::SIGCONT);
    wait_until("the daemon to exit", || !processes::is_alive(daemon.pid()));
    assert_eq!(daemon.events_of("mount.removed").len(), 10);
}

#[test]
fn a_log_at_its_size_limit_costs_only_counted_events() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let length = daemon.stream_path.metadata().unwrap().len();
    for writer in processes::log_writers(daemon.pid()) {
        run(&["prlimit", &format!("--pid={writer}"), &format!("--fsize={length}")]);
    }
    mounts::tmpfs(sandbox.path("a"));
    wait_until("the loss of a change and a call", || daemon.status()["lost"] == 2);
}

#[test]
fn the_socket_comes_back_with_its_directory_or_the_log_says_why_not() {
    let sandbox = Sandbox::enter();
    let directory = sandbox.own("run");
    let socket = sandbox.own("run/api.sock");
    let mut daemon = Daemon::start(&sandbox, &["--socket", socket.to_str().unwrap()]);
    for round in 0..2 {
        fs::rename(&directory, sandbox.own(&round.to_string())).unwrap();
        wait_until("a new socket", || UnixStream::connect(&socket).is_ok());
        Api::connect(&socket).get("/v1/status").expect(200);
        assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    fs::write(sandbox.own("file"), "kept").unwrap();
    fs::rename(sandbox.own("file"), &socket).unwrap();
    wait_until("the reason", || daemon.log().contains("exists and is not a socket"));
    daemon.stop();
    assert_eq!(fs::read_to_string(&socket).unwrap(), "kept");
}

#[test]
fn a_client_that_half_closes_gets_its_answer() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::with_executor(&sandbox);
    let body = json!({"fstype": "tmpfs", "target": sandbox.path("a")}).to_string();
    let mut stream = UnixStream::connect(sandbox.socket()).unwrap();
    let mut answer = String::new();
    write!(stream, "POST /v1/mount HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200") && answer.contains(r#""changed":true"#), "{answer}");
}

#[test]
fn without_descriptors_a_client_is_told_so_and_later_served() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let limit = |files: usize| {
        run(&["prlimit", &format!("--pid={}", daemon.pid()), &format!("--nofile={files}:")])
    };
    let ask = |route| {
        let mut api = daemon.api();
        api.send("GET", route, b"");
        api.receive().map(|reply| (api, reply))
    };
    daemon.status();
    limit(processes::descriptors(daemon.pid()).len() + 6);
    // Idle connections give way, and subscribers do not.
    let _idle: Vec<Api> = (0..50).map(|_| daemon.api()).collect();
    wait_until("an answer", || ask("/v1/status").is_some_and(|(_, reply)| reply.status == 200));
    let mut streams = Vec::new();
    let refusal = eventually("a refusal", || {
        let (api, reply) = ask("/v1/events")?;
        streams.push(api);
        Some(reply).filter(|reply| reply.status != 200)
    });
    assert!(refusal.expect(503)["error"]["message"].as_str().unwrap().contains("open files"));
    drop(streams);
    limit(1024);
    wait_until("an answer", || ask("/v1/status").is_some_and(|(_, reply)| reply.status == 200));
}

#[test]
fn times_and_ages_are_right_in_a_time_namespace() {
    let sandbox = Sandbox::enter();
    let mut command = Command::new("unshare");
    command
        .args(["--time", "--monotonic=86400", "--fork", "--kill-child"])
        .arg(binary())
        .arg("run");
    let mut daemon = Daemon::start_with(&sandbox, &mut command);
    let now = || run(&["date", "-u", "+%FT%T.%NZ"]);
    let before = now();
    mounts::tmpfs(sandbox.path("a"));
    let call = daemon.wait_for("call", |_| true);
    let after = now();
    assert!((&*before..&*after).contains(&call["time"].as_str().unwrap()), "{before} {call}");
}
