//! Processes in mount namespaces and cgroups of their own, as containers have.

use std::{
    fs,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use crate::{Sandbox, bundle::Bundle, eventually, mounts, processes, run, wait_until};

/// A process that sleeps in a mount namespace of its own. It is killed when this is dropped.
pub struct Container {
    pub pid: u32,
    child: Child,
    /// For a container of runc, the arguments that delete it.
    removal: Option<Vec<String>>,
}

impl Container {
    /// Makes a copy of this mount namespace, and runs a shell script in it.
    #[track_caller]
    pub fn unshared(propagation: &str, script: &str) -> Self {
        let script = format!("{script}\nexec sleep 600");
        let mut command = Command::new("unshare");
        command.args(["--mount", "--propagation", propagation, "sh", "-ec", &script]);
        let child = command.spawn().unwrap();
        let container = Self { pid: child.id(), child, removal: None };
        wait_until("the script to end", || {
            assert!(processes::is_alive(container.pid), "this failed: {script}");
            processes::name(container.pid).is_some_and(|name| name == "sleep")
        });
        container
    }

    /// Starts a real container with runc. It has the host's programs, and each `(source, destination)`.
    #[track_caller]
    pub fn runc(sandbox: &Sandbox, volumes: &[(&str, &str)]) -> Self {
        Self::of_bundle(Bundle::new(sandbox, volumes, &["/bin/sleep", "600"]), &[])
    }

    /// Starts a bundle whose first process ends up as `sleep`. `flags` are for `runc run`.
    #[track_caller]
    pub fn of_bundle(bundle: Bundle, flags: &[&str]) -> Self {
        let mut command = bundle.command_with(flags);
        let Bundle { name, directory: bundle, .. } = bundle;
        let state = format!("--root={}", bundle.join("state").display());
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        let pid = eventually("the container to start", || {
            assert!(
                child.try_wait().unwrap().is_none_or(|status| status.success()),
                "runc has failed"
            );
            let pid = fs::read_to_string(bundle.join("pid")).ok()?.parse().ok()?;
            (processes::name(pid)? == "sleep").then_some(pid)
        });
        Self { pid, child, removal: Some(vec![state, "delete".into(), "--force".into(), name]) }
    }

    /// Whether a shell script succeeds in it.
    pub fn can(&self, script: &str) -> bool {
        let mut command = Command::new("nsenter");
        command.args([
            "--target",
            &self.pid.to_string(),
            "--mount",
            "--root",
            "--wd",
            "/bin/sh",
            "-ec",
            script,
        ]);
        command.output().unwrap().status.success()
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        match &self.removal {
            Some(arguments) => drop(Command::new("runc").args(arguments).output()),
            None => drop(self.child.kill()),
        }
        let _ = self.child.wait();
    }
}

/// A cgroup with the pids controller. When this is dropped, its processes move out and it is removed.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn new(name: &str) -> Self {
        let mountinfo = String::from_utf8(mounts::mountinfo()).unwrap();
        let of_type = |words: &str, end: &str| {
            let line = mountinfo.lines().find(|line| line.contains(words) && line.ends_with(end));
            line.map(|line| PathBuf::from(line.split(' ').nth(4).unwrap()))
        };
        let root = of_type(" - cgroup ", "pids").unwrap_or_else(|| {
            let root = of_type(" - cgroup2 ", "").unwrap();
            fs::write(root.join("cgroup.subtree_control"), "+pids").unwrap();
            root
        });
        let directory = root.join(format!("scenario-{:x}-{name}", fastrand::u32(..)));
        fs::create_dir(&directory).unwrap();
        Self(directory)
    }

    /// A cgroup that is named as systemd names that of a pod.
    pub fn of_pod(uid: &str) -> Self {
        Self::new(&format!("pod{}.slice", uid.replace('-', "_")))
    }

    /// As [`Self::of_pod`], in the hierarchy that events show. With version 1 of cgroups that is the one for
    /// memory, and this is made below our own cgroup there.
    pub fn of_pod_in_events(uid: &str) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let Some((_, own)) = own.lines().find_map(|line| line.split_once(":memory:")) else {
            return Self::of_pod(uid);
        };
        let name = format!("scenario-{:x}-pod{}.slice", fastrand::u32(..), uid.replace('-', "_"));
        let directory = PathBuf::from(format!("/sys/fs/cgroup/memory{own}/{name}"));
        fs::create_dir(&directory).unwrap();
        Self(directory)
    }

    pub fn add(&self, pid: u32) {
        fs::write(self.0.join("cgroup.procs"), pid.to_string()).unwrap();
    }

    pub fn limit_processes(&self, most: &str) {
        fs::write(self.0.join("pids.max"), most).unwrap();
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for pid in fs::read_to_string(self.0.join("cgroup.procs")).unwrap_or_default().lines() {
            let _ = fs::write(self.0.with_file_name("cgroup.procs"), pid);
        }
        let _ = fs::remove_dir(&self.0);
    }
}

/// Runs a test in a pid namespace of its own, from which the processes and the mount namespaces of other
/// tests cannot be seen. It starts this program again, so `test` must be the whole of its test function.
pub fn alone<Test: FnOnce()>(test: Test) {
    const IS_ALONE: &str = "SCENARIO_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        return test();
    }
    let closure = std::any::type_name::<Test>();
    let name =
        closure.split_once("::").and_then(|(_, rest)| rest.strip_suffix("::{{closure}}")).unwrap();
    let program = std::env::current_exe().unwrap();
    // The shell is the namespace's first process, and reaps what is orphaned there.
    let script =
        format!("{IS_ALONE}=1 \"$0\" --exact --include-ignored --nocapture {name} >&2; exit $?");
    let words = [
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        &script,
        program.to_str().unwrap(),
    ];
    let output = Command::new("unshare").args(words).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
}

/// Gives a process its name from a copy of `sh`, and has it sleep with these arguments.
pub fn impersonate(sandbox: &Sandbox, name: &str, arguments: &[&str]) -> Child {
    let program = sandbox.own(name);
    run(&["cp", "/bin/sh", program.to_str().unwrap()]);
    let mut command = Command::new(program);
    command
        .args(["-c", "read -r line", name])
        .args(arguments)
        .stdin(Stdio::piped())
        .spawn()
        .unwrap()
}
