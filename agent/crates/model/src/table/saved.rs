//! Parses a saved mount table: a copy of mountinfo or of `/proc/mounts`, or what `mount` prints. It tolerates what
//! editors, terminals and ticket systems do to such a file: other line ends, extra blanks, and pasted prompts.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;
use foldhash::{HashMap, HashSet};

use super::{
    Mount, Uid,
    mountinfo::{self, LineError},
    path, proc_mounts,
};
use crate::event::Text;

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Format {
    #[default]
    Mountinfo,
    /// That of `/proc/mounts` or of `mount`, which has no ids, devices, roots or propagation.
    Mounts,
}

#[derive(Debug, Default)]
pub struct SavedTable {
    pub format: Format,
    /// Each has the number of its line as its uid.
    pub mounts: Vec<Mount>,
    pub warnings: Vec<Warning>,
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum Warning {
    #[error("line {number} is not a mount: {cause}")]
    BadLine { number: u64, cause: LineError },
    #[error(
        "line {number} has the same mount id as line {first}: parts of two tables are joined, or the table \
         was edited or changed while it was saved"
    )]
    RepeatedId { number: u64, first: u64 },
}

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error(
    "it has two mount tables joined, since line {second} {sign} line {first}: give one at a time"
)]
pub struct Joined {
    first: u64,
    second: u64,
    sign: &'static str,
}

/// Gives a file's text as UTF-8 without a byte order mark. Other bytes pass unchanged, since paths may have any.
pub fn decoded(file: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

/// As [`decoded`], for a file that is in memory.
pub fn to_utf8(file: &[u8]) -> Text {
    let mut text = Vec::new();
    // Reading from memory cannot fail.
    let _ = decoded(file).read_to_end(&mut text);
    text.into()
}

/// Parses text that has been [`decoded`].
pub fn parse(text: &[u8]) -> Result<SavedTable, Joined> {
    let separator = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut table = SavedTable::default();
    for (line, number) in text.split(|byte| *byte == separator).zip(1..) {
        // Concatenated files can have a byte order mark on any line, and DOS ends a file with
        // Ctrl-Z.
        let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
        let line = line.strip_suffix(b"\x1a").unwrap_or(line).trim_ascii();
        if line.is_empty() || line.starts_with(b"#") {
            continue;
        }
        let (format, mount) = match parse_line(line).or_else(|_| parse_line(&as_typed(line))) {
            Ok(parsed) => parsed,
            Err(_) if is_decoration(line) => continue,
            Err(cause) => {
                table.warnings.push(Warning::BadLine { number, cause });
                continue;
            }
        };
        if let Some(first) = table.mounts.first().filter(|_| format != table.format) {
            return Err(Joined {
                first: first.uid.0,
                second: number,
                sign: "is of another format than",
            });
        }
        table.format = format;
        table.mounts.push(Mount { uid: Uid(number), ..mount });
    }
    match table.format {
        Format::Mountinfo => check_ids(&mut table)?,
        Format::Mounts => infer_tree(&mut table.mounts)?,
    }
    Ok(table)
}

fn parse_line(line: &[u8]) -> Result<(Format, Mount), LineError> {
    parse_loosely(line)
        .map(|mount| (Format::Mountinfo, mount))
        .or_else(|cause| Ok((Format::Mounts, proc_mounts::parse_line(line).ok_or(cause)?)))
}

/// Undoes what a web page or a word processor does to blanks, and to the dash between them.
fn as_typed(line: &[u8]) -> Vec<u8> {
    let Ok(line) = str::from_utf8(line) else { return line.to_vec() };
    line.replace('\u{a0}', " ")
        .replace(" \u{2013} ", " - ")
        .replace(" \u{2014} ", " - ")
        .trim()
        .into()
}

/// Fails if there are two of these mounts, of which a table has one.
fn only_one<'a>(mut mounts: impl Iterator<Item = &'a Mount>) -> Result<(), Joined> {
    mounts.next().zip(mounts.next()).map_or(Ok(()), |(first, second)| {
        Err(Joined { first: first.uid.0, second: second.uid.0, sign: "is a root, and so is" })
    })
}

/// A table has one root, and each id once.
fn check_ids(table: &mut SavedTable) -> Result<(), Joined> {
    let on_top = || table.mounts.iter().filter(|mount| *mount.target == *b"/");
    let ids: HashSet<u32> = on_top().map(|mount| mount.id).collect();
    only_one(on_top().filter(|mount| mount.parent == mount.id || !ids.contains(&mount.parent)))?;
    let mut lines = HashMap::default();
    table.warnings.extend(table.mounts.iter().find_map(|mount| {
        let first = lines.insert(mount.id, mount.uid.0)?;
        Some(Warning::RepeatedId { number: mount.uid.0, first })
    }));
    Ok(())
}

/// Gives each mount the number of its line as its id. Its parent is the previous mount on the same path, or else the
/// last one on the nearest path above. That may come later, as `/` often comes after `/proc`.
fn infer_tree(mounts: &mut [Mount]) -> Result<(), Joined> {
    let on = |target: &'static [u8]| mounts.iter().filter(move |mount| *mount.target == *target);
    // A second mount on `/` alone proves nothing, since it can be stacked on the first.
    if on(b"/proc").count() != 1 {
        only_one(on(b"/").filter(|mount| *mount.fstype != *b"rootfs"))?;
    }
    let id = |mount: &Mount| u32::try_from(mount.uid.0).unwrap_or(u32::MAX);
    let last: HashMap<Text, u32> =
        mounts.iter().map(|mount| (mount.target.clone(), id(mount))).collect();
    let mut previous = HashMap::default();
    for mount in mounts {
        mount.id = id(mount);
        let beneath =
            previous.insert(mount.target.clone(), mount.id).filter(|_| *mount.target != *b"/");
        let above = || {
            path::ancestors(&mount.target)
                .skip(1)
                .find_map(|above| last.get(&Text::copy(above)).copied())
        };
        mount.parent = beneath.or_else(above).unwrap_or(0);
    }
    Ok(())
}

/// Whether a line that is no mount is a Markdown code fence or a shell prompt. It must not be empty.
fn is_decoration(line: &[u8]) -> bool {
    let is_prompt = || {
        let is_mark = |word: &[u8]| word.last().is_some_and(|last| b"$#%>".contains(last));
        line.split(|byte| *byte == b' ').take(3).any(is_mark)
            || line.ends_with(b"mountinfo")
            || line.ends_with(b"/mounts")
    };
    line.starts_with(b"```") || !line[0].is_ascii_digit() && is_prompt()
}

/// Parses a line strictly if that gives a plausible mount. Otherwise it tries again with each run
/// of blanks reduced to one space.
fn parse_loosely(line: &[u8]) -> Result<Mount, LineError> {
    let is_sound = |mount: &Mount| {
        let has_gap = mount.propagation.split(|byte| *byte == b' ').any(<[u8]>::is_empty)
            && !mount.propagation.is_empty();
        let starts_well = |options: &[u8]| options.starts_with(b"ro") || options.starts_with(b"rw");
        mount.target.starts_with(b"/")
            && starts_well(&mount.options)
            && !has_gap
            && !mount.fstype.is_empty()
            && mount.super_options.as_deref().is_some_and(starts_well)
    };
    if let Ok(mount) = mountinfo::parse_line(line)
        && is_sound(&mount)
    {
        return Ok(mount);
    }
    let words: Vec<&[u8]> =
        line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let mount = mountinfo::parse_line(&words.join(&b' '))?;
    if mount.target.starts_with(b"/") { Ok(mount) } else { Err(LineError::Invalid("mount point")) }
}

#[cfg(test)]
mod tests {
    use super::{Format, Mount, Uid, parse, to_utf8};

    const CLEAN: &str = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n21 20 0:5 / /a\\040b rw shared:1 - tmpfs x rw,size=4k\n";

    fn mounts(file: &[u8]) -> Vec<Mount> {
        let table = parse(&to_utf8(file)).unwrap();
        assert_eq!(table.warnings, []);
        table.mounts.into_iter().map(|mount| Mount { uid: Uid(0), ..mount }).collect()
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = mounts(CLEAN.as_bytes());
        assert_eq!(clean.len(), 2);
        let utf16: Vec<u8> =
            format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(mounts(&utf16), clean);
        for saved in [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")),
            CLEAN.replace('\n', "\r"),
            CLEAN.replace('\n', " \n\n    "),
            CLEAN.replace(' ', "\t"),
            CLEAN.replace(' ', "  "),
            CLEAN.replace('-', "\u{2013}").replace(' ', "\u{a0}"),
            format!("```\nroot@node:~# cat /proc/1/mountinfo\n{CLEAN}[root@node ~]# \n```"),
        ] {
            assert_eq!(mounts(saved.as_bytes()), clean, "{saved:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named_and_the_rest_is_kept() {
        let table = parse(format!("\n22 20 0:6 / /cut\n{CLEAN}").as_bytes()).unwrap();
        assert_eq!(table.mounts.len(), 2);
        assert_eq!(
            table.warnings.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["line 2 is not a mount: it ends before its options"]
        );
    }

    const MOUNTS: &str = "proc /proc proc rw 0 0\n/dev/sda1 / ext4 rw 0 0\nx /a tmpfs rw 0 0\ny /a tmpfs rw 0 0\n\
                          //server/c$ /a/b/c cifs ro 0 0\n";

    #[test]
    fn the_parents_in_proc_mounts_follow_from_the_paths() {
        let table = parse(MOUNTS.as_bytes()).unwrap();
        assert_eq!(table.format, Format::Mounts);
        assert_eq!(Vec::from_iter(table.mounts.iter().map(|mount| mount.parent)), [2, 0, 2, 3, 4]);
    }

    #[test]
    fn two_tables_are_told_from_a_mount_that_is_stacked_on_the_root() {
        let other_namespace = "90 80 0:9 / / rw - overlay overlay rw\n";
        for joined in [[CLEAN, CLEAN], [CLEAN, other_namespace], [MOUNTS, MOUNTS], [CLEAN, MOUNTS]]
        {
            assert!(parse(joined.concat().as_bytes()).is_err(), "{joined:?}");
        }
        assert_eq!(mounts(format!("{CLEAN}22 20 0:9 / / rw - tmpfs x rw").as_bytes()).len(), 3);
        assert_eq!(mounts(format!("{MOUNTS}x / tmpfs rw 0 0").as_bytes()).len(), 6);
        let parts = parse(format!("{CLEAN}21 20 0:9 / /b rw - tmpfs x rw").as_bytes()).unwrap();
        assert!(
            parts.warnings[0].to_string().starts_with("line 3 has the same mount id as line 2")
        );
    }
}
