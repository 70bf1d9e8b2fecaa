//! The NFS fixture does to a real client what it says.

use std::{
    fs,
    io::ErrorKind,
    net::TcpStream,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use mountscope_tests::{Sandbox, WAIT_TIMEOUT, mounts, nfs::NfsServer};
use rustix::fs::statfs;

/// How long to watch something that must not happen.
const A_WHILE: Duration = Duration::from_secs(1);

fn connect(server: &NfsServer) -> Result<(), ErrorKind> {
    let connection = TcpStream::connect_timeout(&(server.address(), 2049).into(), A_WHILE);
    connection.map(drop).map_err(|error| error.kind())
}

/// Checks that a call on `target` hangs through `meanwhile`, and succeeds once `outage` is over.
#[track_caller]
fn assert_hangs_during<Outage>(outage: Outage, target: &str, meanwhile: impl FnOnce()) {
    let target = target.to_owned();
    let (sender, answer) = mpsc::channel();
    thread::spawn(move || sender.send(statfs(target).is_ok()));
    meanwhile();
    assert_eq!(answer.recv_timeout(A_WHILE).ok(), None);
    drop(outage);
    assert_eq!(answer.recv_timeout(WAIT_TIMEOUT), Ok(true));
}

fn mounted(sandbox: &Sandbox, name: &str, options: &str) -> (NfsServer, String) {
    let server = NfsServer::start();
    let target = sandbox.path(name);
    server.mount(&target, options);
    (server, target)
}

#[scenario(GuestOnly, Matrix)]
fn it_serves_every_version() {
    let sandbox = Sandbox::enter();
    let server = NfsServer::start();
    for version in ["3", "4.0", "4.1", "4.2"] {
        let target = sandbox.path(version);
        server.mount(&target, &format!("vers={version}"));
        assert!(mounts::lines_at(&target)[0].contains(&format!(",vers={version},")));
        fs::write(format!("{target}/{version}"), "written").unwrap();
        assert_eq!(fs::read_to_string(server.directory().join(version)).unwrap(), "written");
    }
}

#[scenario(GuestOnly, Matrix)]
fn dropping_the_traffic_of_one_server_spares_another() {
    let sandbox = Sandbox::enter();
    let (dying, dead) = mounted(&sandbox, "dead", "");
    let (living, alive) = mounted(&sandbox, "alive", "");
    assert_hangs_during(dying.drop_traffic(), &dead, || {
        assert_eq!(connect(&dying), Err(ErrorKind::TimedOut));
        assert!(mounts::lines_at(&alive)[0].contains(&format!(",addr={}", living.address())));
        statfs(&alive).unwrap();
    });
}

#[scenario(GuestOnly, Matrix)]
fn a_refusing_server_comes_back() {
    let sandbox = Sandbox::enter();
    let (server, target) = mounted(&sandbox, "nfs", "vers=3");
    assert_hangs_during(server.refuse_connections(), &target, || {
        assert_eq!(connect(&server), Err(ErrorKind::ConnectionRefused));
    });
}

#[scenario(GuestOnly, Matrix)]
fn a_server_that_never_replies_still_accepts() {
    let sandbox = Sandbox::enter();
    let (server, target) = mounted(&sandbox, "nfs", "");
    assert_hangs_during(server.never_reply(), &target, || assert_eq!(connect(&server), Ok(())));
}

#[scenario(GuestOnly, Matrix)]
fn a_slow_server_answers_late() {
    let sandbox = Sandbox::enter();
    let (server, target) = mounted(&sandbox, "nfs", "");
    let _slow = server.delay_replies(A_WHILE);
    let asked = Instant::now();
    statfs(&target).unwrap();
    assert!(asked.elapsed() >= A_WHILE);
}
