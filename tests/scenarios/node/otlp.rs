//! `--otlp`, against a collector whose answers the test chooses. `cargo xtask e2e` has a real one.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    time::Instant,
};

use mountscope_tests::{
    Background, Daemon, Sandbox, WAIT_TIMEOUT, eventually, host, mounts, wait_until,
};
use serde_json::{Value, json};

struct Export {
    stream: TcpStream,
    head: String,
    body: Value,
}

impl Export {
    fn accept(collector: &TcpListener) -> Self {
        Self::read(eventually("an export", || collector.accept().ok()).0)
    }

    fn read(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        let mut reader = BufReader::new(&stream);
        let head = (&mut reader)
            .lines()
            .map(Result::unwrap)
            .take_while(|line| !line.is_empty())
            .collect::<Vec<_>>()
            .join("\n");
        let mut body = vec![
            0;
            head.lines()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap()
                .parse()
                .unwrap()
        ];
        reader.read_exact(&mut body).unwrap();
        Self { stream, head, body: serde_json::from_slice(&body).unwrap() }
    }

    /// Answers, and gives the attributes of each record.
    fn answer(mut self, status: &str, body: &str) -> Vec<Value> {
        write!(
            self.stream,
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        let attributes = |record: &Value| {
            let pair = |pair: &Value| {
                (
                    pair["key"].as_str().unwrap().to_owned(),
                    pair["value"].as_object().unwrap().values().next().unwrap().clone(),
                )
            };
            Value::Object(record["attributes"].as_array().unwrap().iter().map(pair).collect())
        };
        self.body["resourceLogs"][0]["scopeLogs"][0]["logRecords"]
            .as_array()
            .unwrap()
            .iter()
            .map(attributes)
            .collect()
    }
}

fn collector(sandbox: &Sandbox) -> (TcpListener, Command) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let command = exporting_to(sandbox, &format!("http://{}", listener.local_addr().unwrap()));
    (listener, command)
}

fn exporting_to(sandbox: &Sandbox, url: &str) -> Command {
    let mut command = sandbox.command(&["run", "--otlp", url]);
    command
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "90000")
        .env("NO_PROXY", "*");
    command
}

#[test]
fn only_what_the_specification_allows_is_retried_and_the_rest_is_counted_as_lost() {
    let sandbox = Sandbox::enter();
    let (collector, mut command) = collector(&sandbox);
    let daemon = Daemon::start_with(
        &sandbox,
        command.env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20CANARY"),
    );
    let next = || Export::accept(&collector);

    let first = next();
    assert!(
        first.head.starts_with("POST /v1/logs ")
            && first.head.contains("authorization: Bearer CANARY")
    );
    let told_to_wait = Instant::now();
    let ready = first.answer("429 Slow down\r\nretry-after: 2", "");
    assert_eq!(next().answer("503 Unavailable", ""), ready);
    assert!(told_to_wait.elapsed().as_secs() >= 2);
    assert_eq!(next().answer("500 Broken", ""), ready);

    let report = next().answer("200 OK", "").remove(0);
    assert_eq!(
        (&report["mountscope.lost.where"], &report["mountscope.lost.count"]),
        (&json!("otlp"), &json!("1"))
    );

    mounts::tmpfs(sandbox.path("a"));
    let added =
        next().answer("200 OK", r#"{"partialSuccess": {"rejectedLogRecords": "1"}}"#).remove(0);
    assert_eq!(added["system.filesystem.mountpoint"], sandbox.path("a"));
    assert_eq!(added["process.pid"], std::process::id().to_string());
    let mut later = std::iter::repeat_with(|| next().answer("200 OK", ""))
        .flatten()
        .inspect(|record| assert_ne!(*record, added));
    assert_eq!(
        later.find(|record| record["mountscope.type"] == "lost").unwrap()["mountscope.lost.count"],
        "1"
    );
    assert_eq!(daemon.status()["lost"], 2);
    assert!(!daemon.log().contains("CANARY"));
}

#[test]
fn a_collector_that_asks_for_no_pause_gets_that_of_the_backoff() {
    let sandbox = Sandbox::enter();
    let (collector, mut command) = collector(&sandbox);
    let _daemon = Daemon::start_with(&sandbox, &mut command);
    let mut export = Export::accept(&collector);
    // The backoff begins at 500 ms and doubles, and its jitter takes off a fifth at most.
    for min_pause_ms in [400, 800] {
        let answered = Instant::now();
        export.answer("429 Slow down\r\nretry-after: 0", "");
        export = Export::accept(&collector);
        assert!(answered.elapsed().as_millis() >= min_pause_ms, "{:?}", answered.elapsed());
    }
}

#[test]
fn a_proxy_and_the_collector_behind_it_each_get_only_their_own_credentials() {
    let sandbox = Sandbox::enter();
    let (proxy, _) = collector(&sandbox);
    let (unused, _) = collector(&sandbox);
    let address = unused.local_addr().unwrap();
    let mut command = exporting_to(&sandbox, &format!("http://user:secret@{address}"));
    command
        .env("ALL_PROXY", format!("http://proxy:password@{}", proxy.local_addr().unwrap()))
        .env("NO_PROXY", "other.example");
    let _daemon = Daemon::start_with(&sandbox, &mut command);
    let for_proxy = "Basic cHJveHk6cGFzc3dvcmQ=";
    let for_collector = "Basic dXNlcjpzZWNyZXQ=";

    let (mut tunnel, _) = eventually("a tunnel", || proxy.accept().ok());
    let lines = BufReader::new(&tunnel).lines().map(Result::unwrap);
    let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    assert!(head.starts_with(&format!("CONNECT {address} ")), "{head}");
    assert!(head.contains(for_proxy) && !head.contains(for_collector), "{head}");
    tunnel.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();

    let Export { head, .. } = Export::read(tunnel);
    assert!(head.starts_with("POST /v1/logs "), "{head}");
    assert!(head.contains(for_collector) && !head.contains(for_proxy), "{head}");
}

#[test]
fn a_collector_that_never_answers_holds_up_neither_stdout_nor_the_exit() {
    let sandbox = Sandbox::enter();
    let (collector, mut command) = collector(&sandbox);
    let mut daemon = Daemon::start_with(&sandbox, &mut command);
    let _unanswered = Export::accept(&collector);
    mounts::tmpfs(sandbox.path("a"));
    daemon.wait_for("mount.added", |_| true);
    assert!(daemon.stop().success() && daemon.log().contains("the OTLP collector is blocked"));
}

#[test]
fn no_variable_stops_the_daemon() {
    let sandbox = Sandbox::enter();
    let (collector, _) = collector(&sandbox);
    let start = |variables: &[(&str, &str)]| {
        let mut command = sandbox.command(&["run"]);
        let url = format!("http://{}", collector.local_addr().unwrap());
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", url).env("NO_PROXY", "*");
        Daemon::start_with(&sandbox, command.envs(variables.iter().copied()))
    };
    for variable in [("OTEL_SDK_DISABLED", "true"), ("OTEL_LOGS_EXPORTER", "none")] {
        assert!(start(&[variable]).stop().success() && collector.accept().is_err(), "{variable:?}");
    }
    let otlp = start(&[("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT", "collector")]).feature("otlp");
    assert!(
        otlp["reason"].as_str().unwrap().contains("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"),
        "{otlp}"
    );

    let daemon = start(&[
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
    ]);
    wait_until("the warning", || {
        daemon.log().contains("OTEL_EXPORTER_OTLP_COMPRESSION is ignored")
    });
    // The second connection shows that a batch is sent again after the first has broken.
    for _ in 0..2 {
        let mut stream = eventually("an export", || collector.accept().ok()).0;
        let mut preface = [0; 14];
        stream.read_exact(&mut preface).unwrap();
        assert_eq!(&preface, b"PRI * HTTP/2.0");
    }
    assert_eq!(daemon.status()["lost"], 0);
    wait_until("`status` to tell", || daemon.status().to_string().contains("gRPC has failed"));
}

/// A self-signed certificate for 127.0.0.1 and its key, in one file.
fn identity(sandbox: &Sandbox, name: &str) -> String {
    let file = sandbox.own(name).display().to_string();
    let made = Command::new("openssl")
        .args(["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"])
        .args(["-subj", &format!("/CN={name}"), "-keyout", &file, "-out", &file])
        .args(["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"])
        .output()
        .unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    file
}

#[test]
fn with_mutual_tls_events_reach_only_a_collector_that_is_trusted() {
    let sandbox = Sandbox::enter();
    let [server, client, stranger] =
        ["server", "client", "stranger"].map(|name| identity(&sandbox, name));
    let (collector, _) = collector(&sandbox);
    let relay = Background::spawn(
        &sandbox,
        Command::new("socat")
            .args(["-d", "-d"])
            .arg(format!("OPENSSL-LISTEN:0,bind=127.0.0.1,fork,cert={server},cafile={client}"))
            .arg(format!("TCP:{}", collector.local_addr().unwrap())),
    );
    let address = eventually("the relay to listen", || {
        Some(relay.stderr().split_once("listening on AF=2 ")?.1.split_once('\n')?.0.to_owned())
    });
    let trusting = |certificate: &str| {
        let mut command = exporting_to(&sandbox, &format!("https://{address}"));
        command
            .env("OTEL_EXPORTER_OTLP_CERTIFICATE", certificate)
            .env("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", &client)
            .env("OTEL_EXPORTER_OTLP_CLIENT_KEY", &client);
        Daemon::start_with(&sandbox, &mut command)
    };

    let wary = trusting(&stranger);
    wait_until("the refusal", || wary.log().contains("invalid peer certificate"));
    assert!(collector.accept().is_err());
    drop(wary);

    let _daemon = trusting(&server);
    assert_eq!(Export::accept(&collector).answer("200 OK", "")[0]["mountscope.type"], "ready");
}

#[test]
fn an_ipv6_address_needs_no_brackets_since_kubernetes_puts_none_around_it() {
    let sandbox = Sandbox::enter();
    let collector = TcpListener::bind("[::1]:0");
    if !host::can_run(collector.is_ok(), "IPv6") {
        return;
    }
    let collector = collector.unwrap();
    collector.set_nonblocking(true).unwrap();
    let url = format!("http://::1:{}", collector.local_addr().unwrap().port());
    let _daemon = Daemon::start_with(&sandbox, exporting_to(&sandbox, &url).arg("--without=all"));
    assert_eq!(Export::accept(&collector).answer("200 OK", "")[0]["mountscope.type"], "ready");
}
