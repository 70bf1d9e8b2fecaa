//! Files that are made by a command and committed.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

#[derive(Clone, Copy)]
pub enum Mode {
    Write,
    /// Fail if the committed file differs, and change nothing.
    Check,
}

impl Mode {
    /// The mode of a command, given whether it has `--check`.
    pub fn from_check_flag(check: bool) -> Self {
        if check { Self::Check } else { Self::Write }
    }

    /// Writes or checks one file. `task` is the command of xtask that makes it.
    pub fn apply(
        self,
        path: impl AsRef<Path>,
        content: impl AsRef<[u8]>,
        task: &str,
    ) -> Result<()> {
        let path = path.as_ref();
        if fs::read(path).is_ok_and(|present| present == content.as_ref()) {
            return Ok(());
        }
        ensure!(
            matches!(self, Self::Write),
            "{} does not match its source: run `cargo xtask {task}` and commit the result",
            path.display()
        );
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(fs::write(path, content)?)
    }
}
