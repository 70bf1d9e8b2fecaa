//! Runs `kubectl get` and `kubectl exec`, and tells their failures apart.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    io::{BufRead, BufReader, ErrorKind},
    process::Command,
    sync::Mutex,
    time::Duration,
};

use mountscope_model::units;
use serde::de::DeserializeOwned;

use crate::process::{self, Finished, Limits, RunError};

/// The name of the agent's container in every release, and of its application unless a Helm release has another.
pub const AGENT: &str = "mountscope";
/// A `get` may have to log a person in first. Its answer is read as a stream, and little of it is kept.
const GET: Limits = Limits {
    time: Duration::from_secs(60),
    stdout_bytes: u64::MAX,
    prompts_after: Some(Duration::from_secs(2)),
};
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_MESSAGE_CHARACTERS: usize = 500;
/// kubectl adds this line to the stderr of a command that ran and failed.
const COMMAND_FAILED: &str = "command terminated with exit code";
const AGENT_SAYS: &str = "mountscope: ";
const MAX_WARNINGS: usize = 5;
/// The agent's command line exits with 2 if it does not know a command or a flag.
const WRONG_USAGE: i32 = 2;

#[derive(clap::Args)]
pub struct Kubectl {
    /// The kubeconfig context to use
    #[arg(long, global = true)]
    context: Option<OsString>,
    /// The kubeconfig file to use
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<OsString>,
    /// The program to run as kubectl, such as oc
    #[arg(long = "kubectl", global = true, env = "MOUNTSCOPE_KUBECTL", default_value = "kubectl")]
    program: OsString,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum KubectlError {
    #[error("{0} was not found: install kubectl and put it on the PATH, or name it with --kubectl")]
    Missing(String),
    #[error("cannot run kubectl: {0}")]
    CannotRun(String),
    #[error("no answer came in {}", units::elapsed(*.0))]
    TimedOut(Duration),
    #[error("the answer is larger than the limit of {} MiB", MAX_ANSWER_BYTES >> 20)]
    TooLarge,
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Failed(String),
    #[error("its agent is of an earlier release that cannot answer this, so upgrade it")]
    OldAgent,
    #[error("its agent says that {0}")]
    Agent(String),
    #[error(
        "the answer cannot be understood ({0}), so check that this plugin is as new as the agent"
    )]
    Unreadable(String),
}

/// The namespaces that a `get` looks in.
#[derive(Clone, Copy)]
pub enum Namespaces<'a> {
    /// That of the context, or none for objects that have no namespace.
    Default,
    One(&'a str),
    All,
}

/// Where an `exec` runs.
pub struct Container {
    pub namespace: String,
    pub pod: String,

    /// What is worth knowing beside its answers, such as that its daemon is not running.
    pub warnings: Mutex<BTreeSet<String>>,
}

impl Container {
    pub fn warn(&self, warning: impl ToString) {
        self.warnings.lock().iter_mut().for_each(|all| _ = all.insert(warning.to_string()));
    }
}

impl Kubectl {
    pub fn get<T: DeserializeOwned + Send + 'static>(
        &self,
        namespaces: Namespaces<'_>,
        arguments: &[&str],
    ) -> Result<T, KubectlError> {
        let mut command = self.command();
        command.arg("get").args(arguments).args(["-o", "json"]);
        match namespaces {
            Namespaces::Default => &mut command,
            Namespaces::One(namespace) => command.args(["-n", namespace]),
            Namespaces::All => command.arg("-A"),
        };
        let finished = self.run(&mut command, GET, read_json)?;
        if !finished.status.success() {
            return Err(failure(&finished));
        }
        let unreadable =
            |error| KubectlError::Failed(format!("kubectl has printed no JSON ({error})"));
        finished.stdout.map_err(unreadable)
    }

    /// Runs `mountscope` with these arguments. `doctor` and `fix` have exit codes of their own, so whatever prints a
    /// whole answer has succeeded.
    pub fn exec_json<T: DeserializeOwned + Send + 'static>(
        &self,
        container: &Container,
        arguments: &[String],
        time: Duration,
    ) -> Result<T, KubectlError> {
        let finished = self.exec(container, arguments, time, read_json)?;
        match finished.stdout {
            Ok(answer) => {
                let warnings =
                    finished.stderr.lines().filter_map(|line| line.strip_prefix(AGENT_SAYS));
                warnings.take(MAX_WARNINGS).for_each(|warning| container.warn(shortened(warning)));
                Ok(answer)
            }
            Err(ref error) if error.is_eof() && !finished.status.success() => {
                Err(failure(&finished))
            }
            Err(error) => Err(KubectlError::Unreadable(shortened(&error.to_string()))),
        }
    }

    /// Runs `mountscope` with these arguments, and gives all that it prints.
    pub fn exec_bytes(
        &self,
        container: &Container,
        arguments: &[String],
        time: Duration,
    ) -> Result<Vec<u8>, KubectlError> {
        let read = |stdout: &mut dyn BufRead| {
            let mut bytes = Vec::new();
            stdout.read_to_end(&mut bytes).map(|_| bytes)
        };
        let finished = self.exec(container, arguments, time, read)?;
        if !finished.status.success() {
            return Err(failure(&finished));
        }
        finished.stdout.map_err(|error| KubectlError::CannotRun(error.to_string()))
    }

    /// The flags with which another command of this plugin reaches the same cluster.
    pub fn own_flags(&self) -> impl Iterator<Item = OsString> {
        let program =
            (self.program != "kubectl").then(|| ["--kubectl".into(), self.program.clone()]);
        self.flags().chain(program.into_iter().flatten())
    }

    fn exec<T: Send + 'static>(
        &self,
        container: &Container,
        arguments: &[String],
        time: Duration,
        read: impl FnOnce(&mut dyn BufRead) -> T + Send + 'static,
    ) -> Result<Finished<T>, KubectlError> {
        let mut command = self.command();
        command.args(["exec", "-n", &container.namespace, &container.pod, "-c", AGENT]);
        command.args(["--", "mountscope"]).args(arguments);
        let limits = Limits { time, stdout_bytes: MAX_ANSWER_BYTES, prompts_after: None };
        self.run(&mut command, limits, read)
    }

    fn flags(&self) -> impl Iterator<Item = OsString> {
        [("--context", &self.context), ("--kubeconfig", &self.kubeconfig), ("--as", &self.user)]
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.into(), value.clone()?]))
            .flatten()
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(self.flags());
        command
    }

    fn run<T: Send + 'static>(
        &self,
        command: &mut Command,
        limits: Limits,
        read: impl FnOnce(&mut dyn BufRead) -> T + Send + 'static,
    ) -> Result<Finished<T>, KubectlError> {
        process::run(command, limits, read).map_err(|error| match error {
            RunError::Io(error) if error.kind() == ErrorKind::NotFound => {
                KubectlError::Missing(self.program.display().to_string())
            }
            RunError::Io(error) => KubectlError::CannotRun(error.to_string()),
            RunError::TimedOut => KubectlError::TimedOut(limits.time),
            RunError::TooLarge => KubectlError::TooLarge,
        })
    }
}

fn read_json<T: DeserializeOwned>(stdout: &mut dyn BufRead) -> serde_json::Result<T> {
    // The parser takes one byte at a time, which is quick only from a buffer whose type it knows.
    serde_json::from_reader(BufReader::new(stdout))
}

fn failure<T>(Finished { status, stderr, .. }: &Finished<T>) -> KubectlError {
    let mut lines = stderr.lines().map(str::trim).filter(|line| !line.is_empty()).rev();
    let Some(last) = lines.next() else {
        return KubectlError::Failed(format!("kubectl has failed without a message ({status})"));
    };
    if last.starts_with(COMMAND_FAILED) {
        let said = lines.next().map(|line| line.trim_start_matches(AGENT_SAYS));
        return match status.code() {
            Some(WRONG_USAGE) => KubectlError::OldAgent,
            _ => KubectlError::Agent(shortened(said.unwrap_or(last))),
        };
    }
    // kubectl may log its retries first, and its verdict comes last.
    let words = |reason: &str| {
        let (_, words) = last.split_once(&format!("Error from server ({reason}): "))?;
        Some(shortened(words))
    };
    (words("Forbidden").map(KubectlError::Forbidden))
        .or_else(|| words("NotFound").map(KubectlError::NotFound))
        .unwrap_or_else(|| KubectlError::Failed(shortened(last.trim_start_matches("error: "))))
}

fn shortened(message: &str) -> String {
    message.chars().take(MAX_MESSAGE_CHARACTERS).collect()
}
