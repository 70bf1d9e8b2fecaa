//! Follows what ext4, XFS and btrfs say in the kernel's log. Their structs show that one has failed, but not why.
//! And XFS and btrfs go on working after they have met damage, which they record nowhere else.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use mountscope_model::event::Text;
use mountscope_sys::kernel_log::KernelLog;

const FILESYSTEMS: [&str; 3] = ["EXT4-fs", "XFS", "BTRFS"];
/// What they log when they are mounted. Lines before that are of an earlier mount.
const MOUNTED: [&str; 5] = [
    "mounted filesystem",
    "Mounting V",
    "first mount of",
    "checksum algorithm",
    "has skinny extents",
];
/// What they log when they give up.
const GAVE_UP: [&str; 5] = [
    "Remounting filesystem read-only",
    "shut down",
    "Shutting down",
    "forced readonly",
    "shutdown",
];
/// What XFS and btrfs log when they read something that is not as they wrote it.
const DAMAGED: [&str; 10] = [
    "Metadata corruption",
    "Metadata CRC error",
    "Corruption detected",
    "metadata I/O error",
    "csum failed",
    "checksum verify failed",
    "corrupt leaf",
    "corrupt node",
    "bad tree block",
    "parent transid verify failed",
];
/// The error that made a filesystem give up is among this many of its lines up to that one.
const NEARBY: usize = 4;
/// The priority `KERN_ERR`. Graver lines have lower numbers.
const ERROR: u8 = 3;
const MAX_BYTES: usize = 300;
/// After the lines that were there at the start, no more than this many are read at a time.
const MAX_AT_ONCE: usize = 2000;

/// What the filesystem on one device has logged since it was mounted.
#[derive(Default)]
struct DeviceLog {
    /// Its latest lines with their priorities, since it last gave up.
    recent: VecDeque<(u8, String)>,
    /// Why it gave up.
    failure: Option<String>,
    damage: Option<String>,
}

impl DeviceLog {
    fn first_error(&self) -> Option<&String> {
        self.recent.iter().find(|(priority, _)| *priority <= ERROR).map(|(_, text)| text)
    }
}

#[derive(Default)]
pub struct FilesystemLogs {
    /// This is opened when it is first needed, and is `Some(None)` if that has failed.
    log: Option<Option<KernelLog>>,
    /// By the kernel's name for the device.
    devices: HashMap<String, DeviceLog>,
    have_news: HashSet<String>,
}

impl FilesystemLogs {
    /// Reads what has been logged since the last time.
    pub fn catch_up(&mut self) {
        let limit = if self.log.is_some() { MAX_AT_ONCE } else { usize::MAX };
        let Some(mut log) = self.log.get_or_insert_with(|| KernelLog::open().ok()).take() else {
            return;
        };
        for record in std::iter::from_fn(|| log.next_record()).take(limit) {
            self.take_in(&record);
        }
        self.log = Some(Some(log));
    }

    /// The devices of which something has been logged since the previous call, if the log is being followed.
    pub fn take_news(&mut self) -> HashSet<String> {
        if self.log.is_some() {
            self.catch_up();
        }
        std::mem::take(&mut self.have_news)
    }

    /// The line that best says why the filesystem on this device has failed.
    pub fn cause(&self, device: &str) -> Option<&String> {
        self.devices.get(device)?.failure.as_ref().or_else(|| self.error(device))
    }

    /// A recent error that has not made it give up.
    pub fn error(&self, device: &str) -> Option<&String> {
        self.devices.get(device)?.first_error()
    }

    pub fn damage(&self, device: &str) -> Option<&String> {
        self.devices.get(device)?.damage.as_ref()
    }

    fn take_in(&mut self, record: &str) {
        let Some((priority, device, text)) = parse(record) else { return };
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        self.have_news.insert(device.to_owned());
        if says(&MOUNTED) {
            self.devices.remove(device);
            return;
        }
        let log = self.devices.entry(device.to_owned()).or_default();
        let line = Text::from(&text[..text.floor_char_boundary(MAX_BYTES)]).to_string();
        if says(&DAMAGED) {
            log.damage.get_or_insert_with(|| line.clone());
        }
        if log.recent.len() == NEARBY {
            log.recent.pop_front();
        }
        log.recent.push_back((priority, line.clone()));
        // ext4 gives up only once in each mount, and logs no mount at all while the node makes many.
        if says(&GAVE_UP) && (log.failure.is_none() || text.starts_with("EXT4-fs")) {
            log.failure = Some(log.first_error().cloned().unwrap_or(line));
            log.recent.clear();
        }
    }
}

/// Gives the priority, the device and the text of a filesystem's record. Its text begins as `EXT4-fs (sda1):` or
/// `BTRFS: error (device sda1 state A)` do. Any process with access to /dev/kmsg can write to the log, but its
/// records get a priority above 7, and are left out.
fn parse(record: &str) -> Option<(u8, &str, &str)> {
    let (header, text) = record.lines().next()?.split_once(';')?;
    let priority = header.split(',').next()?.parse().ok().filter(|priority| *priority < 8)?;
    FILESYSTEMS.iter().find(|name| text.starts_with(*name))?;
    let (_, subject) = text.split_once('(')?;
    let device =
        subject.strip_prefix("device ").unwrap_or(subject).split([' ', ':', ')']).next()?;
    Some((priority, device, text.trim()))
}

#[cfg(test)]
mod tests {
    use super::FilesystemLogs;

    fn logs(records: &[&str]) -> FilesystemLogs {
        let mut logs = FilesystemLogs::default();
        records.iter().for_each(|record| logs.take_in(record));
        logs
    }

    #[test]
    fn the_cause_is_the_error_before_this_mount_gave_up() {
        let logs = logs(&[
            "2,1,1,-;EXT4-fs error (device loop1): of an earlier mount\n",
            "6,2,2,-;EXT4-fs (loop1): mounted filesystem with ordered data mode\n",
            "2,3,3,-;EXT4-fs error (device loop10): of another device\n",
            "10,4,3,-;EXT4-fs error (device loop1): from a process\n",
            "2,5,4,-,caller=T12;EXT4-fs error (device loop1): bad \x1b[2J block\n SUBSYSTEM=block\n",
            "2,6,4,-;EXT4-fs (loop1): Remounting filesystem read-only\n",
            "2,7,5,-;EXT4-fs error (device loop1): a consequence\n",
        ]);
        assert_eq!(
            logs.cause("loop1").unwrap(),
            r"EXT4-fs error (device loop1): bad \033[2J block"
        );
        assert_eq!(logs.cause("loop2"), None);
    }

    #[test]
    fn an_ext4_that_gives_up_again_has_been_mounted_again() {
        let logs = logs(&[
            "2,1,1,-;EXT4-fs error (device loop1): of an earlier mount\n",
            "2,2,1,-;EXT4-fs (loop1): Remounting filesystem read-only\n",
            "1,3,9,-;EXT4-fs (loop1): shut down requested (2)\n",
        ]);
        assert_eq!(logs.cause("loop1").unwrap(), "EXT4-fs (loop1): shut down requested (2)");
        assert_eq!(logs.error("loop1"), None);
    }

    #[test]
    fn damage_counts_from_the_latest_mount_on() {
        let crc = "1,1,1,-;XFS (sdb): Metadata CRC error detected at xfs_dir3_block_read_verify\n";
        let mounted = "5,1,1,-;XFS (sdb): Mounting V5 Filesystem\n";
        #[rustfmt::skip]
        let cases: &[(&[&str], bool)] = &[
            (&[mounted, crc], true),
            (&[crc, mounted], false),
            (&["4,1,1,-;BTRFS warning (device sdb): csum failed root 5 ino 257\n"], true),
            (&["4,1,1,-;XFS (sdb): Torn write (CRC failure) detected at log block 0x2\n"], false),
            (&["6,1,1,-;a program named \"(sdb) csum failed\" has crashed\n"], false),
        ];
        for (records, is_damaged) in cases {
            assert_eq!(logs(records).damage("sdb").is_some(), *is_damaged, "{records:?}");
        }
    }
}
