//! `/metrics` and `/healthz`.

use std::{
    fs,
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    path::Path,
};

use mountscope_tests::{Daemon, Sandbox, eventually, host, mounts, run};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountFlags, mount};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

fn get(address: &str, route: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    write!(stream, "GET {route} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

fn address_of(daemon: &Daemon) -> String {
    eventually("the address", || {
        Some(daemon.log().split_once("serving metrics on ")?.1.split_once('\n')?.0.to_owned())
    })
}

#[test]
fn scrapers_past_the_limit_are_hung_up_on_and_silent_ones_make_room() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--metrics", "127.0.0.1:0"]);
    let address = address_of(&daemon);
    let mut silent: Vec<_> = (0..65).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert_eq!(silent[64].read(&mut [0]).unwrap(), 0);
    silent[63].set_nonblocking(true).unwrap();
    assert_eq!(silent[63].read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(silent[0].read(&mut [0]).unwrap(), 0);
    assert!(get(&address, "/healthz").ends_with("ok\n"));
}

#[test]
fn every_call_is_counted_under_bounded_labels_and_tcp_serves_nothing_else() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &["--metrics", "127.0.0.1:0", "--calls", "notable"]);
    let address = address_of(&daemon);
    (0..3).for_each(|_| mounts::tmpfs(sandbox.path("stacked")));
    for index in 0..5 {
        mount(
            "x",
            sandbox.root(),
            format!("CANARY\"\n{index}"),
            MountFlags::empty(),
            c"password=my,CANARY",
        )
        .unwrap_err();
    }

    let answer = get(&address, "/metrics");
    let series: Vec<(&str, &str)> = answer
        .split_once("\r\n\r\n")
        .unwrap()
        .1
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.rsplit_once(' ').unwrap())
        .collect();
    let mounts = mounts::mountinfo().iter().filter(|byte| **byte == b'\n').count().to_string();
    for expected in [
        (r#"mountscope_call_duration_seconds_count{fstype="tmpfs",syscall="mount"}"#, "3"),
        (r#"mountscope_call_duration_seconds_count{fstype="other",syscall="mount"}"#, "5"),
        (r#"mountscope_call_errors_total{error="ENODEV",syscall="mount"}"#, "5"),
        (r#"mountscope_table_changes_total{change="added"}"#, "3"),
        (r#"mountscope_lost_events_total{where="kernel"}"#, "0"),
        ("mountscope_mounts", &mounts),
    ] {
        assert!(series.contains(&expected), "{expected:?} is not in {answer}");
    }
    let names: std::collections::HashSet<&str> = series.iter().map(|(name, _)| *name).collect();
    assert_eq!(names.len(), series.len(), "a series is there twice");
    assert!(!answer.contains("CANARY") && !answer.contains("stacked"));

    assert!(get(&address, "/healthz").starts_with("HTTP/1.1 200"));
    assert!(get(&address, "/v1/status").starts_with("HTTP/1.1 404"));
    assert_eq!(["/healthz", "/metrics"].map(|route| daemon.api().get(route).status), [200, 200]);
}

#[test]
fn every_kind_of_alert_has_a_tested_rule_and_a_section_in_the_runbook() {
    let sandbox = Sandbox::enter();
    let metrics =
        String::from_utf8(Daemon::start(&sandbox, &[]).api().get("/metrics").body).unwrap();
    let series =
        metrics.lines().filter_map(|line| line.strip_prefix("mountscope_alerts_open{kind=\""));
    let kinds: Vec<&str> = series.map(|rest| rest.split('"').next().unwrap()).collect();
    assert!(kinds.contains(&"full") && kinds.contains(&"nfs_unresponsive"), "{kinds:?}");
    for kind in kinds {
        assert!(
            include_str!("../../../deploy/prometheus/rules.test.yaml")
                .contains(&format!("kind: {kind}}}")),
            "{kind}"
        );
        assert!(
            include_str!("../../../docs/runbook.md").contains(&format!("\n### {kind}\n")),
            "{kind}"
        );
    }
}

/// Moves this thread into a network namespace that has only loopback, with this setting under net/ipv6/ on.
fn enter_network(setting: &str) {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    run(&["busybox", "ip", "link", "set", "lo", "up"]);
    fs::write(format!("/proc/sys/net/ipv6/{setting}"), "1").unwrap();
}

#[test]
fn a_bare_port_is_served_on_each_family_that_the_host_has() {
    let sandbox = Sandbox::enter();
    if !host::can_run(Path::new("/proc/sys/net/ipv6").exists(), "IPv6") {
        return;
    }
    for (setting, address, reachable) in [
        ("bindv6only", ":9470", &["127.0.0.1:9470", "[::1]:9470"][..]),
        ("bindv6only", "::1:9470", &["[::1]:9470"]),
        ("conf/all/disable_ipv6", ":9470", &["127.0.0.1:9470"]),
    ] {
        enter_network(setting);
        let _daemon = Daemon::start(&sandbox, &["--without=all", "--metrics", address]);
        reachable.iter().for_each(|address| assert!(get(address, "/healthz").ends_with("ok\n")));
    }

    // A kernel that was booted with ipv6.disable=1 refuses such a socket in this way.
    let is_ipv6 =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_INET6 as u64);
    let filter = SeccompFilter::new(
        [(libc::SYS_socket, vec![SeccompRule::new(vec![is_ipv6.unwrap()]).unwrap()])].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EAFNOSUPPORT as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    let daemon = Daemon::start(&sandbox, &["--without=all", "--metrics", ":9470"]);
    assert_eq!(address_of(&daemon), "0.0.0.0:9470");
    assert!(get("127.0.0.1:9470", "/healthz").ends_with("ok\n"));
}
