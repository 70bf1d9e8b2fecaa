//! Stands in for the daemon when none answers: the same engine and routes, inside this process.

use anyhow::{Context, Result, bail};

use crate::{
    api::Services,
    daemon,
    engine::{Descendants, Engine, Handle, Options, ProbeFamily},
    event::{CallFilter, CallSource},
    sinks::Hub,
    sys::procfs::Procfs,
    worker::Pool,
};

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Needs {
    /// No probes, and so no privilege.
    Table,
    Calls,
    /// Calls, with this process's descendants marked as followed.
    CallsOfDescendants,
}

pub async fn start(needs: Needs) -> Result<Services> {
    let procfs = Procfs::open().context("cannot open /proc")?;
    let options = Options {
        without: if needs == Needs::Table { vec![ProbeFamily::All] } else { Vec::new() },
        descendants: if needs == Needs::CallsOfDescendants {
            Descendants::Follow
        } else {
            Descendants::Ignore
        },
        ..Options::default()
    };
    let engine = Engine::start(options, procfs.clone(), Hub::new(daemon::origin(None)))?;
    if needs != Needs::Table && engine.call_source == CallSource::None {
        let calls = engine.features.list.iter().find(|feature| feature.name == "calls");
        let (reason, remedy) =
            calls.map(|calls| (calls.reason.clone(), calls.remedy.clone())).unwrap_or_default();
        bail!(
            "cannot trace calls: {}. To do so, {}",
            reason.unwrap_or_default(),
            remedy.unwrap_or_default()
        );
    }
    let engine = Handle::new(engine);
    let services = Services::start(
        engine.clone(),
        Pool::new(procfs.clone()),
        procfs,
        Vec::new(),
        CallFilter::All,
    )
    .await;
    if needs != Needs::Table {
        services.watch();
        tokio::spawn(async move { engine.run().await });
    }
    Ok(services)
}
