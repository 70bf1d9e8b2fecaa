//! Installs packages of conda-forge: with micromamba, or on a machine that lacks it with py-rattler, the
//! conda project's own client library on PyPI.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{shell, tools};

const RATTLER: &str = "0.28.0";

#[derive(Clone, Copy, PartialEq)]
pub enum Dependencies {
    With,
    Without,
}

/// Makes an environment in `prefix` with these packages, each given as `NAME` or `NAME=VERSION`.
pub fn install(packages: &[String], dependencies: Dependencies, prefix: &Path) -> Result<()> {
    let mut client = match shell::find("micromamba") {
        Some(program) => {
            let mut micromamba = Command::new(program);
            micromamba.args(["create", "-qy", "-c", "conda-forge"]);
            micromamba
        }
        None => {
            rattler().context("micromamba is missing, and py-rattler cannot stand in for it")?
        }
    };
    client.args((dependencies == Dependencies::Without).then_some("--no-deps"));
    shell::run(client.args(packages).arg("--prefix").arg(prefix))
}

fn rattler() -> Result<Command> {
    let programs =
        tools::pypi(&format!("py-rattler-{RATTLER}"), &[&format!("py-rattler=={RATTLER}")])?;
    let mut python = Command::new(programs.join("python"));
    python.arg(shell::checkout().join("xtask/src/conda/create.py"));
    Ok(python)
}
