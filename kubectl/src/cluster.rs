//! The flags that say which cluster to ask, and how.

use std::{ffi::OsString, num::NonZeroUsize, time::Duration};

use mountscope_model::{event::Text, units};

use crate::{kubectl::Kubectl, objects};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Cluster {
    /// Only this namespace. Without it, a name is looked up in the context's namespace, and a command without a name
    /// shows all namespaces
    #[arg(long, short = 'n', global = true, value_parser = objects::name)]
    namespace: Option<String>,
    /// All namespaces, also when looking for a name
    #[arg(long, short = 'A', global = true)]
    pub all_namespaces: bool,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// The same, as kubectl spells it
    #[arg(long, short = 'o', global = true, value_parser = ["json"], value_name = "FORMAT")]
    output: Option<String>,
    /// How long to wait for each node [default: 20s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = units::parse_timeout)]
    timeout: Option<Duration>,
    /// How many nodes to ask at once
    #[arg(long, global = true, value_name = "COUNT", default_value = "64")]
    pub parallel: NonZeroUsize,
    /// Look for the agents only in this namespace
    #[arg(long, global = true, env = "MOUNTSCOPE_AGENT_NAMESPACE", value_name = "NAMESPACE")]
    #[arg(value_parser = objects::name)]
    pub agent_namespace: Option<String>,
    #[command(flatten)]
    pub kubectl: Kubectl,
}

impl Cluster {
    /// As in kubectl, `-A` overrides `-n`.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }

    pub fn json(&self) -> bool {
        self.json || self.output.is_some()
    }

    /// A command of this plugin for a person to paste. It goes to the same agents as this one did.
    pub fn suggest(&self, arguments: &[impl AsRef<str>]) -> String {
        let agents = self.agent_namespace.iter().flat_map(|name| ["--agent-namespace", name]);
        let ours = arguments.iter().map(AsRef::as_ref).chain(agents).map(OsString::from);
        let words = ours.chain(self.kubectl.own_flags());
        let quoted = words.map(|word| Text::from(word.into_encoded_bytes()).for_shell());
        format!("kubectl mountscope {}", Vec::from_iter(quoted).join(" "))
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    /// The arguments that give an agent's own work half of a `--timeout`. The rest is for reaching the agent.
    pub fn agent_timeout(&self) -> Vec<String> {
        let flag = |timeout: Duration| format!("--timeout={}ms", timeout.as_millis().div_ceil(2));
        self.timeout.map(flag).into_iter().collect()
    }
}
