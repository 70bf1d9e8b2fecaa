//! The format of `/proc/PID/mountinfo`, as proc_pid_mountinfo(5) describes it.

use std::{
    io::Write,
    sync::atomic::{AtomicBool, Ordering},
};

use super::{Dev, Mount};
use crate::event::{Text, push_octal, unescape};

/// The bytes that the kernel escapes in a path.
const PATH_SPECIALS: &[u8] = b" \t\n\\";
/// The bytes that the kernel escapes in a filesystem type or a source. They include `#`, which
/// readers of `/proc/mounts` would take for the start of a comment.
const NAME_SPECIALS: &[u8] = b" \t\n\\#";

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum LineError {
    #[error("it ends before its {0}")]
    Missing(&'static str),
    #[error("its {0} is not valid")]
    Invalid(&'static str),
}

/// The part of a line that has not been parsed yet, or `None` after its last field.
struct Fields<'a>(Option<&'a [u8]>);

impl<'a> Fields<'a> {
    /// Takes the next field, which errors call `name`. Exactly one space ends a field, since a
    /// source can be empty.
    fn next(&mut self, name: &'static str) -> Result<&'a [u8], LineError> {
        let rest = self.0.ok_or(LineError::Missing(name))?;
        let end = rest.iter().position(|byte| *byte == b' ');
        self.0 = end.map(|end| &rest[end + 1..]);
        Ok(&rest[..end.unwrap_or(rest.len())])
    }

    fn parse<T>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<T, LineError> {
        str::from_utf8(self.next(name)?).ok().and_then(parse).ok_or(LineError::Invalid(name))
    }
}

/// Parses a line as the kernel prints it, without its newline. The uid is left for the caller.
pub fn parse_line(line: &[u8]) -> Result<Mount, LineError> {
    let path = |field: &[u8]| Text::copy(&unescape(field));
    let mut fields = Fields(Some(line));
    let id = fields.parse("mount id", |text| text.parse().ok())?;
    let parent = fields.parse("parent id", |text| text.parse().ok())?;
    let dev = fields.parse("device number", Dev::parse)?;
    let root = Some(path(fields.next("root")?));
    let target = path(fields.next("mount point")?);
    let options = Text::copy(fields.next("options")?);
    let optional = fields.0.unwrap_or_default();
    let mut length = 0;
    while let field = fields.next("`-` separator")?
        && field != b"-"
    {
        length += field.len() + 1;
    }
    Ok(Mount {
        uid: super::Uid::default(),
        id,
        parent,
        dev,
        root,
        target,
        options,
        propagation: Text::copy(&optional[..length.saturating_sub(1)]),
        fstype: Text::copy(fields.next("filesystem type")?),
        source: Some(Text::copy(fields.next("source")?)),
        // Some filesystems print raw spaces here, so this field is all that is left.
        super_options: Some(Text::copy(fields.0.ok_or(LineError::Missing("superblock options"))?)),
    })
}

pub fn print_line(mount: &Mount, out: &mut Vec<u8>) {
    const UNKNOWN: &[u8] = b"?";
    let _ = write!(out, "{} {} {} ", mount.id, mount.parent, mount.dev);
    escape(mount.root.as_deref().unwrap_or(UNKNOWN), PATH_SPECIALS, out);
    out.push(b' ');
    escape(&mount.target, PATH_SPECIALS, out);
    let fields = [
        Some(&*mount.options),
        Some(&*mount.propagation).filter(|fields| !fields.is_empty()),
        Some(b"-"),
        Some(&mount.fstype),
        Some(mount.source.as_deref().unwrap_or(UNKNOWN)),
        Some(mount.super_options.as_deref().unwrap_or(UNKNOWN)),
    ];
    for field in fields.into_iter().flatten() {
        out.push(b' ');
        out.extend_from_slice(field);
    }
    out.push(b'\n');
}

/// Whether this kernel escapes `#` in a type or a source, as Linux does since 5.19. Only `hooks` prints such
/// names on older kernels, and its self-test finds this out.
pub static ESCAPES_HASH: AtomicBool = AtomicBool::new(true);

/// Escapes a filesystem type or a source as mountinfo does.
pub fn printed_name(name: &[u8]) -> Text {
    if !name.iter().any(|byte| NAME_SPECIALS.contains(byte)) {
        return Text::copy(name);
    }
    let mut printed = Vec::with_capacity(name.len());
    let specials = if ESCAPES_HASH.load(Ordering::Relaxed) { NAME_SPECIALS } else { PATH_SPECIALS };
    escape(name, specials, &mut printed);
    printed.into()
}

fn escape(bytes: &[u8], specials: &[u8], out: &mut Vec<u8>) {
    for byte in bytes {
        if specials.contains(byte) {
            push_octal(out, *byte);
        } else {
            out.push(*byte);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::{any, prop_assert_eq, proptest},
        string::bytes_regex,
    };

    use super::{LineError, parse_line, print_line};
    use crate::event::Text;

    fn reprinted(line: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        print_line(&parse_line(line).unwrap(), &mut out);
        assert_eq!(out.pop(), Some(b'\n'));
        out
    }

    #[test]
    fn an_empty_source_is_a_field() {
        let line = b"40 1 0:5 / /mnt rw - tmpfs  rw,size=4k";
        assert_eq!(parse_line(line).unwrap().source, Some("".into()));
        assert_eq!(reprinted(line), line);
    }

    #[test]
    fn super_options_keep_raw_spaces_and_quoted_commas() {
        let line = br#"40 1 0:5 / /c rw shared:2 master:1 - 9p - rw,aname=C:\Program Files - x,context="s0:c1,c2""#;
        let options = parse_line(line).unwrap().to_event(false).super_options.unwrap();
        assert_eq!(
            options,
            ["rw", r"aname=C:\Program Files - x", r#"context="s0:c1,c2""#].map(Text::from)
        );
        assert_eq!(reprinted(line), line);
    }

    #[test]
    fn an_error_names_the_field() {
        assert_eq!(parse_line(b"40 x"), Err(LineError::Invalid("parent id")));
        assert_eq!(
            parse_line(b"40 1 0:5 / /mnt rw tmpfs a rw"),
            Err(LineError::Missing("`-` separator"))
        );
    }

    const KERNEL_LINE: &str = concat!(
        r"(?-u)[1-9][0-9]{0,8} [1-9][0-9]{0,8} (0|[1-9][0-9]{0,2}):(0|[1-9][0-9]{0,5}) ",
        r"((/([^ \t\n\\]|\\040|\\011|\\012|\\134){0,12}){1,3} ){2}",
        r"r[ow](,nosuid)?(,relatime)?( shared:[1-9])?( master:[1-9])?( unbindable| future:x)? - ",
        r"[a-z0-9.]{1,9} ([^ \t\n\\]|\\040|\\043){0,12} r[ow][^\n]{0,40}",
    );

    proptest! {
        #![proptest_config(mountscope_testing::seeded())]

        #[test]
        fn what_a_kernel_can_print_parses_and_prints_back_the_same(line in bytes_regex(KERNEL_LINE).unwrap()) {
            prop_assert_eq!(reprinted(&line), line);
        }

        #[test]
        fn a_damaged_line_is_refused_or_reads_the_same_once_printed(
            mut line in bytes_regex(KERNEL_LINE).unwrap(),
            at in any::<usize>(),
            byte in any::<u8>(),
        ) {
            let at = at % line.len();
            line[at] = byte;
            if let Ok(mount) = parse_line(&line) {
                prop_assert_eq!(parse_line(&reprinted(&line)), Ok(mount));
            }
        }
    }
}
