//! Packs the kubectl plugin for each platform, and writes its manifest for krew.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::json;

use super::{Reach, VERSION, link_statically};
use crate::{
    architecture::Architecture,
    shell::{self, Profile},
    toolchain, tools,
};

const PROGRAM: &str = "kubectl-mountscope";
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];

/// Each has krew's name of the system, the architecture, and Rust's target. Windows on arm64 runs the amd64 program.
const OTHER_SYSTEMS: [(&str, Architecture, &str); 3] = [
    ("darwin", Architecture::Amd64, "x86_64-apple-darwin"),
    ("darwin", Architecture::Arm64, "aarch64-apple-darwin"),
    ("windows", Architecture::Amd64, "x86_64-pc-windows-gnu"),
];

/// Leaves the program for this machine in `directory` too. `base_url` is where the archives will be served from.
pub fn build(reach: Reach, directory: &Path, base_url: &str) -> Result<()> {
    let mut platforms = Vec::new();
    let staging = tempfile::tempdir_in(directory)?;
    for licence in LICENCES {
        fs::copy(shell::checkout().join(licence), staging.path().join(licence))?;
    }
    let mut pack = |system: &str, architecture: Architecture, built: &Path| {
        let program =
            if system == "windows" { format!("{PROGRAM}.exe") } else { PROGRAM.to_owned() };
        fs::copy(built, staging.path().join(&program))?;
        let name = format!("{PROGRAM}_{VERSION}_{system}_{}.tar.gz", architecture.name());
        let archive = directory.join(&name);
        shell::run(
            Command::new("tar")
                .args(["--create", "--gzip", "--owner=0", "--group=0", "--mtime=@0", "--file"])
                .arg(&archive)
                .arg(&program)
                .args(LICENCES)
                .current_dir(staging.path()),
        )?;
        println!("{}", archive.display());
        platforms.push(json!({
            "selector": {"matchLabels": {"os": system, "arch": architecture.name()}},
            "uri": format!("{}/{name}", base_url.trim_end_matches('/')),
            "sha256": shell::sha256(&archive)?,
            "bin": program,
        }));
        anyhow::Ok(())
    };
    for architecture in reach.architectures() {
        let built = if architecture.is_native() {
            directory.join(PROGRAM)
        } else {
            staging.path().join("built")
        };
        link_statically(PROGRAM, architecture, &built)?;
        pack("linux", architecture, &built)?;
    }
    for (system, architecture, target) in OTHER_SYSTEMS.into_iter().filter(|_| reach == Reach::All)
    {
        pack(system, architecture, &build_for(target)?)?;
    }
    // JSON is YAML, and krew takes the plugin's name from that of the file.
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "mountscope"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Find, explain and repair broken volumes",
            "description": "Asks the mountscope agent of each node which volumes hang, fail or are full, \
                            names the cause, and repairs dead mounts in running pods.",
            "caveats": "The cluster must run the mountscope agent, and you must be allowed to exec into its pods.",
            "platforms": platforms,
        },
    });
    let file = directory.join("mountscope.yaml");
    fs::write(&file, format!("{manifest:#}\n"))?;
    println!("{}", file.display());
    Ok(())
}

/// Zig links for macOS and Windows without their makers' kits.
fn build_for(target: &str) -> Result<PathBuf> {
    let tools = tools::zigbuild()?;
    let path = env::var_os("PATH").unwrap_or_default();
    let mut cargo = shell::cargo();
    cargo
        .args([
            "zigbuild",
            "--locked",
            "--package",
            PROGRAM,
            "--profile",
            Profile::ReleaseLto.name(),
        ])
        .env("PATH", env::join_paths([tools].into_iter().chain(env::split_paths(&path)))?);
    toolchain::for_another_target(&mut cargo, target)?;
    Ok(shell::executables(&mut cargo, &[])?.pop().context("cargo built no executable")?.1)
}
