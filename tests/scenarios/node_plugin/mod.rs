//! The CSI plugin, called as kubelet calls it. `cargo xtask e2e` tries it with the real one.

mod nfs;
mod outages;
mod registration;
mod requests;
mod unflushed;
mod unpublish;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use mountscope_tests::{Daemon, Sandbox, binary, cluster::pod_uid, csi::Client, host, mounts};

const DRIVER: &str = "nfs.csi.k8s.io";

/// A daemon that serves the plugin under a kubelet root that is empty beforehand.
struct Node {
    daemon: Daemon,
    sandbox: Sandbox,
}

impl Node {
    fn start() -> Self {
        let sandbox = Sandbox::enter();
        Self { daemon: launch(&sandbox, &[], &[]), sandbox }
    }

    /// With the probes on in a guest too.
    fn traced() -> Self {
        let sandbox = Sandbox::enter();
        Self { daemon: Daemon::start_with(&sandbox, &mut command(&sandbox, &[])), sandbox }
    }

    /// Kills the daemon, and starts another.
    fn restart(self) -> Self {
        drop(self.daemon);
        Self { daemon: launch(&self.sandbox, &[], &[]), sandbox: self.sandbox }
    }

    fn socket(&self) -> PathBuf {
        self.sandbox.path(&format!("k/plugins/{DRIVER}/csi.sock")).into()
    }

    fn client(&self) -> Client {
        Client::connect(self.socket())
    }

    /// The target of a volume of the pod with this number. Like kubelet, this makes only its parent.
    fn target(&self, pod: usize) -> String {
        let parent = format!("k/pods/{}/volumes/kubernetes.io~csi/pv-data", pod_uid(pod));
        self.sandbox.dir(&parent) + "/mount"
    }

    fn metrics(&self) -> String {
        String::from_utf8(self.daemon.api().get("/metrics").body).unwrap()
    }
}

/// `wrapper` is a command that runs the daemon.
fn launch(sandbox: &Sandbox, wrapper: &[&str], flags: &[&str]) -> Daemon {
    // Under emulation, loading the probes takes longer than most scenarios do.
    let without_probes = host::is_guest().then_some("--without=all");
    Daemon::start_with(sandbox, command(sandbox, wrapper).args(flags).args(without_probes))
}

fn command(sandbox: &Sandbox, wrapper: &[&str]) -> Command {
    let mut words = wrapper.iter().map(PathBuf::from).chain([binary()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(["run", "--csi-driver", DRIVER, "--kubelet-root", &sandbox.dir("k")]);
    command
}

#[track_caller]
fn assert_gone(target: &str) {
    assert_eq!(mounts::lines_at(target), [""; 0]);
    assert!(fs::symlink_metadata(target).is_err(), "{target} is still there");
    assert!(Path::new(target).parent().unwrap().is_dir(), "kubelet's own directory has gone");
}
