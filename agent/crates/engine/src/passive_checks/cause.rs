//! Finds in the kernel's log why a filesystem has failed. Its structs say only that it has.

use mountscope_model::event::Text;
use mountscope_sys::kernel_log;

/// What ext4, XFS and btrfs log when they are mounted. Lines before that are of an earlier mount.
const MOUNTED: [&str; 4] =
    ["mounted filesystem", "Mounting V", "first mount of", "checksum algorithm"];
/// What they log when they give up.
const GAVE_UP: [&str; 5] = [
    "Remounting filesystem read-only",
    "shut down",
    "Shutting down",
    "forced readonly",
    "shutdown",
];
/// The error that made a filesystem give up is among this many of its lines up to that one.
const NEARBY: usize = 4;
/// The priority `KERN_ERR`. Graver lines have lower numbers.
const ERROR: u8 = 3;
const MAX_BYTES: usize = 300;

/// `names` are the kernel's names for the filesystem's devices, separated by spaces.
pub fn in_kernel_log(names: &str) -> Option<String> {
    find(&String::from_utf8_lossy(&kernel_log::read().ok()?), names)
}

fn find(log: &str, names: &str) -> Option<String> {
    // The lines begin `EXT4-fs (sda1):`, or `BTRFS: error (device sda1 state A)`.
    let is_of_ours = |(_, text): &(u8, &str)| {
        let subject = text.split_once('(').and_then(|(_, rest)| rest.split_once(')'));
        subject.is_some_and(|(words, _)| {
            words.split([' ', ':']).any(|word| names.split(' ').any(|name| name == word))
        })
    };
    let says = |words: &[&str], text: &str| words.iter().any(|word| text.contains(word));
    let lines: Vec<(u8, &str)> = log.lines().filter_map(parse).filter(is_of_ours).collect();
    let lines = lines.rsplit(|(_, text)| says(&MOUNTED, text)).next()?;
    let end = lines.iter().position(|(_, text)| says(&GAVE_UP, text));
    let lines = &lines[..end.map_or(lines.len(), |end| end + 1)];
    let nearby = &lines[lines.len().saturating_sub(NEARBY)..];
    let (_, text) =
        nearby.iter().find(|(priority, _)| *priority <= ERROR).or(end.and(lines.last()))?;
    Some(Text::from(&text[..text.floor_char_boundary(MAX_BYTES)]).to_string())
}

/// Splits `<3>[  12.345] text` into its priority and its text. Any process with access to /dev/kmsg can
/// write to the log, but its lines get a number above 7, and are left out.
fn parse(line: &str) -> Option<(u8, &str)> {
    let (priority, mut text) = line.strip_prefix('<')?.split_once('>')?;
    while let Some((_, rest)) = text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        text = rest;
    }
    Some((priority.parse().ok().filter(|priority| *priority < 8)?, text.trim()))
}

#[cfg(test)]
mod tests {
    use super::find;

    #[test]
    fn the_cause_is_this_mounts_first_error_and_not_what_followed() {
        let log = "<2>[1.0] EXT4-fs error (device loop1): of an earlier mount\n\
                   <6>[2.0] EXT4-fs (loop1): mounted filesystem with ordered data mode\n\
                   <2>[3.0] EXT4-fs error (device loop10): of another device\n\
                   <10>[3.5] EXT4-fs error (device loop1): from a process\n\
                   <2>[4.0][ T12] EXT4-fs error (device loop1): bad \x1b[2J block\n\
                   <2>[4.1] EXT4-fs (loop1): Remounting filesystem read-only\n\
                   <2>[5.0] EXT4-fs error (device loop1): a consequence\n";
        let expected = r"EXT4-fs error (device loop1): bad \033[2J block";
        assert_eq!(find(log, "sda loop1").as_deref(), Some(expected));
        assert_eq!(find(log, "loop2"), None);
    }
}
