//! Follows what ext4, XFS and btrfs say in the kernel's log. Their structs show that one has failed, but not why.
//! And XFS and btrfs go on working after they have met damage, which they record nowhere else.

use std::{collections::VecDeque, ops::RangeInclusive, time::Duration};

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
const EXT4_READ_ONLY: &str = "Remounting filesystem read-only";
/// What they log when they give up.
const GAVE_UP: [&str; 5] =
    [EXT4_READ_ONLY, "shut down", "Shutting down", "forced readonly", "shutdown"];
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
/// An error that is followed by a longer pause is one that the filesystem has survived.
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// The priority `KERN_ERR`. Graver lines have lower numbers.
const ERROR: u8 = 3;
/// The priority `KERN_WARNING`.
const WARNING: u8 = 4;
const MAX_BYTES: usize = 300;
const MAX_LATEST: usize = 256;
/// After the lines that were there at the start, no more than this many are read at a time.
const MAX_AT_ONCE: usize = 2000;

/// Some kernels, such as Debian's 6.1, log again that ext4 gives up whenever a write meets its aborted journal. But
/// they log the abort itself only once in each mount, which tells a new failure from such a repeat.
#[derive(Default, Eq, PartialEq)]
enum Journal {
    #[default]
    NotAborted,
    /// The filesystem has not given up since the abort.
    JustAborted,
    AbortedEarlier,
}

struct Line {
    time: Duration,
    priority: u8,
    text: String,
}

/// What the filesystem on one device has logged since it was mounted.
#[derive(Default)]
struct DeviceLog {
    /// Its latest lines, since it last gave up.
    recent: VecDeque<Line>,
    /// Why it gave up.
    failure: Option<String>,
    journal: Journal,
    damage: Option<String>,
}

impl DeviceLog {
    fn first_error(&self) -> Option<&String> {
        self.recent.iter().find(|line| line.priority <= ERROR).map(|line| &line.text)
    }

    /// Keeps only the lines after the latest pause. ext4 turns read-only right after an error, however long its
    /// device makes that take.
    fn forget_survived_errors(&mut self) {
        let follows_pause = |index: &usize| {
            let (before, line) = (&self.recent[index - 1], &self.recent[*index]);
            line.time.saturating_sub(before.time) > MAX_PAUSE && !line.text.contains(EXT4_READ_ONLY)
        };
        let start = (1..self.recent.len()).rfind(follows_pause).unwrap_or(0);
        self.recent.drain(..start);
    }
}

#[derive(Default)]
pub struct FilesystemLogs {
    /// This is opened when it is first needed, and is `Some(None)` if that has failed.
    log: Option<Option<KernelLog>>,
    /// By the kernel's name for the device.
    devices: HashMap<String, DeviceLog>,
    have_news: HashSet<String>,
    /// The latest lines of any origin that may say why a mount has failed, each with its time and its priority.
    latest: VecDeque<(Duration, u8, String)>,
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

    /// The warnings and errors of a period, on the log's own clock, that name the device. Of a filesystem without one,
    /// they are those that begin with its type. The gravest comes first.
    pub fn between(
        &self,
        period: RangeInclusive<Duration>,
        device: Option<&str>,
        fstype: Option<&str>,
    ) -> Vec<String> {
        let family = fstype
            .and_then(|fstype| fstype.split('.').next())
            .map(|name| name.trim_end_matches(char::is_numeric));
        let is_its_own = |text: &str| {
            let mut words = text.split(|letter: char| !letter.is_alphanumeric() && letter != '-');
            let has_type = family.is_some_and(|family| {
                text.split(':').next().is_some_and(|origin| {
                    origin.to_lowercase().trim_start_matches("lib").starts_with(family)
                })
            });
            // A line with no device in brackets, such as one on an unknown option, can be of any mount of its type.
            device.is_some_and(|device| words.any(|word| word == device))
                || has_type && !text.split(':').next().unwrap_or_default().contains('(')
        };
        let mut lines: Vec<_> = self
            .latest
            .iter()
            .filter(|(time, _, text)| period.contains(time) && is_its_own(text))
            .collect();
        lines.sort_by_key(|(_, priority, _)| *priority > ERROR);
        lines.into_iter().map(|(.., text)| text.clone()).collect()
    }

    fn take_in(&mut self, record: &str) {
        let Some((time, priority, text)) = parse(record) else { return };
        let line = || Text::from(text[..text.floor_char_boundary(MAX_BYTES)].trim()).to_string();
        // XFS dumps a damaged block, which is left out.
        if priority <= WARNING && !text.starts_with("00000") {
            self.latest.drain(..self.latest.len().saturating_sub(MAX_LATEST - 1));
            self.latest.push_back((time, priority, line()));
        }
        // The journal's name is that of its device, with a hyphen and the number of its inode.
        if let Some(journal) = text.strip_prefix("Aborting journal on device ")
            && let Some((device, _)) = journal.rsplit_once('-')
        {
            self.devices.entry(device.to_owned()).or_default().journal = Journal::JustAborted;
        }
        let Some(device) = device_of(text) else { return };
        let says = |words: &[&str]| words.iter().any(|word| text.contains(word));
        self.have_news.insert(device.to_owned());
        if says(&MOUNTED) {
            self.devices.remove(device);
            return;
        }
        let log = self.devices.entry(device.to_owned()).or_default();
        if says(&DAMAGED) {
            log.damage.get_or_insert_with(line);
        }
        if log.recent.len() == NEARBY {
            log.recent.pop_front();
        }
        log.recent.push_back(Line { time, priority, text: line() });
        // ext4 logs no mount at all while the node makes many, so a new failure may be all that shows of one.
        if says(&GAVE_UP) && (log.failure.is_none() || text.starts_with("EXT4-fs")) {
            let is_repeat = log.journal == Journal::AbortedEarlier && text.contains(EXT4_READ_ONLY);
            if !is_repeat {
                log.forget_survived_errors();
                log.failure = Some(log.first_error().cloned().unwrap_or_else(line));
            }
            if log.journal == Journal::JustAborted {
                log.journal = Journal::AbortedEarlier;
            }
            log.recent.clear();
        }
    }
}

/// Gives the time, the priority and the text of a record. Any process with access to /dev/kmsg can write to the log,
/// but its records get a priority above 7, and are left out.
fn parse(record: &str) -> Option<(Duration, u8, &str)> {
    let (header, text) = record.lines().next()?.split_once(';')?;
    let mut fields = header.split(',');
    let priority = fields.next()?.parse().ok().filter(|priority| *priority < 8)?;
    Some((Duration::from_micros(fields.nth(1)?.parse().ok()?), priority, text))
}

/// The device in a filesystem's line, which begins as `EXT4-fs (sda1):` or `BTRFS: error (device sda1 state A)` do.
fn device_of(text: &str) -> Option<&str> {
    FILESYSTEMS.iter().find(|name| text.starts_with(*name))?;
    let (_, subject) = text.split_once('(')?;
    subject.strip_prefix("device ").unwrap_or(subject).split([' ', ':', ')']).next()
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
    fn an_error_that_was_survived_is_not_the_cause_of_a_later_failure() {
        let survived = "2,1,1000000,-;EXT4-fs error (device sdb): survived\n";
        let error = "2,2,9000000,-;EXT4-fs error (device sdb): fatal\n";
        // A slow device can keep ext4 for long between its error and its giving up.
        let read_only = "2,3,40000000,-;EXT4-fs (sdb): Remounting filesystem read-only\n";
        let shutdown = "1,2,9000000,-;EXT4-fs (sdb): shut down requested (2)\n";
        let cause = |records: &[&str]| logs(records).cause("sdb").unwrap().clone();
        assert_eq!(cause(&[survived, shutdown]), "EXT4-fs (sdb): shut down requested (2)");
        assert_eq!(cause(&[survived, error, read_only]), "EXT4-fs error (device sdb): fatal");
    }

    #[test]
    fn a_write_that_meets_an_aborted_journal_is_not_the_cause() {
        let first = [
            "2,1,1000000,-;EXT4-fs error (device dm-1): the first\n",
            "3,2,1000100,-;Aborting journal on device dm-1-8.\n",
            "2,3,1000200,-;EXT4-fs (dm-1): Remounting filesystem read-only\n",
            "2,4,5000000,-;EXT4-fs error (device dm-1): Detected aborted journal\n",
            "2,5,5000100,-;EXT4-fs (dm-1): Remounting filesystem read-only\n",
        ];
        let later = [
            "2,6,9000000,-;EXT4-fs error (device dm-1): of a later mount\n",
            "3,7,9000100,-;Aborting journal on device dm-1-8.\n",
            "2,8,9000200,-;EXT4-fs (dm-1): Remounting filesystem read-only\n",
        ];
        let cause = |records: &[&str]| logs(records).cause("dm-1").unwrap().clone();
        assert_eq!(cause(&first), "EXT4-fs error (device dm-1): the first");
        assert_eq!(
            cause(&[&first[..], &later].concat()),
            "EXT4-fs error (device dm-1): of a later mount"
        );
    }

    #[test]
    fn the_words_for_a_failed_mount_are_those_of_its_time_and_its_device() {
        let logs = logs(&[
            "3,1,1000000,-;XFS (sdb): of an earlier time\n",
            "4,2,5000000,-;XFS (sdb): a warning\n",
            "1,3,5000001,-;XFS (sdb): an error\n",
            "1,4,5000002,-;XFS (sdb1): of another device\n",
            "11,5,5000003,-;XFS (sdb): from a process\n",
            "3,6,5000004,-;overlayfs: missing 'lowerdir'\n",
        ]);
        let period = || std::time::Duration::from_secs(4)..=std::time::Duration::from_secs(6);
        assert_eq!(
            logs.between(period(), Some("sdb"), Some("xfs")),
            ["XFS (sdb): an error", "XFS (sdb): a warning"]
        );
        assert_eq!(
            logs.between(period(), None, Some("overlay")),
            ["overlayfs: missing 'lowerdir'"]
        );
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
