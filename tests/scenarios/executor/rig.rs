//! A daemon with its executor on, scripts as its helpers, and the words that the scenarios use.

use std::{env, fs, path::PathBuf, process::Command};

use mountscope_tests::{
    Api, Daemon, Reply, Sandbox, binary, eventually, host, mounts, processes, wait_until,
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};

pub struct Rig {
    pub daemon: Daemon,
    pub sandbox: Sandbox,
    /// The flags that the daemon is restarted with.
    flags: Vec<&'static str>,
}

impl Rig {
    pub fn start() -> Self {
        Self::start_under(&[])
    }

    /// `wrapper` is a command that runs the daemon.
    pub fn start_under(wrapper: &[&str]) -> Self {
        Self::launched(wrapper, usual_flags())
    }

    /// As [`Self::start_under`], in a sandbox that has been prepared.
    pub fn start_in(sandbox: Sandbox, wrapper: &[&str]) -> Self {
        let flags = usual_flags();
        Self { daemon: launch(&sandbox, wrapper, &flags), sandbox, flags }
    }

    /// With the probes on in a guest too, until it is restarted.
    pub fn traced() -> Self {
        Self { flags: usual_flags(), ..Self::launched(&[], Vec::new()) }
    }

    pub fn with_flags(flags: Vec<&'static str>) -> Self {
        Self::launched(&[], flags)
    }

    /// One rig after the other for each table source that this kernel has.
    pub fn for_each_source(scenario: impl Fn(Self)) {
        [host::event_source(), "rescan"].into_iter().map(Self::with_source).for_each(scenario);
    }

    pub fn with_source(source: &'static str) -> Self {
        let others = if source == "rescan" { usual_flags() } else { Vec::new() };
        Self::launched(&[], [vec!["--table-source", source], others].concat())
    }

    fn launched(wrapper: &[&str], flags: Vec<&'static str>) -> Self {
        let sandbox = Sandbox::enter();
        Self { daemon: launch(&sandbox, wrapper, &flags), sandbox, flags }
    }

    /// Kills the daemon, if it still runs, and starts another.
    pub fn restart(&mut self) {
        let pid = self.daemon.pid();
        if processes::is_alive(pid) {
            self.daemon.signal(Signal::SIGKILL);
        }
        // A child that it had just forked holds its lock a moment longer.
        wait_until("the socket to close", || {
            !processes::is_alive(pid)
                && std::os::unix::net::UnixStream::connect(self.sandbox.socket()).is_err()
        });
        self.daemon = launch(&self.sandbox, &[], &self.flags);
    }

    pub fn path(&self, name: &str) -> String {
        self.sandbox.path(name)
    }

    pub fn mount(&self, request: &Value) -> Reply {
        self.daemon.post("/v1/mount", request)
    }

    pub fn unmount(&self, request: &Value) -> Reply {
        self.daemon.post("/v1/unmount", request)
    }

    /// Asks for a mount, which must be made or be there already, and says which.
    #[track_caller]
    pub fn changes(&self, request: &Value) -> bool {
        self.mount(request).expect(200)["changed"].as_bool().unwrap()
    }

    /// Asks for a mount, which must be refused for a difference that the message names.
    #[track_caller]
    pub fn assert_conflict(&self, request: &Value, difference: &str) {
        let message = refusal(self.mount(request), 409, "conflict");
        assert!(message.contains(difference), "{request}: {message}");
    }

    /// A directory outside the allowed one, which is made.
    pub fn outside(&self, name: &str) -> String {
        let path = self.sandbox.own(name).display().to_string();
        fs::create_dir_all(&path).unwrap();
        path
    }

    /// Sends a request, and leaves its answer to be fetched.
    pub fn begin(&self, verb: &str, request: &Value) -> Pending {
        let mut api = self.daemon.api();
        api.send("POST", &format!("/v1/{verb}"), request.to_string().as_bytes());
        Pending(api)
    }

    /// Repeats a request for as long as it backs off.
    pub fn after_backoff(&self, verb: &str, request: &Value) -> Reply {
        eventually("the backoff to end", || {
            Some(self.begin(verb, request).answer()).filter(|reply| reply.status != 429)
        })
    }

    pub fn operations(&self) -> Vec<Value> {
        self.daemon.get("/v1/operations")["operations"].as_array().unwrap().clone()
    }

    /// Waits for an unfinished operation on `target` to be in `state`.
    #[track_caller]
    pub fn operation(&self, target: &str, state: &str) -> Value {
        eventually(&format!("an operation on {target} that is {state}"), || {
            self.operations()
                .into_iter()
                .find(|operation| operation["target"] == target && operation["state"] == state)
        })
    }

    #[track_caller]
    pub fn wait_until_idle(&self) {
        wait_until("all operations to finish", || self.operations().is_empty());
    }

    /// The operation that an error names, once all have finished.
    #[track_caller]
    pub fn final_state(&self, error: &Value) -> Value {
        self.wait_until_idle();
        self.daemon
            .get(&format!("/v1/operations/{}", error["error"]["operation_id"].as_str().unwrap()))
    }

    /// Installs `mount.FSTYPE`. Its script can call `land` to mount a tmpfs on the target, and
    /// `hold NAME` to wait for [`Self::release`]. `$OWN` is a directory for its output.
    pub fn helper(&self, fstype: &str, script: &str) {
        let text = format!(
            "#!/bin/sh\nOWN={}\nSOURCE=$1 TARGET=$2\n\
             land() {{ mount -i -n -t tmpfs \"$SOURCE\" \"$TARGET\"; }}\n\
             hold() {{ until [ -e \"$OWN/$1\" ] || [ ! -d \"$OWN\" ]; do sleep 0.05; done; }}\n\
             echo $$ >>$OWN/{fstype}.runs\n{script}\n",
            self.sandbox.own("").display()
        );
        // A file that this process wrote could be open in a fork of another test's: ETXTBSY.
        let draft = self.sandbox.own("draft");
        fs::write(&draft, text).unwrap();
        let helper = self.sandbox.own(&format!("mount.{fstype}"));
        assert!(Command::new("install").arg(draft).arg(helper).status().unwrap().success());
    }

    pub fn release(&self, name: &str) {
        fs::write(self.sandbox.own(name), "").unwrap();
    }

    /// The pid of each run of a helper so far.
    pub fn runs(&self, fstype: &str) -> Vec<u32> {
        let text = fs::read_to_string(self.sandbox.own(&format!("{fstype}.runs")));
        text.unwrap_or_default().lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// Waits for a helper to have written a whole line to `$OWN/NAME`.
    #[track_caller]
    pub fn helper_output(&self, name: &str) -> String {
        eventually(name, || {
            let text = fs::read_to_string(self.sandbox.own(name)).ok()?;
            text.strip_suffix('\n').map(str::to_owned)
        })
    }

    /// A deadline that a healthy operation meets, so that only a hung one misses it.
    pub fn short_deadline_ms(&self) -> u64 {
        if host::is_guest() { 3000 } else { 1500 }
    }

    /// Mounts and unmounts something that has nothing to do with the test's fault.
    #[track_caller]
    pub fn assert_others_go_on(&self) {
        let target = self.path("healthy");
        self.mount(&tmpfs(&target)).expect(200);
        assert_eq!(self.daemon.check(&target)["mounted"], true);
        self.unmount(&json!({"target": target, "remove": true})).expect(200);
        assert_eq!(count_at(&target), 0);
    }
}

/// Under emulation, loading the probes takes longer than most scenarios do.
fn usual_flags() -> Vec<&'static str> {
    if host::is_guest() { vec!["--without", "all"] } else { Vec::new() }
}

fn launch(sandbox: &Sandbox, wrapper: &[&str], flags: &[&str]) -> Daemon {
    let mut words = wrapper.iter().map(PathBuf::from).chain([binary()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["run", "--allow-under", &sandbox.path("")]).args(flags);
    command.env("PATH", format!("{}:{}", sandbox.own("").display(), env::var("PATH").unwrap()));
    Daemon::start_with(sandbox, &mut command)
}

pub struct Pending(Api);

impl Pending {
    #[track_caller]
    pub fn answer(mut self) -> Reply {
        self.0.receive().expect("the daemon hung up")
    }
}

pub fn tmpfs(target: &str) -> Value {
    of_type("tmpfs", target)
}

pub fn of_type(fstype: &str, target: &str) -> Value {
    json!({"source": "volume", "target": target, "fstype": fstype})
}

pub fn bind(source: &str, target: &str, options: &str) -> Value {
    json!({"source": source, "target": target, "options": [options]})
}

/// A request with no type, as for a device.
pub fn from(source: &str, target: &str, options: &str) -> Value {
    bind(source, target, options)
}

pub fn remount(target: &str, options: &str) -> Value {
    json!({"target": target, "options": ["remount", options]})
}

pub fn is_read_only(directory: &str) -> bool {
    fs::write(format!("{directory}/new"), "")
        .is_err_and(|error| error.kind() == std::io::ErrorKind::ReadOnlyFilesystem)
}

/// `request`, with more fields.
pub fn with(request: &Value, fields: Value) -> Value {
    let mut request = request.clone();
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// The message of an error, which must have this status and code.
#[track_caller]
pub fn refusal(reply: Reply, status: u16, code: &str) -> String {
    let body = reply.expect(status);
    assert_eq!(body["error"]["code"], code, "{body}");
    body["error"]["message"].as_str().unwrap().to_owned()
}

/// How many mounts the kernel has on `target`.
pub fn count_at(target: &str) -> usize {
    mounts::lines_at(target).len()
}

/// Whether the kernel's only line for `target` has this option, type or propagation.
#[track_caller]
pub fn shows(target: &str, word: &str) -> bool {
    let lines = mounts::lines_at(target);
    assert_eq!(lines.len(), 1, "{target}: {lines:?}");
    lines[0].split([' ', ',', ':']).any(|part| part == word)
}

pub fn workers(daemon: &Daemon) -> Vec<u32> {
    let is_worker = |pid: &u32| processes::name(*pid).as_deref() == Some("mountscope-work");
    processes::children(daemon.pid()).into_iter().filter(is_worker).collect()
}

pub fn drains(daemon: &Daemon) -> Vec<u32> {
    let is_drain = |pid: &u32| processes::name(*pid).as_deref() == Some("helper-drain");
    processes::children(daemon.pid()).into_iter().filter(is_drain).collect()
}

/// It may have gone already.
pub fn end(pid: u32) {
    let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
}
