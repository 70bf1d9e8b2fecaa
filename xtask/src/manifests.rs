//! `cargo xtask manifests`: lints the Helm chart, and writes the files under `deploy/` that are made from
//! others. The chart is the source of the kustomize base, and has a copy of the Prometheus rules, since a
//! chart can read only its own files.

use std::{fs, process::Command};

use anyhow::Result;

use crate::{generated::Mode, shell, tools};

const CHART: &str = "deploy/helm/mountscope";
const RULES: &str = "deploy/prometheus/rules.yaml";
/// The base has the placeholder that its `images` replace, and is granted nothing in the cluster.
const BASE_VALUES: &str = "image.repository=mountscope,kubernetes.enabled=false";
const ALL_ON: &str = "podMonitor.enabled=true,prometheusRule.enabled=true,openShift.enabled=true,\
                      executor.allowUnder={/srv},otlp.endpoint=http://c:4318,otlp.headersSecret=h,\
                      csi.enabled=true,csi.inlineVolumes=true";
/// A file of values has this for each section whose lines have all been commented out.
const ALL_NULL: &str = "kubernetes=null,executor=null,otlp=null,podMonitor=null,prometheusRule=null,\
                        resourceQuota=null,openShift=null,csi=null";

pub fn run(mode: Mode) -> Result<()> {
    let program = tools::helm()?.join("helm");
    let helm = |arguments: &[&str]| shell::output(Command::new(&program).args(arguments));
    let write = |path: &str, source: &str, content: &str| -> Result<()> {
        let text = format!(
            "# `cargo xtask manifests` makes this file from {source}.\n{}\n",
            content.trim()
        );
        mode.apply(path, text, "manifests")
    };

    write(&format!("{CHART}/files/rules.yaml"), RULES, &fs::read_to_string(RULES)?)?;
    for values in [BASE_VALUES, ALL_ON, ALL_NULL] {
        helm(&["template", CHART, "--set", values])?;
        shell::run(
            Command::new(&program).args(["lint", "--strict", "--quiet", CHART, "--set", values]),
        )?;
    }
    for name in ["daemonset.yaml", "quota.yaml"] {
        let template = format!("--show-only=templates/{name}");
        let set = format!("--set={BASE_VALUES}");
        let rendered =
            helm(&["template", "mountscope", CHART, "--namespace=mountscope", &set, &template])?;
        let lines =
            rendered.lines().skip_while(|line| *line == "---" || line.starts_with("# Source:"));
        let source = format!("{CHART}/templates/{name}");
        write(
            &format!("deploy/kubernetes/base/{name}"),
            &source,
            &lines.collect::<Vec<_>>().join("\n"),
        )?;
    }
    Ok(())
}
