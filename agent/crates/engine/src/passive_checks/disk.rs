//! Tells from sysfs whether a block device is there, and whether it gets its work done.

use std::{fs::File, io, os::unix::fs::FileExt, time::Duration};

use mountscope_model::table::Dev;
use mountscope_sys::{clock::Monotonic, sysfs};

/// A request that finished between two looks proves progress only if they are at most this far apart.
const RECENT: Duration = Duration::from_millis(1500);

#[derive(Debug, Eq, PartialEq)]
pub enum Progress {
    /// It is idle, or has just finished something.
    Fine,
    /// Requests wait, and none has been seen to finish for this long.
    NoneFor(Duration),
    /// The device mapper has suspended it. The text is its name there.
    Suspended(String),
    Gone,
    /// sysfs cannot be read.
    Unknown,
}

pub struct Disk {
    /// The kernel's name for it, such as `sda1`.
    pub name: String,
    /// When it was last looked at.
    pub seen: Monotonic,
    dev: Dev,
    files: Option<Files>,
    /// How many requests it had finished at the last look.
    finished: Option<u64>,
    /// Since when requests have been waiting without any being finished.
    waiting_since: Option<Monotonic>,
}

/// These stay open, because opening them costs several times as much as reading them.
struct Files {
    stat: File,
    size: File,
    /// Only a device of the device mapper has this.
    suspended: Option<File>,
}

impl Disk {
    pub fn new(dev: Dev) -> Self {
        let name = format!("block/{dev}");
        Self { name, seen: Monotonic::ZERO, dev, files: None, finished: None, waiting_since: None }
    }

    pub fn look(&mut self, now: Monotonic) -> Progress {
        let is_recent = now - std::mem::replace(&mut self.seen, now) <= RECENT;
        // A file fails once its device has been removed. A new device may have its number by now.
        let read = self.read().or_else(|_| self.open().and_then(|()| self.read()));
        let (stat, is_empty, is_suspended) = match read {
            Ok(read) => read,
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_sysfs_there() => {
                return Progress::Gone;
            }
            Err(_) => return Progress::Unknown,
        };
        let Some((finished, in_flight)) = parse(&stat) else { return Progress::Unknown };
        let progress = self.compare(finished, in_flight, is_recent, now);
        if is_suspended {
            let name = sysfs::line(&format!("dev/block/{}/dm/name", self.dev));
            return Progress::Suspended(name.unwrap_or_else(|_| self.name.clone()));
        }
        // A network block device that has been disconnected stays, with a size of zero.
        if is_empty { Progress::Gone } else { progress }
    }

    /// For how long requests had been waiting in vain at the last look.
    pub fn stuck_for(&self, now: Monotonic) -> Option<Duration> {
        self.waiting_since.map(|since| now - since)
    }

    fn compare(
        &mut self,
        finished: u64,
        in_flight: u64,
        is_recent: bool,
        now: Monotonic,
    ) -> Progress {
        let before = self.finished.replace(finished);
        let since = self.waiting_since.filter(|_| before == Some(finished)).unwrap_or(now);
        self.waiting_since = (in_flight > 0).then_some(since);
        let has_just_finished = is_recent && before.is_some_and(|before| before != finished);
        if in_flight == 0 || has_just_finished {
            Progress::Fine
        } else {
            Progress::NoneFor(now - since)
        }
    }

    fn open(&mut self) -> io::Result<()> {
        let directory = format!("dev/block/{}", self.dev);
        let file = |name: &str| sysfs::file(&format!("{directory}/{name}"));
        let suspended = file("dm/suspended").ok();
        self.files = Some(Files { stat: file("stat")?, size: file("size")?, suspended });
        self.name = sysfs::link_name(&directory)?;
        Ok(())
    }

    /// Gives the line of statistics, whether the size is zero, and whether the device is suspended.
    fn read(&self) -> io::Result<(String, bool, bool)> {
        let line = |file: &File| {
            let mut bytes = [0; 512];
            let length = file.read_at(&mut bytes, 0)?;
            io::Result::Ok(String::from_utf8_lossy(bytes[..length].trim_ascii()).into_owned())
        };
        let files = self.files.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let is_suspended =
            files.suspended.as_ref().map(line).transpose()?.is_some_and(|flag| flag == "1");
        Ok((line(&files.stat)?, line(&files.size)? == "0", is_suspended))
    }
}

fn is_sysfs_there() -> bool {
    sysfs::file("dev/block").is_ok()
}

/// Gives how many requests have finished, and how many are in flight. The columns are described in the
/// kernel's `Documentation/block/stat.rst`.
fn parse(stat: &str) -> Option<(u64, u64)> {
    const READS_WRITES_DISCARDS_FLUSHES: [usize; 4] = [0, 4, 11, 15];
    const IN_FLIGHT: usize = 8;
    let columns: Vec<u64> =
        stat.split_whitespace().map(str::parse).collect::<Result<_, _>>().ok()?;
    let finished =
        READS_WRITES_DISCARDS_FLUSHES.iter().filter_map(|index| columns.get(*index)).sum();
    Some((finished, *columns.get(IN_FLIGHT)?))
}

#[cfg(test)]
mod tests {
    use super::{Dev, Disk, Duration, Monotonic, Progress};

    #[test]
    fn a_stall_lasts_from_the_last_finished_request_and_needs_one_that_waits() {
        let at = |seconds| Monotonic::ZERO + Duration::from_secs(seconds);
        let mut disk = Disk::new(Dev::default());
        let looks = [(5, 2), (5, 2), (6, 9), (6, 9), (6, 9), (6, 0), (6, 1)];
        let found: Vec<Progress> = (0..)
            .zip(looks)
            .map(|(now, (finished, in_flight))| disk.compare(finished, in_flight, true, at(now)))
            .collect();
        let fine = || Progress::Fine;
        let none_for = |seconds| Progress::NoneFor(Duration::from_secs(seconds));
        let expected =
            [none_for(0), none_for(1), fine(), none_for(1), none_for(2), fine(), none_for(0)];
        assert_eq!(found, expected);
        assert_eq!(disk.compare(7, 1, false, at(99)), none_for(0), "long ago is no evidence");
    }
}
