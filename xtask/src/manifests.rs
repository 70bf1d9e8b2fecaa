//! `cargo xtask manifests`: lints the Helm chart, and writes the files under `deploy/` that are made from
//! others. The chart is the source of the kustomize base, and has a copy of the Prometheus rules, since a
//! chart can read only its own files.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};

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
                        resourceQuota=null,openShift=null,csi=null,updateStrategy=null,podLabels=null,\
                        commonLabels=null,serviceAccount=null,securityContext=null,image.digest=null";
/// Settings that people expect of any chart, each with lines that it must put into the manifests.
const USUAL_VALUES: &[(&str, &str)] = &[
    ("updateStrategy.type=OnDelete", "\n  updateStrategy:\n    type: OnDelete\n"),
    ("updateStrategy.rollingUpdate.maxUnavailable=10%", "\n      maxUnavailable: 10%\n"),
    ("minReadySeconds=5", "\n  minReadySeconds: 5\n"),
    ("revisionHistoryLimit=0", "\n  revisionHistoryLimit: 0"),
    ("extraVolumes[0].name=keys", "\n      volumes:\n        - name: keys\n"),
    (
        "extraVolumeMounts[0].name=keys,extraVolumeMounts[0].mountPath=/keys",
        "\n          volumeMounts:\n            - mountPath: /keys\n",
    ),
    ("extraEnvFrom[0].secretRef.name=keys", "\n          envFrom:\n            - secretRef:\n"),
    (
        r"podLabels.team=disks,podLabels.app\.kubernetes\.io/name=other",
        "\n        app.kubernetes.io/name: parent-mountscope\n        team: disks\n",
    ),
    (
        "commonLabels.team=disks",
        "\n    team: disks\nspec:\n  selector:\n    matchLabels:\n      app.kubernetes.io/name: parent-mountscope\n  \
         template:",
    ),
    ("daemonSetAnnotations.owner=disks", "\n  annotations:\n    owner: disks\n"),
    ("serviceAccount.annotations.owner=disks", "\n  annotations:\n    owner: disks\n"),
    ("podSecurityContext.runAsGroup=1", "\n      securityContext:\n        runAsGroup: 1\n"),
    ("securityContext.runAsGroup=1", "\n            privileged: true\n            runAsGroup: 1\n"),
    ("image.digest=sha256:00", "@sha256:00\"\n"),
    ("enabled=true", "\nkind: DaemonSet\n"),
];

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
    check_as_subchart(&program)?;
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

/// Renders the chart as part of another, with each of the usual values.
fn check_as_subchart(helm: &Path) -> Result<()> {
    let parent = tempfile::tempdir()?;
    let parent = parent.path();
    fs::write(parent.join("Chart.yaml"), "{apiVersion: v2, name: parent, version: 1.0.0}")?;
    fs::create_dir(parent.join("charts"))?;
    shell::output(Command::new("cp").args(["-r", CHART]).arg(parent.join("charts")))?;
    let render = |values: &str| {
        let values = format!("--set=mountscope.{}", values.replace(',', ",mountscope."));
        shell::output(Command::new(helm).args(["template", "parent"]).arg(parent).arg(values))
    };
    for (values, expected) in USUAL_VALUES {
        ensure!(
            render(values)?.contains(expected),
            "with {values}, the chart lacks these lines:{expected}"
        );
    }
    let rendered = render(&format!("enabled=false,{ALL_ON}"))?;
    ensure!(!rendered.contains("kind:"), "with enabled=false, the chart still makes objects");
    Ok(())
}
