//! Reads what kubelet and the container runtimes keep on this node about their pods.

pub mod bundles;
pub mod pod_cgroups;
pub mod pods;
pub mod root;
