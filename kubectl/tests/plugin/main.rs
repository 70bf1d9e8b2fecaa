//! Runs the plugin against a simulated cluster. `cargo xtask e2e plugin` runs it against a real one.
#![cfg(unix)]

mod doctor;
mod refusals;
mod workloads;

use mountscope_testing::cluster::SimulatedCluster;
use serde_json::Value;

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

fn run(cluster: &SimulatedCluster, arguments: &str) -> Outcome {
    let mut plugin = cluster.plugin(env!("CARGO_BIN_EXE_kubectl-mountscope").as_ref());
    let output = plugin.args(arguments.split(' ')).output().unwrap();
    Outcome {
        code: output.status.code().unwrap(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

impl Outcome {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }

    /// The rows of the first table, with `|` between the cells.
    fn rows(&self) -> Vec<String> {
        let cells = |line: &str| {
            Vec::from_iter(line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()))
                .join("|")
        };
        self.stdout.lines().skip(1).take_while(|line| !line.is_empty()).map(cells).collect()
    }

    #[track_caller]
    fn assert_prints(&self, code: i32, words: &str) {
        assert!(
            self.code == code && self.stdout.contains(words),
            "{}: {}{}",
            self.code,
            self.stdout,
            self.stderr
        );
    }

    /// It has failed with one line, which has these words.
    #[track_caller]
    fn assert_refuses(&self, words: &str) {
        assert_eq!(
            (self.code, &*self.stdout, self.stderr.lines().count()),
            (1, "", 1),
            "{}",
            self.stderr
        );
        assert!(self.stderr.contains(words), "{}", self.stderr);
    }
}

fn execs(cluster: &SimulatedCluster) -> Vec<String> {
    let mut calls = cluster.calls();
    calls.retain(|call| call.contains("exec "));
    calls.sort();
    calls
}
