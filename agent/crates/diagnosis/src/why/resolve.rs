//! Follows the symlinks in a path, without ever entering a filesystem that may hang.
//!
//! A mount's target has no symlink in it, so the table leads to the last mount point on the path without
//! any lookup. Only the names below that are looked up, and only if that mount is healthy.

use mountscope_model::{
    event::{FindingKind, Health, Text},
    table::Dev,
};
use mountscope_worker::{
    Pool,
    findings::{Lookup, Place},
    protocol::LookUp,
};

use super::{
    links::{Symlink, Walk, names_below},
    namespace::MountNamespace,
};
use crate::health::{CheckOptions, FilesystemToCheck, HealthChecker, Verdict};

pub enum Existence {
    /// If it is a block device, this has its number.
    Exists(Option<Dev>),
    Missing,
    /// The rest of the path was not looked up, for this reason.
    Unknown(String),
}

pub struct Resolver<'a> {
    pub namespace: &'a MountNamespace,
    pub checker: &'a HealthChecker,
    pub workers: &'a Pool,
    pub options: CheckOptions,
}

impl Resolver<'_> {
    /// Gives the path that `written` leads to, as far as that could be found out, and what is there.
    pub async fn resolve(&self, written: &Text) -> (Text, Existence) {
        let mut walk = Walk::along(written);
        loop {
            match self.step(&walk.path).await {
                Ok(Existence::Exists(_)) if !walk.is_at_end() => walk.step_up(),
                Ok(found) => return (walk.path, found),
                Err(symlink) => {
                    if let Err(error) = walk.follow(symlink) {
                        return (walk.path, Existence::Unknown(error.to_string()));
                    }
                }
            }
        }
    }

    /// Looks up the names of `path` that are below its last mount point.
    async fn step(&self, path: &Text) -> Result<Existence, Symlink> {
        let filesystems = self.namespace.with_table(|table| {
            Some(FilesystemToCheck::with_those_above(
                table.containing(path)?,
                table,
                self.namespace.thread(),
            ))
        });
        let Some(mut filesystems) = filesystems else {
            return Ok(Existence::Unknown("no mount in the table contains it".to_owned()));
        };
        let mount = filesystems[0].mount.clone();
        let names = names_below(path, &mount.target);
        if names.is_empty() {
            return Ok(Existence::Exists(None));
        }
        // Whether it is full does not matter here.
        filesystems[0].is_writable = false;
        let verdicts = self.checker.examine(&filesystems, self.options).await;
        if let Some(reason) = obstacle_to_lookup(&filesystems, &verdicts) {
            return Ok(Existence::Unknown(reason));
        }
        let job =
            LookUp { place: Place::of(&mount, self.namespace.thread()), names: names.clone() };
        match self.workers.run_until(job, self.options.deadline).await {
            Ok(Lookup::Exists(device)) => Ok(Existence::Exists(device)),
            Ok(Lookup::Missing) => Ok(Existence::Missing),
            Ok(Lookup::Symlink { index, link }) => {
                Err(Symlink::among(&mount.target, &names, index, link))
            }
            Err(error) => Ok(Existence::Unknown(error.to_string())),
        }
    }
}

/// Why a lookup that leads through these filesystems could hang, if it could.
fn obstacle_to_lookup(filesystems: &[FilesystemToCheck], verdicts: &[Verdict]) -> Option<String> {
    let (filesystem, verdict) =
        filesystems.iter().zip(verdicts).find(|(filesystem, verdict)| {
            verdict.health() == Health::Faulty(FindingKind::Stalled)
                || filesystem.mount.is_remote() && !verdict.is_safe_to_enter()
        })?;
    Some(format!(
        "it leads through {}, whose health is {}",
        filesystem.mount.target,
        verdict.health()
    ))
}

#[cfg(test)]
mod tests {
    use super::{FilesystemToCheck, obstacle_to_lookup};
    use crate::fixtures::{entry, table, verdict};

    #[test]
    fn no_name_is_looked_up_through_a_filesystem_that_may_hang() {
        let table = table(&[
            "2 1 0:50 / /nfs rw - nfs4 server:/export rw",
            "3 2 8:16 / /nfs/disk rw - ext4 /dev/sdb rw",
        ]);
        let filesystems = FilesystemToCheck::with_those_above(&entry(&table, 3), &table, None);
        #[rustfmt::skip]
        let cases = [
            ("ok", "ok", None),
            ("unknown", "full", None),
            ("failed", "ok", None),
            ("stalled", "ok", Some("it leads through /nfs/disk, whose health is stalled")),
            ("unknown", "unresponsive", Some("it leads through /nfs, whose health is unresponsive")),
            ("ok", "unknown", Some("it leads through /nfs, whose health is unknown")),
        ];
        for (disk, nfs, expected) in cases {
            let obstacle = obstacle_to_lookup(&filesystems, &[verdict(disk), verdict(nfs)]);
            assert_eq!(obstacle.as_deref(), expected, "{disk} under {nfs}");
        }
    }
}
