//! `cargo xtask e2e`: tests the packages with the real programs that operators use beside them.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    architecture::Architecture,
    dist,
    generated::Mode,
    manifests, shell,
    tools::{collector, coredns, debian, grpc_python, helm, kubernetes},
};

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum)]
pub enum Part {
    /// Prometheus, promtool, an OTLP collector and systemd-analyze, on this machine
    Consumers,
    /// The Helm chart and the kustomize paths, under kubelet and containerd in a guest
    Node,
    /// The CSI plugin with NFS servers, under kubelet in a guest
    Csi,
    /// The kubectl plugin and a CSI driver that stages, under kubelet in a guest
    Plugin,
}

pub fn run(only: Option<Part>) -> Result<()> {
    shell::require(&[
        ("busybox", "busybox-static"),
        ("bindfs", "bindfs"),
        ("curl", "curl"),
        ("jq", "jq"),
        ("openssl", "openssl"),
        ("pgrep", "procps"),
        ("/usr/bin/python3", "python3"),
        ("systemd-analyze", "systemd"),
    ])?;
    manifests::run(Mode::Check)?;
    let packages = dist::build(dist::Reach::ThisMachine, dist::DEFAULT_BASE_URL)?;
    let is_wanted = |part| only.is_none_or(|only| only == part);
    if is_wanted(Part::Consumers) {
        let path = search_path(&[debian("prometheus")?, collector()?])?;
        shell::run(
            shell::as_root("unshare")
                .args(["--mount", "--net", "env"])
                .arg(path)
                .args(["bash", "xtask/src/e2e/consumers.sh"])
                .arg(&packages.deb),
        )?;
    }
    for (_, script) in [(Part::Node, "node.sh"), (Part::Csi, "csi.sh"), (Part::Plugin, "plugin.sh")]
        .into_iter()
        .filter(|(part, _)| is_wanted(*part))
    {
        let busybox = packages.image.with_file_name("busybox.oci.tar");
        dist::image::build(
            &[(
                Architecture::of_this_machine()?,
                shell::find("busybox").context("busybox is missing")?,
            )],
            &["/busybox", "sleep", "86400"],
            "localhost/busybox:1",
            &busybox,
        )?;
        let path = search_path(&[
            kubernetes()?,
            helm()?,
            coredns()?,
            grpc_python()?,
            packages.programs.clone(),
            debian("prometheus")?,
            debian("containerd")?,
            debian("runc")?.with_file_name("sbin"),
        ])?;
        // kubelet changes sysctls and cgroups, so it never runs outside a guest.
        let guest =
            ["vm", "6.12", "--cpus", "2", "--memory", "4096", "--timeout", "3000", "--", "env"];
        shell::run(
            Command::new(std::env::current_exe()?)
                .args(guest)
                .arg(path)
                .args(["bash", &format!("xtask/src/e2e/{script}")])
                .args([&packages.image, &busybox]),
        )?;
    }
    Ok(())
}

/// A `PATH=...` argument for env(1), which has these directories before the usual ones.
fn search_path(first: &[PathBuf]) -> Result<OsString> {
    let mut setting = OsString::from("PATH=");
    setting.push(std::env::join_paths(
        first.iter().map(PathBuf::as_path).chain(["/usr/sbin", "/usr/bin"].map(Path::new)),
    )?);
    Ok(setting)
}
