//! Parses a saved copy of mountinfo. It tolerates what editors, terminals, ticket systems and
//! Windows do to such a file: other encodings and line ends, extra blanks, and pasted prompts.

use super::{
    Mount, Uid,
    mountinfo::{self, LineError},
};
use crate::event::Text;

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
#[error("line {number} is not a mount: {cause}")]
pub struct BadLine {
    pub number: usize,
    pub cause: LineError,
}

/// Gives the mounts, with their line numbers as uids, and the lines that could not be read.
pub fn parse(file: &[u8]) -> (Vec<Mount>, Vec<BadLine>) {
    let file = to_utf8(file);
    let separator = if file.contains(&b'\n') { b'\n' } else { b'\r' };
    let mut mounts = Vec::new();
    let mut bad = Vec::new();
    for (line, number) in file.split(|byte| *byte == separator).zip(1..) {
        // Concatenated files can have a byte order mark on any line, and DOS ends a file with
        // Ctrl-Z.
        let line = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
        let line = line.strip_suffix(b"\x1a").unwrap_or(line).trim_ascii();
        if line.is_empty() || is_decoration(line) {
            continue;
        }
        match parse_loosely(line) {
            Ok(mount) => mounts.push(Mount { uid: Uid(number as u64), ..mount }),
            Err(cause) => bad.push(BadLine { number, cause }),
        }
    }
    (mounts, bad)
}

/// Converts a file that begins with a UTF-16 byte order mark, as PowerShell's `>` writes it, to
/// UTF-8. Any other file is returned unchanged.
pub fn to_utf8(file: &[u8]) -> Text {
    let (unit, rest): (fn([u8; 2]) -> u16, _) = match file {
        [0xff, 0xfe, rest @ ..] => (u16::from_le_bytes, rest),
        [0xfe, 0xff, rest @ ..] => (u16::from_be_bytes, rest),
        _ => return Text::copy(file),
    };
    let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16_lossy(&units).into()
}

/// Whether a line is a comment, a Markdown code fence or a shell prompt. It must not be empty.
fn is_decoration(line: &[u8]) -> bool {
    let is_prompt = || {
        let is_mark = |word: &[u8]| word.last().is_some_and(|last| b"$#%>".contains(last));
        line.split(|byte| *byte == b' ').take(3).any(is_mark) || line.ends_with(b"mountinfo")
    };
    line.starts_with(b"#") || line.starts_with(b"```") || !line[0].is_ascii_digit() && is_prompt()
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
    use super::{Mount, Uid, parse};

    const CLEAN: &str = "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n21 20 0:5 / /a\\040b rw shared:1 - tmpfs x rw,size=4k\n";

    fn mounts(file: &[u8]) -> Vec<Mount> {
        let (mounts, bad) = parse(file);
        assert_eq!(bad, []);
        mounts.into_iter().map(|mount| Mount { uid: Uid(0), ..mount }).collect()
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
            format!("```\nroot@node:~# cat /proc/1/mountinfo\n{CLEAN}[root@node ~]# \n```"),
        ] {
            assert_eq!(mounts(saved.as_bytes()), clean, "{saved:?}");
        }
    }

    #[test]
    fn a_bad_line_is_named_and_the_rest_is_kept() {
        let (mounts, bad) = parse(format!("\n22 20 0:6 / /cut\n{CLEAN}").as_bytes());
        assert_eq!(mounts.len(), 2);
        assert_eq!(
            bad.iter().map(ToString::to_string).collect::<Vec<_>>(),
            ["line 2 is not a mount: it ends before its options"]
        );
    }
}
