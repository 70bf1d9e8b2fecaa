//! `cargo xtask docs`: writes the pages of the reference that are made from what the binary prints.

mod commands;
mod events;
mod metrics;

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    architecture::Architecture,
    generated::Mode,
    shell::{self, Profile},
};

const DIRECTORY: &str = "docs/reference";
const HEADER: &str = "<!-- `cargo xtask docs` makes this page from the code. Do not edit it. -->";

type Render = fn(&Mountscope) -> Result<String>;
const PAGES: [(&str, Render); 3] = [
    ("commands.md", commands::page),
    ("event-fields.md", events::page),
    ("metrics.md", metrics::page),
];

pub fn run(mode: Mode) -> Result<()> {
    let binary = shell::daemon_under_test(Architecture::of_this_machine()?, Profile::Dev)?;
    let mountscope = Mountscope(binary);
    for (name, render) in PAGES {
        let path = Path::new(DIRECTORY).join(name);
        let page = render(&mountscope).with_context(|| format!("cannot make {name}"))?;
        mode.apply(path, format!("{HEADER}\n\n{}\n", page.trim_end()), "docs")?;
    }
    Ok(())
}

/// The binary that is described.
struct Mountscope(PathBuf);

impl Mountscope {
    fn print(&self, arguments: &[&str]) -> Result<String> {
        // The help shows the program's name and the values of variables, and is wrapped to the width of
        // any terminal that it can reach, even through stderr. None of that may show in a page.
        let output = Command::new(&self.0).arg0("mountscope").env_clear().args(arguments).output();
        let output = output.with_context(|| format!("cannot start {}", self.0.display()))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`mountscope {}` failed: {errors}", arguments.join(" "));
        Ok(String::from_utf8(output.stdout)?)
    }

    fn print_json(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.print(arguments)?)?)
    }
}

/// A Markdown table. A cell may have line breaks and bars in it.
fn table<const COLUMNS: usize>(headings: [&str; COLUMNS], rows: &[[String; COLUMNS]]) -> String {
    let mut text = format!("| {} |\n|{}\n", headings.join(" | "), "---|".repeat(COLUMNS));
    for row in rows {
        let cells = row.each_ref().map(|cell| cell.replace('\n', " ").replace('|', r"\|"));
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text
}

/// The items of a JSON array. Any other value has none.
fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// A JSON string as inline code.
fn code(string: &Value) -> Result<String> {
    Ok(format!("`{}`", string.as_str().with_context(|| format!("{string} is not a string"))?))
}
