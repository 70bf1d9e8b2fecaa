//! A simulated cluster for the kubectl plugin, with more nodes and worse ones than `e2e` can have. Each answer of its
//! kubectl is a piece of shell script.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const AGENTS: &str = "pods -l app.kubernetes.io/name=mountscope -o json -A";

pub struct SimulatedCluster {
    directory: TempDir,
    pub nodes: Vec<Value>,
    pub agents: Vec<Value>,
}

impl Default for SimulatedCluster {
    fn default() -> Self {
        let directory = tempfile::tempdir().unwrap();
        for name in ["get", "exec"] {
            fs::create_dir(directory.path().join(name)).unwrap();
        }
        Self { directory, nodes: Vec::new(), agents: Vec::new() }
    }
}

impl SimulatedCluster {
    /// Adds a node whose agent runs `script`, with the arguments of `mountscope`.
    pub fn add_node(&mut self, name: &str, script: &str) {
        let pod = format!("agent-{name}");
        self.nodes
            .push(json!({"metadata": {"name": name, "labels": {"kubernetes.io/os": "linux"}}}));
        self.agents.push(json!({
            "metadata": {"name": pod, "namespace": "mountscope"},
            "spec": {"nodeName": name, "hostPID": true, "containers": [{"name": "mountscope"}]},
            "status": {"phase": "Running"},
        }));
        fs::write(self.path().join("exec").join(pod), script).unwrap();
    }

    /// Has `kubectl get ARGUMENTS` run `script`. Any other `get` finds nothing.
    pub fn on_get(&self, arguments: &str, script: &str) {
        fs::write(self.path().join("get").join(arguments.replace('/', "_")), script).unwrap();
    }

    /// Writes the lists of nodes and agents, which the caller may then replace.
    pub fn publish(&self) {
        self.on_get("nodes -o json", &prints(&json!({"items": self.nodes})));
        self.on_get(AGENTS, &prints(&json!({"items": self.agents})));
    }

    pub fn plugin(&self, program: &Path) -> Command {
        let mut plugin = Command::new(program);
        plugin
            .env("PATH", concat!(env!("CARGO_MANIFEST_DIR"), "/simulated:/usr/bin:/bin"))
            .env("SIMULATED_CLUSTER", self.path())
            .current_dir(self.path());
        plugin
    }

    /// The arguments of each run of kubectl so far.
    pub fn calls(&self) -> Vec<String> {
        fs::read_to_string(self.path().join("calls")).unwrap().lines().map(str::to_owned).collect()
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// A script that prints `value`, indented as kubectl does.
pub fn prints(value: &Value) -> String {
    format!("cat <<'END'\n{value:#}\nEND\n")
}

/// A script that ends as kubectl does when the command in the pod has failed.
pub fn exits(code: u8, message: &str) -> String {
    format!(
        "cat >&2 <<'END'\n{message}\ncommand terminated with exit code {code}\nEND\nexit {code}\n"
    )
}

pub fn pod(namespace: &str, name: &str) -> Value {
    json!({"uid": format!("uid-{name}"), "name": name, "namespace": namespace})
}

/// A finding with only the members that the first release gives.
pub fn finding(kind: &str, pods: &[Value]) -> Value {
    json!({
        "kind": kind, "level": "error", "message": format!("it is {kind}"), "remedy": "repair it",
        "targets": ["/mnt/data"], "pods": pods, "containers": [],
    })
}

pub fn with_cause(mut finding: Value, kind: &str, name: &str, since: &str) -> Value {
    finding["cause"] =
        json!({"kind": kind, "name": name, "state": "down", "ok": false, "depth": 1});
    finding["since"] = since.into();
    finding
}

/// A script that answers as `doctor --json` does.
pub fn reports(findings: &[Value]) -> String {
    let checked = json!({"mounts": 10, "filesystems": 5, "namespaces": 1, "whole_node": true});
    let report =
        json!({"complete": true, "unchecked": [], "findings": findings, "checked": checked});
    prints(&report) + &if findings.is_empty() { String::new() } else { exits(32, "") }
}
