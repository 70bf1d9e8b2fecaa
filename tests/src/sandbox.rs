//! A private mount namespace for one test.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Output},
};

use nix::sched::{CloneFlags, unshare};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};

use crate::{binary, mounts};

/// A private mount namespace with a scratch directory. The thread that enters it moves into the
/// namespace, and so do the threads and processes that it then starts.
pub struct Sandbox {
    base: PathBuf,
}

impl Sandbox {
    pub fn enter() -> Self {
        unshare(CloneFlags::CLONE_NEWNS).expect("the scenarios need root: run `cargo xtask test`");
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        let base = tempfile::Builder::new()
            .prefix("scenario")
            .tempdir()
            .unwrap()
            .keep()
            .canonicalize()
            .unwrap();
        mounts::tmpfs_with(&base, "mode=755");
        let sandbox = Self { base };
        fs::create_dir(sandbox.base.join("own")).unwrap();
        mounts::tmpfs_with(sandbox.root(), "mode=755");
        sandbox
    }

    /// The directory for the test's mounts. It is a tmpfs.
    pub fn root(&self) -> PathBuf {
        self.base.join("work")
    }

    /// A path under [`Self::root`], which is not made.
    pub fn path(&self, name: &str) -> String {
        self.root().join(name).into_os_string().into_string().unwrap()
    }

    /// Makes a directory under [`Self::root`].
    pub fn dir(&self, name: &str) -> String {
        fs::create_dir_all(self.path(name)).unwrap();
        self.path(name)
    }

    /// A path outside [`Self::root`], for sockets, logs and the like.
    pub fn own(&self, name: &str) -> PathBuf {
        self.base.join("own").join(name)
    }

    pub fn socket(&self) -> PathBuf {
        self.own("api.sock")
    }

    /// `mountscope`, set to use this sandbox's socket. A daemon keeps its workers in the cgroup of the
    /// tests, so that it leaves nothing on the machine.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(binary());
        command
            .args(arguments)
            .env("MOUNTSCOPE_SOCKET", self.socket())
            .env("MOUNTSCOPE_SHARE_CGROUP", "true")
            .env_remove("RUST_BACKTRACE");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn stdout(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments);
        assert!(
            output.status.success(),
            "{arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        while unmount(Path::new(&self.base), UnmountFlags::DETACH).is_ok() {}
        let _ = fs::remove_dir(&self.base);
    }
}
