//! Chooses the probes and the table's source, by trying them.

use std::{sync::Arc, time::Duration};

use tokio::sync::Notify;

use super::{Features, one_line};
use crate::{
    event::{CallSource, TableSource},
    probes::{ProbeError, ProbeOptions, Probes},
    sources::{Fanotify, Mountinfo, Rescan, Source, SourceError},
    table::Table,
};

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
}

#[derive(Clone)]
pub struct Options {
    pub scope: Scope,
    pub slow: Duration,
    /// `None` picks the best that works.
    pub table_source: Option<TableSource>,
    pub ring_bytes: u32,
    pub without: Vec<ProbeFamily>,
}

#[derive(Debug, thiserror::Error)]
pub enum SetupError {
    #[error("cannot look at our own namespaces in /proc")]
    Procfs(#[from] std::io::Error),
    #[error("the table source {name} cannot work here: {reason}. To get it, {remedy}")]
    SourceUnavailable { name: TableSource, reason: String, remedy: &'static str },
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
    let probe_options = ProbeOptions {
        home_ns,
        home_only: options.scope == Scope::Namespace,
        pid_ns: procfs.namespace("self", "pid")?,
        ring_bytes: options.ring_bytes,
    };
    let mut features = Features::default();
    let mut probes =
        options.allow(ProbeFamily::All).and_then(|()| Ok(Probes::load(probe_options)?));

    let mut fanotify = Err(Off::by_request());
    let mut describe = false;
    if options.may_use(TableSource::Fanotify) {
        fanotify = needs(&mut probes).and_then(|probes| {
            let mut source = Fanotify::new(procfs)?;
            probes.can_describe_by_id()?;
            let sightings =
                options.allow(ProbeFamily::Sightings).and_then(|()| Ok(probes.attach_sightings()?));
            match features.record("sightings", sightings) {
                Some(()) => source.expect_sightings(),
                None => describe = true,
            }
            Ok(source)
        });
    }

    let mut probes = probes
        .and_then(|mut probes| Ok(probes.attach_tracepoint_calls(describe).map(|()| probes)?));
    let call_source = if probes.is_ok() { CallSource::Tracepoint } else { CallSource::None };

    let mut table = Table::default();
    let mut source: Option<Box<dyn Source>> = None;
    if options.may_use(TableSource::Fanotify) {
        let loaded = fanotify.and_then(|mut source| {
            Ok(source.resync(&mut table, Some(needs(&mut probes)?)).map(|()| source)?)
        });
        source = accept(options, TableSource::Fanotify, loaded, &mut features)?;
    }
    let source = match source {
        Some(source) => source,
        None => {
            let mut rescan = Rescan::new(mountinfo.clone(), wake.clone())?;
            rescan.resync(&mut table, None)?;
            Box::new(rescan)
        }
    };
    table.drain_changes().for_each(drop);
    Ok(Parts {
        probes: features.record("calls", probes),
        call_source,
        source,
        table,
        features,
        home_ns,
    })
}

fn needs(probes: &mut Result<Probes, Off>) -> Result<&mut Probes, Off> {
    probes.as_mut().map_err(|Off(reason, remedy)| {
        Off(format!("it needs the probes, which are off ({reason})"), remedy)
    })
}

/// A source that was asked for by name must work.
fn accept(
    options: &Options,
    name: TableSource,
    outcome: Result<impl Source + 'static, Off>,
    features: &mut Features,
) -> Result<Option<Box<dyn Source>>, SetupError> {
    match outcome {
        Err(Off(reason, remedy)) if options.table_source.is_some() => {
            Err(SetupError::SourceUnavailable { name, reason, remedy })
        }
        outcome => {
            Ok(features.record(&name.to_string(), outcome).map(|source| Box::new(source) as _))
        }
    }
}
