//! `cargo xtask lint`: checks the layout of the code, and runs clippy with warnings denied.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{ebpf, shell};

/// rustfmt wraps code well within this, but leaves comments, strings and macros as they are.
const MAX_COLUMNS: usize = 120;

pub fn run() -> Result<()> {
    check_line_lengths()?;
    shell::run(shell::cargo().args(["fmt", "--all", "--check"]))?;
    shell::run(
        shell::cargo()
            .args(["clippy", "--locked", "--workspace", "--all-targets"])
            .args(["--", "-Dwarnings"]),
    )?;
    ebpf::lint()
}

/// Prints the file and number of each line of Rust that is too long, and fails if there is any.
fn check_line_lengths() -> Result<()> {
    let mut too_long = 0;
    for file in rust_files(Path::new("."))? {
        let name = file.strip_prefix(".")?.display();
        let text = fs::read_to_string(&file).with_context(|| format!("cannot read {name}"))?;
        for (number, line) in (1..).zip(text.lines()) {
            let columns = line.chars().count();
            if columns > MAX_COLUMNS {
                eprintln!("{name}:{number}: this line has {columns} columns");
                too_long += 1;
            }
        }
    }
    ensure!(too_long == 0, "lines of more than {MAX_COLUMNS} columns: {too_long}");
    Ok(())
}

/// The Rust files under `directory`, in order, except those in hidden and build directories.
fn rust_files(directory: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in directory.read_dir()? {
        let entry = entry?;
        let path = entry.path();
        let name = entry.file_name();
        let is_build_output = name == "target" && directory.join("Cargo.toml").exists();
        if is_build_output || name.as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if entry.file_type()?.is_dir() {
            files.extend(rust_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}
