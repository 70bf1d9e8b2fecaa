//! `fix` and `run --auto-fix`, with real servers in runc's containers.

mod auto;
mod forced;
mod nfs;
mod races;
mod rebind;

use std::{collections::BTreeMap, fs, process::Command, thread};

use mountscope_tests::{
    Running, Sandbox, bundle::Bundle, container::Container, mounts, wait_until,
};
use rustix::mount::{UnmountFlags, unmount};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};
use serde_json::Value;

use crate::diagnosis::support::{POD, list};

/// The exit code and the report.
#[track_caller]
pub fn fix(sandbox: &Sandbox, arguments: &[&str]) -> (i32, Value) {
    let mut command = sandbox.command(&["fix", "--json", "--timeout=60s"]);
    let output =
        command.args(arguments).env("MOUNTSCOPE_POD_LOGS", sandbox.own("pods")).output().unwrap();
    let report = serde_json::from_slice(&output.stdout);
    (
        output.status.code().unwrap(),
        report.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr))),
    )
}

/// Runs `fix`, and checks its exit code and each action, which is written as `rebind done`.
#[track_caller]
pub fn assert_fix(sandbox: &Sandbox, arguments: &[&str], code: i32, expected: &[&str]) -> Value {
    let (found_code, report) = fix(sandbox, arguments);
    let summary = |action: &Value| {
        format!("{} {}", action["action"].as_str().unwrap(), action["result"].as_str().unwrap())
    };
    let mut found = Vec::from_iter(list(&report["actions"]).iter().map(summary));
    found.sort();
    assert!(found_code == code && found == expected, "exit {found_code}: {report:#}");
    report
}

/// The action on this path of a container.
#[track_caller]
fn action_on<'a>(report: &'a Value, target: &str) -> &'a Value {
    list(&report["actions"])
        .iter()
        .find(|action| action["containers"][0]["target"] == target)
        .unwrap_or_else(|| panic!("{report}"))
}

/// A directory with `file` and `sub/file`, each of which holds its own path.
fn data(sandbox: &Sandbox) -> String {
    let root = sandbox.path("data");
    sandbox.dir("data/sub");
    ["file", "sub/file"].iter().for_each(|name| fs::write(format!("{root}/{name}"), name).unwrap());
    root
}

fn volume_of_pod(sandbox: &Sandbox) -> String {
    sandbox.dir(&format!("kubelet/pods/{POD}/volumes/kubernetes.io~csi/pv/mount"))
}

/// A real rclone, which is killed when this is dropped.
pub fn rclone(source: &str, target: &str) -> Running {
    let server =
        Running::start(Command::new("rclone").args(["mount", "--allow-other", source, target]));
    wait_until("rclone's mount", || {
        !mounts::lines_at(target).is_empty() && fs::metadata(target).is_ok()
    });
    server
}

pub fn detach(target: &str) {
    unmount(target, UnmountFlags::DETACH).unwrap();
}

/// A container that opens `/data/file` in a tight loop, and logs when that is missing or when it sees the bare
/// directory.
struct Reader {
    container: Container,
    log: String,
}

impl Reader {
    fn start(sandbox: &Sandbox, volume: &str) -> Self {
        let log = sandbox.dir(&format!("log-{}", fastrand::u32(..)));
        let script = "while :; do true </data/file; test -e /data/bare && echo bare; done 2>&1 | grep \
            --line-buffered -e 'No such' -e bare >/log/missing & exec sleep 600";
        let bundle = Bundle::new(
            sandbox,
            &[(volume, "/data"), (&log, "/log")],
            &["/bin/sh", "-c", &format!("PATH=/bin; {script}")],
        );
        fs::create_dir(bundle.directory.join("rootfs/data")).unwrap();
        fs::write(bundle.directory.join("rootfs/data/bare"), "").unwrap();
        let container = Container::of_bundle(bundle, &[]);
        wait_until("the reader", || fs::exists(format!("{log}/missing")).unwrap());
        Self { container, log }
    }

    #[track_caller]
    fn assert_missed_nothing(&self) {
        assert_eq!(fs::read_to_string(format!("{}/missing", self.log)).unwrap(), "");
    }
}

/// The options and the propagation of each mount on a path of a container.
fn mounts_in(container: &Container, target: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("/proc/{}/mountinfo", container.pid)).unwrap();
    let fields =
        text.lines().map(|line| Vec::from_iter(line.split(" - ").next().unwrap().split(' ')));
    fields.filter(|fields| fields[4] == target).map(|fields| fields[5..].join(" ")).collect()
}

/// Whatever `work` starts finds that the kernel cannot mount beneath another mount, as before Linux 6.5.
fn as_on_an_old_kernel<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    const MOVE_MOUNT_BENEATH: u64 = 0x200;
    let has_flag = SeccompCondition::new(
        4,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::MaskedEq(MOVE_MOUNT_BENEATH),
        MOVE_MOUNT_BENEATH,
    );
    let rules = BTreeMap::from([(
        libc::SYS_move_mount,
        vec![SeccompRule::new(vec![has_flag.unwrap()]).unwrap()],
    )]);
    let refusal = SeccompAction::Errno(libc::EINVAL.unsigned_abs());
    let filter = SeccompFilter::new(
        rules,
        SeccompAction::Allow,
        refusal,
        std::env::consts::ARCH.try_into().unwrap(),
    );
    let program = BpfProgram::try_from(filter.unwrap()).unwrap();
    let filtered = || {
        seccompiler::apply_filter(&program).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(filtered).join().unwrap())
}
