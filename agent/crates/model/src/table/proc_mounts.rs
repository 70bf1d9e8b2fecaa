//! The format of `/proc/mounts`, and the one in which mount(8) prints the same fields.

use memchr::memmem;

use super::{Mount, mountinfo::printed_name, split_options};
use crate::event::{Text, unescape};

/// The options that mountinfo gives for the mount. It gives the others for the superblock.
const OPTIONS_OF_A_MOUNT: [&[u8]; 8] = [
    b"nosuid",
    b"nodev",
    b"noexec",
    b"noatime",
    b"nodiratime",
    b"relatime",
    b"nosymfollow",
    b"idmapped",
];

/// Parses a line of either format. The ids are left for the caller.
pub fn parse_line(line: &[u8]) -> Option<Mount> {
    as_the_kernel_prints(line).or_else(|| as_mount_prints(line))
}

/// `SOURCE TARGET TYPE OPTIONS 0 0`. The source can be empty, and some filesystems print spaces among their options.
fn as_the_kernel_prints(line: &[u8]) -> Option<Mount> {
    let words: Vec<&[u8]> =
        line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let [fields @ .., b"0", b"0"] = &words[..] else { return None };
    let with_source = |source: &[u8], rest: &[&[u8]]| {
        let [target, fstype, options @ ..] = rest else { return None };
        mount(Text::copy(source), &unescape(target), fstype, &options.join(&b' '))
    };
    let (source, rest) = fields.split_first()?;
    with_source(source, rest).or_else(|| with_source(b"", fields))
}

/// `SOURCE on TARGET type TYPE (OPTIONS)`, in which nothing is escaped. A label in brackets may follow.
fn as_mount_prints(line: &[u8]) -> Option<Mount> {
    let (source, rest) = line.split_at(memmem::find(line, b" on /")?);
    let (target, rest) =
        rest[" on ".len()..].split_at(memmem::rfind(&rest[" on ".len()..], b" type ")?);
    let rest = &rest[" type ".len()..];
    let (fstype, rest) = rest.split_at(memmem::find(rest, b" (")?);
    let options = rest.get(" (".len()..memchr::memrchr(b')', rest)?)?;
    mount(printed_name(source), target, fstype, options)
}

fn mount(source: Text, target: &[u8], fstype: &[u8], options: &[u8]) -> Option<Mount> {
    let mut options = split_options(options);
    let access = options.next().filter(|access| matches!(*access, b"ro" | b"rw"))?;
    let (own, others): (Vec<&[u8]>, Vec<&[u8]>) =
        options.partition(|option| OPTIONS_OF_A_MOUNT.contains(option));
    let after_access =
        |options: Vec<&[u8]>| Text::from([vec![access], options].concat().join(&b','));
    target.starts_with(b"/").then(|| Mount {
        target: Text::copy(target),
        options: after_access(own),
        fstype: Text::copy(fstype),
        source: Some(source),
        super_options: Some(after_access(others)),
        ..Mount::default()
    })
}

#[cfg(test)]
mod tests {
    use super::{Mount, parse_line};

    #[test]
    fn both_formats_give_the_fields_as_mountinfo_has_them() {
        let expected = Mount {
            target: "/a b".into(),
            options: "ro,nosuid".into(),
            fstype: "9p".into(),
            source: Some(r"c\040d".into()),
            super_options: Some("ro,path=Program Files".into()),
            ..Mount::default()
        };
        for line in [
            r"c\040d /a\040b 9p ro,nosuid,path=Program Files 0 0",
            "c d on /a b type 9p (ro,nosuid,path=Program Files) [label]",
        ] {
            assert_eq!(parse_line(line.as_bytes()).as_ref(), Some(&expected), "{line}");
        }
        assert_eq!(parse_line(b"/a tmpfs rw 0 0").unwrap().source, Some("".into()));
        assert_eq!(parse_line(b"/dev/sda1 / ext4 defaults 0 0"), None);
    }
}
