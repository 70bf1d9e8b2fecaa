//! Chooses the probes and the table's source, by trying them.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::sync::Notify;

use super::{Features, diagnosis::NfsProbes, one_line};
use crate::{
    event::{CallSource, TableSource},
    probes::{Functions, ProbeError, ProbeOptions, Probes},
    sources::{Fanotify, Hooks, Mountinfo, Rescan, Source, SourceError},
    table::Table,
    workload,
};

const LOAD_ATTEMPTS: usize = 10;

#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
pub enum Scope {
    /// Trace calls in every mount namespace
    Host,
    /// Trace only calls in the home namespace
    Namespace,
}

/// Probes that can be left out.
#[derive(Clone, Copy, Debug, Eq, PartialEq, clap::ValueEnum)]
pub enum ProbeFamily {
    /// Every probe
    All,
    /// The one that describes mounts for fanotify
    Sightings,
    /// Those on mount helpers and the waits for them
    Helpers,
    /// Those on NFS RPCs
    Nfs,
    /// The test of the hooks at start
    #[value(hide = true)]
    SelfTest,
}

/// Whether the probes mark the processes that descend from this one as followed.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Descendants {
    Ignore,
    /// The executor uses the marks to tell its helpers' mounts from others', and can do without.
    FollowIfPossible,
    Follow,
}

#[derive(Clone)]
pub struct Options {
    pub scope: Scope,
    pub slow: Duration,
    pub stuck_after: Duration,
    pub pod_logs: PathBuf,
    pub descendants: Descendants,
    /// `None` picks the best that works.
    pub table_source: Option<TableSource>,
    pub call_source: Option<CallSource>,
    /// A function to leave unhooked, to test that this is noticed.
    pub broken_hook: Option<String>,
    pub ring_bytes: u32,
    pub without: Vec<ProbeFamily>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            scope: Scope::Host,
            slow: Duration::from_millis(10),
            stuck_after: Duration::from_secs(3),
            pod_logs: workload::DEFAULT_POD_LOGS.into(),
            descendants: Descendants::Ignore,
            table_source: None,
            call_source: None,
            broken_hook: None,
            ring_bytes: 4 << 20,
            without: Vec::new(),
        }
    }
}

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

pub struct Parts {
    pub probes: Option<Probes>,
    pub call_source: CallSource,
    pub source: Box<dyn Source>,
    pub table: Table,
    pub features: Features,
    pub home_ns: u32,
    pub nfs: NfsProbes,
    pub follows_descendants: bool,
}

/// Why something is off, and how to get it.
#[derive(Clone)]
struct Off(String, &'static str);

impl Off {
    fn by_request() -> Self {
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
            other => Self(one_line(&other), "use a kernel that docs/kernels.md lists for it"),
        }
    }
}

impl Features {
    fn record<T>(&mut self, name: &str, outcome: Result<T, Off>) -> Option<T> {
        outcome
            .inspect(|_| self.on(name))
            .map_err(|Off(reason, remedy)| self.off(name, reason, remedy))
            .ok()
    }
}

impl Options {
    fn allow(&self, family: ProbeFamily) -> Result<(), Off> {
        if self.without.contains(&family) { Err(Off::by_request()) } else { Ok(()) }
    }

    fn may_use(&self, source: TableSource) -> bool {
        self.table_source.is_none_or(|named| named == source)
    }
}

pub fn assemble(
    options: &Options,
    mountinfo: &Mountinfo,
    wake: &Arc<Notify>,
) -> Result<Parts, SetupError> {
    let procfs = &mountinfo.procfs;
    let home_ns = procfs.namespace("self", "mnt")?;
    let fanotify = options.may_use(TableSource::Fanotify).then(|| Fanotify::new(procfs));
    let probe_options = ProbeOptions {
        home_ns,
        home_only: options.scope == Scope::Namespace,
        pid_ns: procfs.namespace("self", "pid")?,
        ring_bytes: options.ring_bytes,
        follow_descendants: options.descendants != Descendants::Ignore,
        for_hooks: options.may_use(TableSource::Hooks) && !matches!(fanotify, Some(Ok(_))),
    };
    let probes = options.allow(ProbeFamily::All).and_then(|()| Ok(Probes::load(probe_options)?));
    let mut assembly = Assembly { options, probes, features: Features::default(), describe: false };

    // A source is made ready before calls are traced, and loads its table after.
    let mut source = None;
    if let Some(fanotify) = fanotify {
        let prepared = assembly.prepare_fanotify(fanotify);
        source = assembly.accept(TableSource::Fanotify, prepared)?;
    }
    if probe_options.for_hooks {
        let prepared = assembly.prepare_hooks(mountinfo);
        source = assembly.accept(TableSource::Hooks, prepared)?;
    }
    let call_source = assembly.attach_calls()?;
    let follows_descendants = assembly.follow_descendants()?;
    let nfs = assembly.attach_others(call_source);

    let mut table = Table::default();
    if let Some(prepared) = source.take() {
        let (kind, loaded) = (prepared.kind(), assembly.load(prepared, &mut table));
        source = assembly.accept(kind, loaded)?;
    }
    let source = match source {
        Some(source) => source,
        None => {
            let mut rescan = Rescan::new(mountinfo.clone(), wake.clone())?;
            rescan.resync(&mut table, None)?;
            Box::new(rescan)
        }
    };
    while table.take_change().is_some() {}
    let Assembly { probes, mut features, .. } = assembly;
    Ok(Parts {
        probes: features.record("calls", probes).map(|(probes, _)| probes),
        call_source,
        source,
        table,
        features,
        home_ns,
        nfs,
        follows_descendants,
    })
}

struct Assembly<'a> {
    options: &'a Options,
    probes: Result<(Probes, Functions), Off>,
    features: Features,
    /// Calls must describe their mounts, for want of sightings.
    describe: bool,
}

impl Assembly<'_> {
    fn probes(&mut self) -> Result<&mut (Probes, Functions), Off> {
        self.probes.as_mut().map_err(|Off(reason, remedy)| {
            Off(format!("it needs the probes, which are off ({reason})"), remedy)
        })
    }

    fn prepare_fanotify(
        &mut self,
        source: Result<Fanotify, SourceError>,
    ) -> Result<Box<dyn Source>, Off> {
        let allowed = self.options.allow(ProbeFamily::Sightings);
        let (probes, _) = self.probes()?;
        let mut source = source?;
        probes.can_describe_by_id()?;
        let sightings = allowed.and_then(|()| Ok(probes.attach_sightings()?));
        match self.features.record("sightings", sightings) {
            Some(()) => source.expect_sightings(),
            None => self.describe = true,
        }
        Ok(Box::new(source))
    }

    fn prepare_hooks(&mut self, mountinfo: &Mountinfo) -> Result<Box<dyn Source>, Off> {
        let options = self.options;
        let (probes, functions) = self.probes()?;
        let mut source = Hooks::new(
            probes.attach_hooks(functions, options.broken_hook.as_deref())?,
            mountinfo.clone(),
        );
        if options.allow(ProbeFamily::SelfTest).is_ok() {
            source.self_test(probes)?;
        }
        Ok(Box::new(source))
    }

    fn attach_calls(&mut self) -> Result<CallSource, SetupError> {
        let (named, describe) = (self.options.call_source, self.describe);
        let unavailable = |name: CallSource, Off(reason, remedy)| SetupError::Unavailable {
            name: format!("the call source {name}"),
            reason,
            remedy,
        };
        if named != Some(CallSource::Tracepoint) {
            let attached = self.probes().and_then(|(probes, functions)| {
                Ok(probes.attach_fentry_calls(functions, describe)?)
            });
            if let (Some(name), Err(off)) = (named, &attached) {
                return Err(unavailable(name, off.clone()));
            }
            if self.features.record("fentry", attached).is_some() {
                let phases = self
                    .probes()
                    .and_then(|(probes, functions)| Ok(probes.attach_phases(functions)?));
                self.features.record("phases", phases);
                return Ok(CallSource::Fentry);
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

    /// Says whether descendants are followed from now on.
    fn follow_descendants(&mut self) -> Result<bool, SetupError> {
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
            followed => Ok(followed.is_ok()),
        }
    }

    fn attach_others(&mut self, call_source: CallSource) -> NfsProbes {
        let options = self.options;
        let helpers = options.allow(ProbeFamily::Helpers).and_then(|()| {
            let (probes, functions) = self.probes()?;
            Ok(probes
                .attach_children(Some(&*functions).filter(|_| call_source == CallSource::Fentry))?)
        });
        self.features.record("helpers", helpers);
        let (Off(reason, remedy), nfs) =
            match options.allow(ProbeFamily::Nfs).and_then(|()| self.probes().map(drop)) {
                Ok(()) => (
                    Off(
                        "the kernel has not loaded sunrpc".to_owned(),
                        "do nothing: it starts by itself with the first NFS mount",
                    ),
                    NfsProbes::Waiting(0),
                ),
                Err(off) => (off, NfsProbes::Off),
            };
        self.features.off("nfs", reason, remedy);
        nfs
    }

    fn load(
        &mut self,
        mut source: Box<dyn Source>,
        table: &mut Table,
    ) -> Result<Box<dyn Source>, Off> {
        let (probes, _) = self.probes()?;
        // Heavy churn can spoil an attempt.
        let mut attempts = std::iter::repeat_with(|| source.resync(table, Some(probes)));
        attempts
            .by_ref()
            .take(LOAD_ATTEMPTS)
            .find(Result::is_ok)
            .or_else(|| attempts.next())
            .transpose()?;
        Ok(source)
    }

    /// A source that was asked for by name must work.
    fn accept(
        &mut self,
        name: TableSource,
        outcome: Result<Box<dyn Source>, Off>,
    ) -> Result<Option<Box<dyn Source>>, SetupError> {
        match outcome {
            Err(Off(reason, remedy)) if self.options.table_source.is_some() => {
                Err(SetupError::Unavailable {
                    name: format!("the table source {name}"),
                    reason,
                    remedy,
                })
            }
            outcome => Ok(self.features.record(&name.to_string(), outcome)),
        }
    }
}
