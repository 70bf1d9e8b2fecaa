//! Follows the symlinks in a path, without ever entering a filesystem that may hang.
//!
//! A mount's target has no symlink in it, so the table leads to the last mount point on the path without
//! any lookup. Only the names below that are looked up, and only if that mount is healthy.

use std::collections::VecDeque;

use super::vantage::Vantage;
use crate::{
    event::{Health, Text},
    health::{Patient, Prober, Terms},
    table::{Dev, path},
    worker::{
        Pool,
        findings::{Lookup, Place},
        protocol::LookUp,
    },
};

/// The kernel has the same limit.
const MOST_LINKS: usize = 40;

pub enum Found {
    /// If it is a block device, this has its number.
    Exists(Option<Dev>),
    Missing,
    /// The rest of the path was not looked up, for this reason.
    Unknown(String),
}

pub struct Resolver<'a> {
    pub vantage: &'a Vantage,
    pub prober: &'a Prober,
    pub workers: &'a Pool,
    pub terms: Terms,
}

impl Resolver<'_> {
    /// Gives the path that `written` leads to, as far as that could be found out, and what is there.
    pub async fn resolve(&self, written: &Text) -> (Text, Found) {
        let (mut path, mut rest, mut links) = (written.clone(), VecDeque::<Text>::new(), 0);
        loop {
            // `..` can be taken by its text only once all before it is known to have no symlink.
            while let Some(name) = rest.pop_front_if(|name| **name != *b"..") {
                path = path::join(&path, [&*name]);
            }
            match self.step(&path).await {
                Ok(Found::Exists(_)) if rest.pop_front().is_some() => {
                    path = Text::copy(path::parent(&path).unwrap_or(b"/"));
                }
                Ok(found) => return (path, found),
                Err(_) if links == MOST_LINKS => {
                    return (
                        path,
                        Found::Unknown("its symlinks lead round in a circle".to_owned()),
                    );
                }
                Err(Symlink { directory, link, after }) => {
                    path = if link.starts_with(b"/") { "/".into() } else { directory };
                    rest =
                        path::components(&link).map(Text::copy).chain(after).chain(rest).collect();
                    links += 1;
                }
            }
        }
    }

    /// Looks up the names of `path` that are below its last mount point.
    async fn step(&self, path: &Text) -> Result<Found, Symlink> {
        let patients = self.vantage.look(|table| {
            Some(Patient::with_those_above(table.containing(path)?, table, self.vantage.thread()))
        });
        let Some(mut patients) = patients else {
            return Ok(Found::Unknown("no mount in the table contains it".to_owned()));
        };
        let mount = patients[0].mount.clone();
        let below = path::below(path, &mount.target).unwrap_or_default();
        let names: Vec<Text> = path::components(below).map(Text::copy).collect();
        if names.is_empty() {
            return Ok(Found::Exists(None));
        }
        // Whether it is full does not matter here.
        patients[0].is_writable = false;
        let verdicts = self.prober.examine(&patients, self.terms).await;
        let is_unsafe = |(patient, verdict): &(&Patient, &crate::health::Verdict)| {
            verdict.health == Health::Stalled
                || patient.mount.is_served() && !verdict.is_safe_to_enter()
        };
        if let Some((patient, verdict)) = patients.iter().zip(&verdicts).find(is_unsafe) {
            let (target, health) = (&patient.mount.target, verdict.health);
            return Ok(Found::Unknown(format!(
                "it leads through {target}, whose health is {health}"
            )));
        }
        let job = LookUp { place: Place::of(&mount, self.vantage.thread()), names: names.clone() };
        match self.workers.run_until(job, self.terms.deadline).await {
            Ok(Lookup::Exists(device)) => Ok(Found::Exists(device)),
            Ok(Lookup::Missing) => Ok(Found::Missing),
            Ok(Lookup::Symlink { index, link }) => Err(Symlink {
                directory: path::join(&mount.target, names.iter().take(index).map(|name| &**name)),
                after: names.into_iter().skip(index + 1).collect(),
                link,
            }),
            Err(error) => Ok(Found::Unknown(error.to_string())),
        }
    }
}

/// A symlink that was met on a path.
struct Symlink {
    directory: Text,
    link: Text,
    /// The names of the path that come after it.
    after: Vec<Text>,
}
