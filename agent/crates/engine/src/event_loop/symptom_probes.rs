//! Sets up the probes that show what processes suffer. The engine only hands them to the diagnosis.

use mountscope_bpf::{
    kernel::{Kernel, WaitFinder},
    probes::{
        Functions, Mechanism, Probes, errors::ErrorCounter, fuse::FuseCounter,
        fuse_servers::FuseServerFinder,
    },
};
use mountscope_model::{errors::one_line, event::CallSource, features::Features};

use super::{
    Options, ProbeFamily, SymptomDelays,
    assembly::{Off, report},
};

/// Each is `None` if its feature is off.
#[derive(Default)]
pub struct SymptomProbes {
    pub waits: Option<WaitFinder>,
    pub errors: Option<ErrorCounter>,
    pub fuse: Option<FuseCounter>,
    pub fuse_servers: Option<FuseServerFinder>,
    pub delays: SymptomDelays,
}

impl SymptomProbes {
    pub(super) fn attach(
        options: &Options,
        probes: &mut Result<(Probes, Functions), Off>,
        kernel: &Result<Kernel, Off>,
        call_source: CallSource,
        features: &Features,
    ) -> Self {
        let Some(delays) = options.symptoms else { return Self::default() };
        let waits =
            if_allowed(options, ProbeFamily::Blocked, probes).and_then(|(probes, functions)| {
                Ok(WaitFinder::new(probes.task_iterator(functions)?, kernel.clone()?)?)
            });
        let errors =
            if_allowed(options, ProbeFamily::Errors, probes).and_then(|(probes, functions)| {
                functions.mechanism = Mechanism::Fentry;
                if call_source == CallSource::Fentry {
                    match probes.count_errors(Some(functions)) {
                        Ok(counter) => return Ok(counter),
                        Err(error) => tracing::warn!(
                            "errors are looked for in every syscall, since fexit failed: {}",
                            one_line(&error)
                        ),
                    }
                }
                Ok(probes.count_errors(None)?)
            });
        let fuse = if_allowed(options, ProbeFamily::Latency, probes)
            .and_then(|(probes, _)| Ok(probes.fuse_counter()?));
        let fuse_servers = if_allowed(options, ProbeFamily::FuseServers, probes).and_then(
            |(probes, functions)| {
                Ok(probes.fuse_server_finder(functions, kernel.clone()?, options.traces)?)
            },
        );
        Self {
            fuse_servers: report(features, "fuse_servers", fuse_servers),
            waits: report(features, "blocked", waits),
            errors: report(features, "errors", errors),
            fuse: report(features, "latency", fuse),
            delays,
        }
    }
}

fn if_allowed<'a>(
    options: &Options,
    family: ProbeFamily,
    probes: &'a mut Result<(Probes, Functions), Off>,
) -> Result<&'a mut (Probes, Functions), Off> {
    options.allow(family)?;
    probes.as_mut().map_err(|off| off.clone())
}
