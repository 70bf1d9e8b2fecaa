//! A process that ends with the test that has started it.

use std::process::{Child, Command, Stdio};

use crate::eventually;

/// Killed when dropped.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// A process that asks the filesystem's server one thing.
    pub fn statfs(path: &str) -> Self {
        Self::start(Command::new("stat").args(["--file-system", path]))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> bool {
        eventually("a process to exit", || self.0.try_wait().unwrap()).success()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
