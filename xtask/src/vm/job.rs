//! What a guest runs, as a shell script.

use std::{
    env,
    path::{Path, PathBuf},
};

use super::kernel::Kernel;
use crate::{shell, test::Built};

const PATH: &str = "/run/guest/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Job {
    directory: PathBuf,
    preparation: Vec<String>,
    command: Vec<String>,
}

impl Job {
    pub fn command(command: &[String], directory: &Path) -> Self {
        Self { directory: directory.into(), preparation: Vec::new(), command: command.into() }
    }

    pub fn scenarios(built: &Built, kernel: Kernel, filters: &[String]) -> Self {
        // The guest runs copies, so that a build on the host cannot replace them while they run.
        let copy = |from: &Path, name| format!("cp {} /run/guest/bin/{name}", quoted_path(from));
        let preparation = vec![
            copy(&built.scenarios, "scenarios"),
            copy(&built.daemon, "mountscope"),
            "export MOUNTSCOPE_BINARY=/run/guest/bin/mountscope".to_owned(),
        ];
        let command = ["scenarios", "--test-threads=1", "--include-ignored"].map(str::to_owned);
        let command = [&command, filters].concat();
        let mut job = Self { directory: shell::checkout().into(), preparation, command };
        job.skip(if kernel.has_fanotify() { "kernels::hooks" } else { "recent_kernel" });
        job
    }

    /// Leaves out the scenarios whose names contain this.
    pub fn skip(&mut self, name: &str) {
        self.command.extend(["--skip", name].map(str::to_owned));
    }

    /// Adds a line of shell, which runs before the job's command.
    pub fn prepare_with(&mut self, line: &str) {
        self.preparation.push(line.to_owned());
    }

    pub fn script(&self) -> String {
        let built = quoted_path(&shell::checkout().join("target/debug"));
        let mut lines = vec![
            "#!/bin/sh -e".to_owned(),
            format!("export HOME=/root TERM=dumb SCENARIOS_IN_GUEST=1 PATH={PATH}:{built}"),
        ];
        lines.extend(passed_variables().map(|variable| format!("export {}", quoted(&variable))));
        lines.push(format!("cd {}", quoted_path(&self.directory)));
        lines.extend_from_slice(&self.preparation);
        let words: Vec<String> = self.command.iter().map(|word| quoted(word)).collect();
        lines.push(format!("exec {}\n", words.join(" ")));
        lines.join("\n")
    }
}

fn passed_variables() -> impl Iterator<Item = String> {
    env::vars_os().filter_map(|(name, value)| {
        let (name, value) = (name.to_str()?, value.to_str()?);
        (name == "CI" || name.starts_with("SCENARIO_")).then(|| format!("{name}={value}"))
    })
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}
