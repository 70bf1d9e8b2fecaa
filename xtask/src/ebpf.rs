//! `cargo xtask ebpf`: builds the probes into the object that the agent embeds.

use std::{fs, path::Path};

use anyhow::Result;

use crate::{generated::Mode, shell, toolchain::Toolchain};

const SOURCE: &str = "ebpf/probes";
const COMMITTED: &str = "ebpf/probes.o";

pub fn build(mode: Mode) -> Result<()> {
    let toolchain = Toolchain::install()?;
    shell::run(&mut toolchain.cargo("build", Path::new(SOURCE))?)?;
    let stripped = Path::new("target/ebpf/probes.o");
    toolchain.strip(Path::new("target/ebpf/bpfel-unknown-none/release/probes"), stripped)?;
    mode.apply(COMMITTED, fs::read(stripped)?, "ebpf")?;
    eprintln!("{COMMITTED} matches its source");
    Ok(())
}

pub fn lint() -> Result<()> {
    shell::run(shell::cargo().current_dir(SOURCE).args(["fmt", "--check"]))?;
    shell::run(Toolchain::install()?.cargo("clippy", Path::new(SOURCE))?.args(["--", "-Dwarnings"]))
}
