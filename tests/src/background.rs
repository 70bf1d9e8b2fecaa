//! A command that runs beside a test.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Child, Command},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::{Sandbox, eventually, wait_until};

/// A running command whose output goes to files. It is killed when this is dropped.
pub struct Background {
    pub child: Child,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Background {
    pub fn spawn(sandbox: &Sandbox, command: &mut Command) -> Self {
        let name = fastrand::u64(..);
        let [stdout, stderr] = ["out", "err"].map(|end| sandbox.own(&format!("{name:x}.{end}")));
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Self { child: command.spawn().unwrap(), stdout, stderr }
    }

    /// Starts `trace` or `profile`, and waits until it is watching.
    pub fn watching(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let mut running = Self::spawn(sandbox, &mut sandbox.command(arguments));
        wait_until("it to start watching", || {
            assert!(running.child.try_wait().unwrap().is_none(), "{}", running.stderr());
            running.stderr().contains("Ctrl-C")
        });
        running
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn exit_code(&mut self) -> Option<i32> {
        eventually("it to exit", || self.child.try_wait().unwrap()).code()
    }

    /// Sends SIGINT, asserts that the command exits with 0, and returns its stdout.
    #[track_caller]
    pub fn interrupt(mut self) -> String {
        self.signal(Signal::SIGINT);
        assert_eq!(self.exit_code(), Some(0), "{}", self.stderr());
        self.stdout()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
