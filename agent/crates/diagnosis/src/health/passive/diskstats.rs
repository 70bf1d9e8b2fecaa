//! Reads the statistics of block devices. The kernel's `Documentation/block/stat.rst` describes their columns.

use std::time::Duration;

use mountscope_bpf::kernel::Counts;
use mountscope_model::table::Dev;

/// The first of the four columns for reads, and for writes: requests, merges, sectors and milliseconds.
const READS_AND_WRITES: [usize; 2] = [0, 4];
const IN_FLIGHT: usize = 8;
const DISCARDS: usize = 11;
const FLUSHES: usize = 15;
const SECTOR_BYTES: u64 = 512;

pub struct Columns([u64; FLUSHES + 1]);

impl Columns {
    pub fn parse(text: &str) -> Option<Self> {
        let mut columns = [0; FLUSHES + 1];
        let mut words = text.split_ascii_whitespace();
        for (index, column) in columns.iter_mut().enumerate() {
            *column = words.next().or((index > IN_FLIGHT).then_some("0"))?.parse().ok()?;
        }
        Some(Self(columns))
    }

    pub fn in_flight(&self) -> u64 {
        self.0[IN_FLIGHT]
    }

    /// A discard may take long on a healthy disk, and a flush is counted with the write that has asked for it.
    pub fn counts(&self) -> Counts {
        let sum = |column: usize| {
            READS_AND_WRITES.iter().map(|first| self.0[first + column]).sum::<u64>()
        };
        Counts {
            completed: sum(0) + self.0[DISCARDS] + self.0[FLUSHES],
            operations: sum(0),
            bytes: sum(2) * SECTOR_BYTES,
            time: Duration::from_millis(sum(3)),
        }
    }
}

/// One line of /proc/diskstats. Most disks are idle, so their columns are parsed only on request.
pub struct DiskStats<'a> {
    pub dev: Dev,
    pub name: &'a str,
    columns: &'a str,
}

impl DiskStats<'_> {
    pub fn is_busy(&self) -> bool {
        self.columns.split(' ').nth(IN_FLIGHT) != Some("0")
    }

    pub fn counts(&self) -> Option<Counts> {
        Columns::parse(self.columns).map(|columns| columns.counts())
    }
}

pub fn in_diskstats(text: &str) -> impl Iterator<Item = DiskStats<'_>> {
    text.lines().filter_map(|line| {
        let (major, rest) = line.trim_start().split_once(' ')?;
        let (minor, rest) = rest.trim_start().split_once(' ')?;
        let (name, columns) = rest.split_once(' ')?;
        Some(DiskStats {
            dev: Dev { major: major.parse().ok()?, minor: minor.parse().ok()? },
            name,
            columns,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::{Counts, Duration, in_diskstats};

    #[test]
    fn only_reads_and_writes_are_timed() {
        let text = "   8      16 sdb 10 1 80 30 5 2 40 70 2 90 100 3 0 999 5000 4 60\n \
                    7 0 loop0 0 0 0 0 0 0 0 0 0 0 0\n";
        let disks: Vec<_> =
            in_diskstats(text).map(|disk| (disk.name, disk.is_busy(), disk.counts())).collect();
        let counts = Counts {
            completed: 22,
            operations: 15,
            bytes: 120 * 512,
            time: Duration::from_millis(100),
        };
        assert_eq!(disks, [("sdb", true, Some(counts)), ("loop0", false, Some(Counts::default()))]);
    }
}
