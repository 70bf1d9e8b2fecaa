//! What a guest runs, as a shell script.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{shell, test};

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

    pub fn scenarios(filters: &[String]) -> Result<Self> {
        let scenarios = test::build_scenarios()?;
        // Cargo puts test programs in `deps`, a subdirectory of the one that holds the daemon.
        let daemon = scenarios.with_file_name("../mountscope");
        // The guest runs copies, so that a build on the host cannot replace them while they run.
        let copy = |from: &Path, name| format!("cp {} /run/guest/bin/{name}", quoted_path(from));
        let preparation = vec![
            copy(&scenarios, "scenarios"),
            copy(&daemon, "mountscope"),
            "export MOUNTSCOPE_BINARY=/run/guest/bin/mountscope".to_owned(),
        ];
        let command = "scenarios --test-threads=1 --include-ignored --skip recent_kernel";
        let command = command.split(' ').map(str::to_owned).chain(filters.to_vec()).collect();
        Ok(Self { directory: shell::checkout().into(), preparation, command })
    }

    pub fn script(&self, start_nfs: bool) -> String {
        let built = quoted_path(&shell::checkout().join("target/debug"));
        let mut lines = vec![
            "#!/bin/sh -e".to_owned(),
            format!("export HOME=/root TERM=dumb SCENARIOS_IN_GUEST=1 PATH={PATH}:{built}"),
        ];
        lines.extend(passed_variables().map(|variable| format!("export {}", quoted(&variable))));
        lines.push(format!("cd {}", quoted_path(&self.directory)));
        lines.extend_from_slice(&self.preparation);
        lines.extend(start_nfs.then(|| "nfs-server start".to_owned()));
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
