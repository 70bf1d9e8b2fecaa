//! Finds the best probes and the best source for the table by trying them, and records why each of the
//! others is off.

use clap::ValueEnum;
use mountscope_bpf::probes::{
    self, Functions, Mechanism, OptionalKind, ProbeError, Probes, calls::Describe,
};
use mountscope_model::{
    errors::one_line,
    event::{CallSource, TableSource},
    features::Features,
    table::Table,
};
use nix::errno::Errno;

use super::{Descendants, Options, ProbeFamily};
use crate::sources::{Fanotify, Hooks, Mountinfo, Source, SourceError};

/// Heavy churn can spoil the first load of the table, so it is tried again this many times.
const LOAD_RETRIES: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("cannot look at our own namespaces in /proc")]
    Procfs(#[from] std::io::Error),
    #[error("{name} cannot work here: {reason}. To get it, {remedy}")]
    Unavailable { name: String, reason: String, remedy: &'static str },
    #[error("cannot set up the metrics")]
    Metrics(#[from] prometheus::Error),
    #[error("cannot load the mount table")]
    Table(#[from] SourceError),
}

/// Why something is off, and how to get it.
#[derive(Clone)]
pub struct Off(String, &'static str);

impl Off {
    pub(super) fn by_request() -> Self {
        Self("it was turned off by --without".to_owned(), "drop that flag")
    }
}

impl From<ProbeError> for Off {
    fn from(error: ProbeError) -> Self {
        Self(one_line(&error), error.remedy())
    }
}

impl From<SourceError> for Off {
    fn from(error: SourceError) -> Self {
        match error {
            SourceError::Probe(error) => error.into(),
            SourceError::Fanotify(Errno::EINVAL) if rustix::process::geteuid().is_root() => Self(
                "this kernel's fanotify has no mount events".to_owned(),
                "use Linux 6.15 or later",
            ),
            SourceError::Fanotify(_) => Self(one_line(&error), "use Linux 6.15 or later, as root"),
            other => {
                Self(one_line(&other), "use a kernel that docs/reference/kernels.md lists for it")
            }
        }
    }
}

/// Turns the feature `name` on or off by the outcome of setting it up.
pub(super) fn report<T>(features: &Features, name: &str, outcome: Result<T, Off>) -> Option<T> {
    outcome
        .inspect(|_| features.on(name))
        .map_err(|Off(reason, remedy)| features.off(name, reason, remedy))
        .ok()
}

impl Options {
    pub(super) fn allow(&self, family: ProbeFamily) -> Result<(), Off> {
        if self.without.contains(&family) { Err(Off::by_request()) } else { Ok(()) }
    }

    pub(super) fn may_use(&self, source: TableSource) -> bool {
        self.table_source.is_none_or(|named| named == source)
    }
}

/// The state of the search for probes and a source.
pub struct Assembly<'a> {
    pub options: &'a Options,
    pub probes: Result<(Probes, Functions), Off>,
    pub features: Features,
    pub describe: Describe,
}

impl Assembly<'_> {
    fn probes(&mut self) -> Result<&mut (Probes, Functions), Off> {
        self.probes.as_mut().map_err(|Off(reason, remedy)| {
            Off(format!("it needs the probes, which are off ({reason})"), remedy)
        })
    }

    /// Has `attach` put probes on kernel functions by one mechanism.
    fn attach_by<T>(
        &mut self,
        mechanism: Mechanism,
        attach: impl FnOnce(&mut Probes, &Functions) -> Result<T, ProbeError>,
    ) -> Result<T, Off> {
        self.options.allow(match mechanism {
            Mechanism::Fentry => ProbeFamily::Fentry,
            Mechanism::Kprobe => ProbeFamily::Kprobes,
        })?;
        let (probes, functions) = self.probes()?;
        functions.mechanism = mechanism;
        Ok(attach(probes, functions)?)
    }

    /// Tries fentry, and then kprobes. If both fail, the answer gives both reasons.
    fn attach_somehow<T>(
        &mut self,
        attach: impl Fn(&mut Probes, &Functions) -> Result<T, ProbeError>,
    ) -> Result<T, Off> {
        self.attach_by(Mechanism::Fentry, &attach).or_else(|Off(first, remedy)| {
            self.attach_by(Mechanism::Kprobe, &attach).map_err(|Off(second, second_remedy)| {
                // Dropping a flag is the easier remedy.
                let is_asked = self.options.allow(ProbeFamily::Kprobes).is_err();
                let remedy = if is_asked { second_remedy } else { remedy };
                let both = format!("with fentry, {first}; with kprobes, {second}");
                Off(if first == second { first } else { both }, remedy)
            })
        })
    }

    pub(super) fn prepare_fanotify(
        &mut self,
        source: Result<Fanotify, SourceError>,
    ) -> Result<Source, Off> {
        // If the kernel lacks fanotify's mount events, getting the probes would not help.
        let mut source = source?;
        self.probes()?.0.can_describe_by_id()?;
        // Without this, a remount from another namespace is still found, only with no caller.
        let _ = self.attach_somehow(Probes::attach_remounts);
        let sightings = self.options.allow(ProbeFamily::Sightings).and_then(|()| {
            self.attach_somehow(Probes::attach_sightings)
                .or_else(|off| self.probes()?.0.attach_tracepoint_sightings().map_err(|_| off))
        });
        match report(&self.features, "sightings", sightings) {
            Some(()) => source.expect_sightings(),
            None => self.describe = Describe::NewestMount,
        }
        Ok(source.into())
    }

    pub(super) fn prepare_hooks(&mut self, mountinfo: &Mountinfo) -> Result<Source, Off> {
        let options = self.options;
        let left_out = options.broken_hook.as_deref();
        let hooks =
            self.attach_somehow(|probes, functions| probes.attach_hooks(functions, left_out))?;
        let mut source = Hooks::new(hooks, mountinfo.clone());
        if options.allow(ProbeFamily::SelfTest).is_ok() {
            source.self_test(&mut self.probes()?.0, options.first_namespace.as_deref())?;
        }
        Ok(source.into())
    }

    pub(super) fn attach_calls(&mut self) -> Result<CallSource, SetupError> {
        let named = self.options.call_source;
        let describe = self.describe;
        let unavailable = |name: CallSource, Off(reason, remedy)| SetupError::Unavailable {
            name: format!("the call source {name}"),
            reason,
            remedy,
        };
        for (source, feature, mechanism) in [
            (CallSource::Fentry, "fentry", Mechanism::Fentry),
            (CallSource::Kprobe, "kprobes", Mechanism::Kprobe),
        ] {
            if named.is_some_and(|named| named != source) {
                continue;
            }
            let attached = self.attach_by(mechanism, |probes, functions| {
                probes.attach_function_calls(functions, describe)
            });
            if let (Some(name), Err(off)) = (named, &attached) {
                return Err(unavailable(name, off.clone()));
            }
            if report(&self.features, feature, attached).is_some() {
                let phases = self.attach_by(mechanism, Probes::attach_phases);
                report(&self.features, "phases", phases);
                return Ok(source);
            }
        }
        if let Ok((probes, _)) = &mut self.probes
            && let Err(error) = probes.attach_tracepoint_calls(describe)
        {
            self.probes = Err(error.into());
        }
        match (&self.probes, named) {
            (Ok(_), _) => Ok(CallSource::Tracepoint),
            (Err(off), Some(name)) => Err(unavailable(name, off.clone())),
            (Err(_), None) => Ok(CallSource::None),
        }
    }

    /// Has the probes mark this process's descendants if that is wanted, and says whether they do.
    pub(super) fn follow_descendants(&mut self) -> Result<bool, SetupError> {
        let wanted = self.options.descendants;
        if wanted == Descendants::Ignore {
            return Ok(false);
        }
        match self.probes().and_then(|(probes, _)| Ok(probes.follow_descendants()?)) {
            Err(Off(reason, remedy)) if wanted == Descendants::Follow => {
                Err(SetupError::Unavailable {
                    name: "following a command".to_owned(),
                    reason,
                    remedy,
                })
            }
            outcome => Ok(outcome.is_ok()),
        }
    }

    pub(super) fn attach_optional_kinds(
        &mut self,
        call_source: CallSource,
    ) -> Vec<Box<dyn OptionalKind>> {
        let mut kinds = probes::optional_kinds();
        for kind in &mut kinds {
            let outcome = self.attach_optional_kind(&mut **kind, call_source);
            report(&self.features, kind.feature(), outcome);
        }
        kinds
    }

    fn attach_optional_kind(
        &mut self,
        kind: &mut dyn OptionalKind,
        call_source: CallSource,
    ) -> Result<(), Off> {
        if let Ok(family) = ProbeFamily::from_str(kind.feature(), false) {
            self.options.allow(family)?;
        }
        let (probes, functions) = self.probes()?;
        // The mechanism is still the one by which calls were attached.
        let functions = Some(&*functions).filter(|_| call_source != CallSource::Tracepoint);
        Ok(kind.attach(probes, functions)?)
    }

    pub(super) fn load(&mut self, mut source: Source, table: &mut Table) -> Result<Source, Off> {
        let (probes, _) = self.probes()?;
        let mut attempts = std::iter::repeat_with(|| source.resync(table, Some(probes)));
        attempts
            .by_ref()
            .take(LOAD_RETRIES)
            .find(Result::is_ok)
            .or_else(|| attempts.next())
            .transpose()?;
        Ok(source)
    }

    /// Records whether a source works. If the operator asked for it by name, its failure is an error.
    pub(super) fn accept(
        &mut self,
        name: TableSource,
        outcome: Result<Source, Off>,
    ) -> Result<Option<Source>, SetupError> {
        match outcome {
            Err(Off(reason, remedy)) if self.options.table_source.is_some() => {
                Err(SetupError::Unavailable {
                    name: format!("the table source {name}"),
                    reason,
                    remedy,
                })
            }
            outcome => Ok(report(&self.features, &name.to_string(), outcome)),
        }
    }
}
