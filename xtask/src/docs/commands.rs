//! The page of commands, from the `--help` of each.

use anyhow::{Result, ensure};

use super::{Mountscope, table};

pub fn page(mountscope: &Mountscope) -> Result<String> {
    let overview = mountscope.print(&["--help"])?;
    let commands = listed_in(&overview);
    ensure!(!commands.is_empty(), "the help lists no commands");
    let rows: Vec<[String; 2]> = commands
        .iter()
        .map(|(name, summary)| [format!("[`{name}`](#mountscope-{name})"), summary.clone()])
        .collect();
    let index = table(["Command", "What it does"], &rows);
    let sections = sections(mountscope, &[])?;
    Ok(format!("# Commands\n\nEach section is what `--help` prints.\n\n{index}\n{sections}"))
}

/// The section of the command with these words, and those of its subcommands.
fn sections(mountscope: &Mountscope, words: &[&str]) -> Result<String> {
    let help = mountscope.print(&[words, &["--help"]].concat())?;
    let title = [&["mountscope"], words].concat().join(" ");
    let lines: Vec<&str> = help.lines().map(str::trim_end).collect();
    let mut text = format!("## {title}\n\n```text\n{}\n```\n\n", lines.join("\n"));
    for (name, _) in listed_in(&help) {
        text += &sections(mountscope, &[words, &[name]].concat())?;
    }
    Ok(text)
}

/// The name and the summary of each subcommand in a help text, except `help` itself.
fn listed_in(help: &str) -> Vec<(&str, String)> {
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let mut commands: Vec<(&str, String)> = Vec::new();
    for line in list.take_while(|line| !line.is_empty()) {
        let is_continuation = line.starts_with("   ");
        let line = line.trim();
        if is_continuation && let Some((_, summary)) = commands.last_mut() {
            *summary += &format!(" {line}");
        } else {
            let (name, summary) = line.split_once(' ').unwrap_or((line, ""));
            commands.push((name, summary.trim().to_owned()));
        }
    }
    commands.retain(|(name, _)| *name != "help");
    commands
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_wrapped_summary_is_no_command() {
        let help = "Commands:\n  run   Run the\n        daemon\n  help  Print this\n\nOptions:\n  -h  Help";
        assert_eq!(super::listed_in(help), [("run", "Run the daemon".to_owned())]);
    }
}
