//! `cargo xtask ebpf`: builds the probes into the object that the agent embeds.

use std::{fs, path::Path};

use anyhow::{Result, ensure};

use crate::{shell, toolchain::Toolchain};

const SOURCE: &str = "ebpf/probes";
const COMMITTED: &str = "ebpf/probes.o";

pub fn build(check: bool) -> Result<()> {
    let toolchain = Toolchain::install()?;
    shell::run(&mut toolchain.cargo("build", Path::new(SOURCE))?)?;
    let stripped = Path::new("target/ebpf/probes.o");
    toolchain.strip(Path::new("target/ebpf/bpfel-unknown-none/release/probes"), stripped)?;
    let built = fs::read(stripped)?;
    if fs::read(COMMITTED).is_ok_and(|committed| committed == built) {
        eprintln!("{COMMITTED} matches its source");
        return Ok(());
    }
    ensure!(
        !check,
        "{COMMITTED} does not match its source: run `cargo xtask ebpf` and commit the result"
    );
    Ok(fs::write(COMMITTED, built)?)
}

pub fn lint() -> Result<()> {
    shell::run(shell::cargo().current_dir(SOURCE).args(["fmt", "--check"]))?;
    shell::run(Toolchain::install()?.cargo("clippy", Path::new(SOURCE))?.args(["--", "-Dwarnings"]))
}
