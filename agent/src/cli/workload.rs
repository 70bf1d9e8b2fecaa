//! The flags `--pod` and `--pvc`, which several commands share.

use mountscope_model::{
    event::Text,
    requests::{Subject, WorkloadName},
};

use super::{client, values};

#[derive(clap::Args)]
#[group(id = "workload", multiple = false)]
pub struct WorkloadFlags {
    /// Only this pod, given as its name, NAMESPACE/NAME or its uid
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = values::text())]
    pod: Option<Text>,
    /// Only this PersistentVolumeClaim; the daemon must run with --kubernetes or as the CSI plugin
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = values::text())]
    pvc: Option<Text>,
}

impl WorkloadFlags {
    pub fn name(self) -> Option<WorkloadName> {
        self.pod.map(WorkloadName::Pod).or(self.pvc.map(WorkloadName::Claim))
    }
}

/// The flags that narrow `blocked` and `volumes`.
#[derive(clap::Args)]
pub struct SubjectFlags {
    /// Only the filesystem that this path lies in, and those below it
    #[arg(value_parser = values::text())]
    path: Option<Text>,
    #[command(flatten)]
    workload: WorkloadFlags,
}

impl SubjectFlags {
    pub fn subject(self) -> anyhow::Result<Subject> {
        let path = self.path.map(|written| values::absolute(&written)).transpose();
        Ok(Subject { path: path.map_err(anyhow::Error::msg)?, workload: self.workload.name() })
    }
}

/// What is to be appended to a query string.
pub fn parameter(name: Option<&WorkloadName>) -> String {
    match name {
        Some(WorkloadName::Pod(pod)) => format!("&pod={}", client::encoded(pod)),
        Some(WorkloadName::Claim(claim)) => format!("&pvc={}", client::encoded(claim)),
        None => String::new(),
    }
}
