//! One detector's open findings, by their subjects: the call, the path or the caller that each is about.

use std::{hash::Hash, time::Duration};

use foldhash::HashMap;
use mountscope_sys::clock::{Monotonic, Now};

use crate::findings::{Draft, Findings, Id};

/// A subject has one finding at a time.
pub struct Opened<Subject>(HashMap<Subject, (Id, Monotonic)>);

impl<Subject> Default for Opened<Subject> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<Subject: Eq + Hash> Opened<Subject> {
    pub fn is_open(&self, subject: &Subject) -> bool {
        self.0.contains_key(subject)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Opens a finding, unless its subject has one already. `describe` is called only if it has none.
    pub fn open(
        &mut self,
        subject: Subject,
        now: Now,
        findings: &mut Findings,
        describe: impl FnOnce() -> Draft,
    ) {
        if !self.is_open(&subject)
            && let Some(id) = findings.open(describe(), now)
        {
            self.0.insert(subject, (id, now.monotonic));
        }
    }

    pub fn amend(
        &self,
        subject: &Subject,
        findings: &mut Findings,
        change: impl FnOnce(&mut Draft),
    ) {
        if let Some((id, _)) = self.0.get(subject) {
            findings.amend(*id, change);
        }
    }

    /// Ends the finding of this subject, if it has one. `why` tells the operator why it is over.
    pub fn end(&mut self, subject: &Subject, now: Now, findings: &mut Findings, why: &'static str) {
        if let Some((id, _)) = self.0.remove(subject) {
            findings.end(id, why, now);
        }
    }

    /// Ends each finding for which `is_over` is true. That is given the subject, and for how long it has been open.
    pub fn end_if(
        &mut self,
        now: Now,
        findings: &mut Findings,
        why: &'static str,
        is_over: impl Fn(&Subject, Duration) -> bool,
    ) {
        for (_, (id, _)) in
            self.0.extract_if(|subject, (_, opened)| is_over(subject, now.monotonic - *opened))
        {
            findings.end(id, why, now);
        }
    }
}
