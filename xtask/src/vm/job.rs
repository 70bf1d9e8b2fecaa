//! What a guest runs, as a shell script.

use std::{
    env,
    path::{Path, PathBuf},
};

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

    /// Runs the scenarios with exactly these names, one at a time and in the order of their names.
    pub fn scenarios(built: &Built, names: &[String]) -> Self {
        // The guest runs copies, so that a build on the host cannot replace them while they run.
        let copy = |from: &Path, name| format!("cp {} /run/guest/bin/{name}", quoted_path(from));
        let preparation = vec![
            copy(&built.scenarios, "scenarios"),
            copy(&built.daemon, "mountscope"),
            "export MOUNTSCOPE_BINARY=/run/guest/bin/mountscope".to_owned(),
        ];
        Self { directory: shell::checkout().into(), preparation, command: scenarios_command(names) }
    }

    /// Runs these scenarios first, with this many rounds. If they fail, that shows only in the output,
    /// and the job goes on.
    pub fn begin_with_long_run(&mut self, names: &[String], rounds: u32) {
        let command = quoted_words(&scenarios_command(names));
        self.prepare_with(&format!("SCENARIO_ROUNDS={rounds} {command} || true"));
    }

    /// Tells the guest's `ceph-server` where Ceph's programs are.
    pub fn provide_ceph(&mut self, tree: &Path) {
        self.prepare_with(&format!("export CEPH_TREE={}", quoted_path(tree)));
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
        lines.push(format!("exec {}\n", quoted_words(&self.command)));
        lines.join("\n")
    }
}

fn scenarios_command(names: &[String]) -> Vec<String> {
    // The test runner prints each test's time only as an unstable feature, which this variable allows.
    let timed = ["env", "RUSTC_BOOTSTRAP=1", "scenarios", "-Zunstable-options", "--report-time"];
    let options = ["--test-threads=1", "--include-ignored", "--exact"];
    timed.into_iter().chain(options).map(str::to_owned).chain(names.iter().cloned()).collect()
}

fn passed_variables() -> impl Iterator<Item = String> {
    env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?;
        let value = value.to_str()?;
        (name == "CI" || name.starts_with("SCENARIO_")).then(|| format!("{name}={value}"))
    })
}

fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn quoted_words(words: &[String]) -> String {
    words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
}

fn quoted_path(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}
