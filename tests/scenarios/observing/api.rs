//! The socket's answers to good requests, bad ones and too many.

use std::os::unix::fs::PermissionsExt;

use mountscope_tests::{Daemon, Reply, Sandbox, mounts, wait_until};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use super::support::assert_has;

#[track_caller]
fn assert_refused(reply: &Reply, status: u16, code: &str, mentions: &str) {
    let error = &reply.expect(status)["error"];
    assert_has(error, json!({"code": code, "operation_id": null}));
    assert!(error["message"].as_str().unwrap().contains(mentions), "{error}");
}

#[test]
fn only_the_daemons_user_may_connect() {
    let sandbox = Sandbox::enter();
    let _daemon = Daemon::start(&sandbox, &[]);
    assert_eq!(sandbox.socket().metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn paths_match_by_their_text_and_by_whole_names() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let [top, inner, _] = ["a", "a/b", "ab"].map(|name| {
        mounts::tmpfs(sandbox.path(name));
        sandbox.path(name)
    });
    let sloppy = format!("{}//", top.replace('/', "//"));
    assert_has(&daemon.check(&sloppy), json!({"mounted": true, "stale": false}));
    assert_has(&daemon.check(format!("{top}/c")), json!({"mounted": false, "mount": null}));
    let body = daemon.get(&format!("/v1/mounts?under={sloppy}"));
    let targets = body["mounts"].as_array().unwrap().iter().map(|mount| &mount["target"]);
    assert_eq!(targets.collect::<Vec<_>>(), [&json!(top), &json!(inner)]);
}

#[test]
fn an_answer_carries_the_seq_of_what_it_has_seen() {
    let sandbox = Sandbox::enter();
    let mut daemon = Daemon::start(&sandbox, &[]);
    let target = sandbox.path("a");
    let before = daemon.check(&target)["seq"].as_u64();
    mounts::tmpfs(&target);
    let after = daemon.check(&target)["seq"].as_u64();
    let added = daemon.wait_for("mount.added", |_| true)["seq"].as_u64();
    assert!(before < added && added <= after, "{before:?} {added:?} {after:?}");
}

#[test]
fn a_bad_request_is_told_why_and_the_connection_lives_on() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let mut api = daemon.api();
    for (route, mentions) in [
        ("/v1/check", "`path` is missing"),
        ("/v1/check?path=", "not absolute"),
        ("/v1/check?path=a", "not absolute"),
        ("/v1/check?path=/a/../b", ".."),
        ("/v1/check?path=/a/%2E%2E", ".."),
        ("/v1/check?path=/a%00", "NUL"),
        ("/v1/check?path=/a&path=/b", "twice"),
        (&format!("/v1/check?path=/{}", "a".repeat(5000)), "too long"),
        ("/v1/mounts?undr=/a", "undr"),
        ("/v1/mounts?under=/a&refs=/b", "not both"),
        ("/v1/mounts?format=xml", "mountinfo"),
        ("/v1/events?type=nonsense", "mount.added"),
        ("/v1/events?snapshot=yes", "true"),
    ] {
        assert_refused(&api.get(route), 400, "malformed", mentions);
    }
    assert_refused(&api.get("/v2/status"), 404, "not_found", "route");
    assert_refused(&api.post("/v1/status", &json!({})), 405, "method_not_allowed", "method");
    assert_eq!(api.get("/v1/status").expect(200)["pid"], daemon.pid());
}

#[test]
fn every_route_but_those_for_monitoring_refuses_an_unknown_parameter() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let read = "status mounts check why doctor history counters events operations operations/1";
    for route in read.split(' ') {
        let reply = daemon.api().get(&format!("/v1/{route}?colour=red"));
        assert_refused(&reply, 400, "malformed", "unknown parameter `colour`");
    }
    for route in ["mount", "unmount", "events"] {
        let reply = daemon.post(&format!("/v1/{route}?lazy=true"), &json!({"target": "/absent"}));
        assert_refused(&reply, 400, "malformed", "unknown parameter `lazy`");
    }
    for route in ["/metrics?module=a", "/healthz?verbose"] {
        assert_eq!(daemon.api().get(route).status, 200);
    }
}

#[test]
fn a_request_that_is_too_long_or_not_http_is_refused() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    for (method, route, statuses) in
        [("GET", "/a".repeat(40_000), [414, 431]), ("\u{1}", "/".to_owned(), [400; 2])]
    {
        let mut api = daemon.api();
        api.send(method, &route, b"");
        assert!(statuses.contains(&api.receive().unwrap().status));
    }
    assert_eq!(daemon.status()["pid"], daemon.pid());
}

#[test]
fn subscribers_are_limited_and_one_that_leaves_makes_room() {
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let mut streams: Vec<_> = (0..64).map(|_| daemon.api().subscribe("/v1/events")).collect();
    assert_refused(&daemon.api().get("/v1/events"), 503, "too_many_subscribers", "64");
    streams.pop();
    wait_until("room for a subscriber", || daemon.api().get("/v1/events").status == 200);
}

#[test]
fn at_the_limit_the_oldest_idle_connection_is_closed_and_never_a_busy_one() {
    let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files).unwrap();
    let sandbox = Sandbox::enter();
    let daemon = Daemon::start(&sandbox, &[]);
    let mut events = daemon.api().subscribe("/v1/events?type=mount");
    let mut idle: Vec<_> = (0..2047).map(|_| daemon.api()).collect();
    for index in [2046, 0] {
        assert_eq!(idle[index].get("/v1/status").status, 200);
    }
    daemon.status();
    assert!(idle[1].receive().is_none());
    assert_eq!(idle[0].get("/v1/status").status, 200);
    mountscope_tests::mounts::tmpfs(sandbox.path("a"));
    assert_eq!(events.next().unwrap()["type"], "mount.added");

    // A request whose body has not come yet is pending.
    drop(idle);
    let pending = |_| {
        let mut stream = std::os::unix::net::UnixStream::connect(sandbox.socket()).unwrap();
        let head = b"POST /v1/mount HTTP/1.1\r\ncontent-length: 9\r\n\r\n";
        let _ = std::io::Write::write_all(&mut stream, head);
        stream
    };
    let mut busy: Vec<_> = (0..2047).map(pending).collect();
    // The daemon hangs up on one that it has no room for, if its request is slow in coming.
    let ask = || {
        let mut api = daemon.api();
        api.send("GET", "/v1/status", b"");
        api.receive()
    };
    let refusal = mountscope_tests::eventually("a refusal", || {
        busy.push(pending(0));
        ask().filter(|reply| reply.status != 200)
    });
    assert_refused(&refusal, 503, "too_many_connections", "2048");
    busy.swap_remove(0);
    wait_until("room for a connection", || ask().is_some_and(|reply| reply.status == 200));
}
