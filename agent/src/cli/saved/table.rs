//! Reads a saved mount table for `list --from`.

use std::{io::Read, path::Path};

use anyhow::{Context, Result, bail};
use mountscope_model::{
    event::Text,
    secrets,
    table::{
        Table,
        saved::{self, Format, SavedTable},
    },
};
use mountscope_terminal::output::{self, joined};

use super::{
    kind::{Contents, Wanted},
    unpack::{Damaged, Source, Unpacker},
};
use crate::cli::input;

/// The largest table that is read. One of 100,000 mounts with long lines is half as large.
const MAX_TABLE_BYTES: u64 = 128 << 20;
const MAX_WARNINGS: usize = 20;
const MAX_TABLES_NAMED: usize = 5;

pub fn read_table(file: &Path) -> Result<(Table, Format)> {
    let (name, text) = only_text(file)?;
    let SavedTable { format, mounts, warnings } =
        saved::parse(&text).with_context(|| format!("cannot list {name}"))?;
    if mounts.is_empty() {
        if let Some(other) = Contents::of(&text).in_place_of(Wanted::Table) {
            bail!("{name} {other}");
        }
        let cause = warnings.first().map(|warning| format!(" ({warning})")).unwrap_or_default();
        bail!(
            "{name} has no mounts{cause}: it should be a copy of /proc/PID/mountinfo or of /proc/mounts"
        );
    }
    for warning in warnings.iter().take(MAX_WARNINGS) {
        output::warn(format_args!("{name}: {warning}"));
    }
    if warnings.len() > MAX_WARNINGS {
        output::warn(format_args!(
            "{name}: {} more lines have such faults",
            warnings.len() - MAX_WARNINGS
        ));
    }
    Ok((Table::from_mounts(mounts.into_iter().map(secrets::mask_mount).collect()), format))
}

/// The name and the text of the file, or of the one table in an archive.
fn only_text(file: &Path) -> Result<(String, Vec<u8>)> {
    let mut first = None;
    let mut members = Vec::new();
    let mut count = 0;
    let mut read = |source: &Source, text: &mut dyn Read| {
        count += 1;
        members.extend(
            source
                .member
                .iter()
                .filter(|_| count <= MAX_TABLES_NAMED)
                .map(|path| path.display().to_string()),
        );
        if first.is_none() {
            first = Some((source.name.clone(), read_text(&source.name, text)?));
        }
        Ok(())
    };
    Unpacker { command: "list", wanted: Wanted::Table, read: &mut read }.open(file)?;
    let name = input::name(file);
    if let [example, _, ..] = &members[..] {
        let more = if count > members.len() { " and others, which `tar -tf` lists" } else { "" };
        let archive = if file == "-" { "FILE".to_owned() } else { Text::from(&*name).for_shell() };
        bail!(
            "{name} has {count} mount tables ({}{more}): pick one, as with `tar -xOf {archive} {} | mountscope list \
             --from -`",
            joined(&members, ", "),
            Text::from(&**example).for_shell(),
        );
    }
    first.with_context(|| format!("{name} is an archive with no file named mountinfo in it"))
}

fn read_text(name: &str, text: &mut dyn Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    text.take(MAX_TABLE_BYTES + 1)
        .read_to_end(&mut bytes)
        .with_context(|| Damaged(name.to_owned()))?;
    // A stream of events is often past the limit, which is then not the true cause.
    if bytes.len() as u64 > MAX_TABLE_BYTES
        && let Some(other) = Contents::of(&bytes).in_place_of(Wanted::Table)
    {
        bail!("{name} {other}");
    }
    input::check_size(name, &bytes, MAX_TABLE_BYTES)?;
    Ok(bytes)
}
