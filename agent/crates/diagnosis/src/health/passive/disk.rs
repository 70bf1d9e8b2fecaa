//! Tells from sysfs whether a block device is there, and whether it gets its work done.

use std::{io, time::Duration};

use mountscope_model::{event::Text, table::Dev};
use mountscope_sys::{clock::Monotonic, sysfs};

use super::diskstats::Columns;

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
    /// How many requests it had finished at the last look.
    finished: Option<u64>,
    /// Since when requests have been waiting without any being finished.
    waiting_since: Option<Monotonic>,
}

impl Disk {
    pub fn new(dev: Dev) -> Self {
        let name = format!("block/{dev}");
        Self { name, seen: Monotonic::ZERO, dev, finished: None, waiting_since: None }
    }

    pub fn look(&mut self, now: Monotonic) -> Progress {
        let is_recent = now - std::mem::replace(&mut self.seen, now) <= RECENT;
        let (stat, is_empty, is_suspended) = match self.read() {
            Ok(read) => read,
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_sysfs_there() => {
                return Progress::Gone;
            }
            Err(_) => return Progress::Unknown,
        };
        let Some(columns) = Columns::parse(&stat) else { return Progress::Unknown };
        let progress =
            self.compare(columns.counts().completed, columns.in_flight(), is_recent, now);
        if is_suspended {
            let name = sysfs::line(&format!("dev/block/{}/dm/name", self.dev));
            return Progress::Suspended(name.unwrap_or_else(|_| self.name.clone()));
        }
        // A network block device that has been disconnected stays, with a size of zero.
        if is_empty { Progress::Gone } else { progress }
    }

    /// Its node. A loop device that goes with its last mount may be another file's a moment later, so for one of
    /// those this is its file, if the filesystem is the whole of that.
    pub fn lasting_path(&self) -> Option<Text> {
        let of_loop = |name: &str| {
            sysfs::read(&format!("dev/block/{}/loop/{name}", self.dev)).unwrap_or_default()
        };
        if of_loop("autoclear") != b"1\n" {
            return Some(format!("/dev/{}", self.name).into());
        }
        let file = of_loop("backing_file");
        let file = file.strip_suffix(b"\n").filter(|file| !file.ends_with(b" (deleted)"))?;
        (of_loop("offset") == b"0\n").then(|| Text::copy(file))
    }

    /// Since when requests had been waiting in vain at the last look.
    pub fn waiting_since(&self) -> Option<Monotonic> {
        self.waiting_since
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

    /// Gives the line of statistics, whether the size is zero, and whether the device is suspended. No file is
    /// kept open, since a node can have more disks than a command may open files.
    fn read(&mut self) -> io::Result<(String, bool, bool)> {
        let directory = format!("dev/block/{}", self.dev);
        let line = |name: &str| sysfs::line(&format!("{directory}/{name}"));
        // A new device may have the number of one that was removed.
        self.name = sysfs::link_name(&directory)?;
        let is_suspended = self.name.starts_with("dm-") && line("dm/suspended")? == "1";
        Ok((line("stat")?, line("size")? == "0", is_suspended))
    }
}

fn is_sysfs_there() -> bool {
    sysfs::file("dev/block").is_ok()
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
