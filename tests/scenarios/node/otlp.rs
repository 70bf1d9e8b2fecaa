//! `--otlp`, against a collector whose answers the test chooses. `cargo xtask e2e` has a real one.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    time::Instant,
};

use mountscope_tests::{Daemon, PATIENCE, Sandbox, eventually, mounts};
use serde_json::{Value, json};

struct Export {
    stream: TcpStream,
    head: String,
    body: Value,
}

impl Export {
    fn accept(collector: &TcpListener) -> Self {
        let (stream, _) = eventually("an export", || collector.accept().ok());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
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
    let mut command =
        sandbox.command(&["run", "--otlp", &format!("http://{}", listener.local_addr().unwrap())]);
    command
        .env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
        .env("OTEL_EXPORTER_OTLP_TIMEOUT", "90000")
        .env("NO_PROXY", "*");
    (listener, command)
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
fn a_collector_that_never_answers_holds_up_neither_stdout_nor_the_exit() {
    let sandbox = Sandbox::enter();
    let (collector, mut command) = collector(&sandbox);
    let mut daemon = Daemon::start_with(&sandbox, &mut command);
    let _unanswered = Export::accept(&collector);
    mounts::tmpfs(sandbox.path("a"));
    daemon.wait_for("mount.added", |_| true);
    assert!(daemon.stop().success() && daemon.log().contains("the OTLP collector is blocked"));
}
