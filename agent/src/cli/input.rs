//! Reads the files that users name on the command line. The name `-` stands for stdin.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};

/// What messages call the file.
pub fn name(file: &Path) -> String {
    if file == "-" { "stdin".to_owned() } else { file.display().to_string() }
}

pub fn open(file: &Path) -> Result<Box<dyn Read>> {
    Ok(if file == "-" {
        Box::new(io::stdin())
    } else {
        Box::new(File::open(file).with_context(|| format!("cannot open {}", file.display()))?)
    })
}

pub fn read(file: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(file)?
        .take(max_bytes + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", file.display()))?;
    check_size(&name(file), &bytes, max_bytes)?;
    Ok(bytes)
}

pub fn check_size(name: &str, bytes: &[u8], max_bytes: u64) -> Result<()> {
    ensure!(
        bytes.len() as u64 <= max_bytes,
        "{name} is larger than the limit of {} bytes",
        mountscope_model::units::count(max_bytes)
    );
    Ok(())
}
