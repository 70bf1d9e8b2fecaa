//! The real daemon, with its stream going to a file.

use std::{
    env,
    fs::{self, File},
    io::Read,
    path::PathBuf,
    process::{Child, Command, ExitStatus},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use crate::{Api, Reply, Sandbox, encoded, eventually, mounts, schema};

/// The path of the binary under test: `MOUNTSCOPE_BINARY`, or the one that cargo built beside this
/// program.
pub fn binary() -> PathBuf {
    let beside = || {
        env::current_exe()
            .unwrap()
            .ancestors()
            .skip(1)
            .map(|directory| directory.join("mountscope"))
            .find(|file| file.is_file())
    };
    env::var_os("MOUNTSCOPE_BINARY")
        .map(PathBuf::from)
        .or_else(beside)
        .expect("mountscope is not built: run `cargo xtask test`")
}

/// A running daemon. When this is dropped, the daemon is killed, and its events are checked against
/// the schema.
pub struct Daemon {
    child: Child,
    socket: PathBuf,
    log: PathBuf,
    pub stream_path: PathBuf,
    stream: File,
    unparsed: Vec<u8>,
    events: Vec<Value>,
}

impl Daemon {
    /// Starts `mountscope run`, and waits until it is ready. It traces only the sandbox, unless
    /// `arguments` give a `--scope`.
    #[track_caller]
    pub fn start(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        Self::start_with(sandbox, sandbox.command(&["run"]).args(arguments))
    }

    /// Starts a daemon whose executor may work under the sandbox's root.
    #[track_caller]
    pub fn with_executor(sandbox: &Sandbox) -> Self {
        Self::start(sandbox, &["--allow-under", &sandbox.path("")])
    }

    /// Starts a command that runs the daemon, and waits for `ready`.
    #[track_caller]
    pub fn start_with(sandbox: &Sandbox, command: &mut Command) -> Self {
        // Load the schema now, while the binary can still be reached: a test may go on to change
        // its root.
        schema::validator();
        let name = fastrand::u64(..);
        let stream_path = sandbox.own(&format!("{name:x}.jsonl"));
        let log = sandbox.own(&format!("{name:x}.log"));
        command.env("MOUNTSCOPE_SOCKET", sandbox.socket()).env("MOUNTSCOPE_SCOPE", "namespace");
        command.env("MOUNTSCOPE_SHARE_CGROUP", "true");
        let child = command
            .stdout(File::create(&stream_path).unwrap())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut daemon = Self {
            child,
            socket: sandbox.socket(),
            log,
            stream: File::open(&stream_path).unwrap(),
            stream_path,
            unparsed: Vec::new(),
            events: Vec::new(),
        };
        daemon.wait_for("ready", |_| true);
        daemon
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Opens a new connection to the daemon's socket.
    pub fn api(&self) -> Api {
        Api::connect(&self.socket)
    }

    pub fn post(&self, route: &str, body: &Value) -> Reply {
        self.api().post(route, body)
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        self.api().get(route).expect(200)
    }

    pub fn status(&self) -> Value {
        self.get("/v1/status")
    }

    /// What `status` says about one feature.
    #[track_caller]
    pub fn feature(&self, name: &str) -> Value {
        let status = self.status();
        let found =
            status["features"].as_array().unwrap().iter().find(|feature| feature["name"] == name);
        found.unwrap_or_else(|| panic!("no feature {name}: {status}")).clone()
    }

    /// What the table alone says of a path.
    pub fn check(&self, path: impl AsRef<[u8]>) -> Value {
        self.get(&format!("/v1/check?resolve=false&path={}", encoded(path)))
    }

    /// Its stderr so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// The lines that are new in the stream. They are neither kept nor checked against the schema, which
    /// would take too long for a great many.
    pub fn take_lines(&mut self) -> String {
        self.stream.read_to_end(&mut self.unparsed).unwrap();
        let whole =
            self.unparsed.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        String::from_utf8(self.unparsed.drain(..whole).collect()).unwrap()
    }

    /// All the events that the daemon has written so far.
    pub fn events(&mut self) -> &[Value] {
        let lines = self.take_lines();
        self.events.extend(lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        &self.events
    }

    pub fn events_of(&mut self, kind: &str) -> Vec<Value> {
        self.events().iter().filter(|event| event["type"] == kind).cloned().collect()
    }

    /// Waits for the first event of this type that is `wanted`. It may have been written already.
    #[track_caller]
    pub fn wait_for(&mut self, kind: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let mut seen = 0;
        eventually(&format!("a `{kind}` event"), || {
            let exited = self.child.try_wait().unwrap();
            let events = self.events();
            let found = events[std::mem::replace(&mut seen, events.len())..]
                .iter()
                .find(|event| event["type"] == kind && wanted(event))
                .cloned();
            assert!(found.is_some() || exited.is_none(), "the daemon ended: {exited:?}");
            found
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Ends it with SIGTERM. After that, [`Self::events`] is complete.
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        eventually("the daemon to exit", || self.child.try_wait().unwrap())
    }

    /// Compares the daemon's table with the kernel's mountinfo. If their lines or their order
    /// differ, this describes how.
    pub fn table_difference(&self) -> Option<String> {
        // A table that says it is stale promises nothing.
        let ours = eventually("a table that is not stale", || {
            let reply = self.api().get("/v1/mounts?format=mountinfo");
            (reply.header("mountscope-stale") == Some("false")).then_some(reply.body)
        });
        let kernels = mounts::mountinfo();
        (ours != kernels).then(|| {
            let ours = String::from_utf8_lossy(&ours);
            let kernels = String::from_utf8_lossy(&kernels);
            let only = |these: &str, those: &str| {
                these
                    .lines()
                    .filter(|line| !those.lines().any(|other| other == *line))
                    .take(20)
                    .collect::<Vec<_>>()
                    .join("\n")
            };
            match (only(&ours, &kernels), only(&kernels, &ours)) {
                (extra, missing) if extra.is_empty() && missing.is_empty() => {
                    format!("in another order:\n{ours}\nthan the kernel's:\n{kernels}")
                }
                (extra, missing) => {
                    format!("only in the table:\n{extra}\nonly in the kernel:\n{missing}")
                }
            }
        })
    }

    #[track_caller]
    pub fn assert_table_is_exact(&self) {
        if let Some(difference) = self.table_difference() {
            panic!("the table is wrong, {difference}");
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let stream = fs::read_to_string(&self.stream_path).unwrap_or_default();
            let last: Vec<&str> = stream.lines().rev().take(4).collect();
            eprintln!(
                "the daemon's log:\n{log}\nits last events, newest first:\n{}",
                last.join("\n")
            );
        } else {
            self.events().iter().for_each(schema::check);
        }
    }
}
