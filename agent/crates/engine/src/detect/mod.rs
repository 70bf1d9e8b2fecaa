//! The detectors find the faults that show only in what happens, such as a call that is repeated. Observations
//! and a clock go in, and findings come out. No I/O happens here.
//!
//! Each kind of fault has a [`Detector`] in a file of its own, and a line in [`detectors`]. The faults that show
//! in the state of the node are found by the judges of the crate `diagnosis`.

mod detector;
mod helpers;
pub mod leak;
mod nfs;
mod opened;
pub mod pileup;
mod repeats;
mod storm;
pub mod stuck;
#[cfg(test)]
mod test_harness;

use mountscope_bpf::probes::Measurement;
use mountscope_model::table::Table;
use mountscope_sys::clock::Now;

pub use self::{
    detector::{BRIEF_FINDING_LASTS, Observation, Settings},
    nfs::SilentServer,
};
use self::{
    detector::{Context, Detector},
    nfs::SilentServers,
};
use crate::{findings::Findings, set_up::SetUps};

/// Every detector. They are shown each observation in this order.
fn detectors() -> Vec<Box<dyn Detector>> {
    vec![
        Box::<stuck::StuckCalls>::default(),
        Box::<helpers::Helpers>::default(),
        Box::<storm::Storms>::default(),
        Box::<pileup::Pileups>::default(),
        Box::<repeats::Repeats>::default(),
        Box::<leak::Leaks>::default(),
    ]
}

/// The detectors, and the open findings.
pub(crate) struct Detectors {
    pub settings: Settings,
    detectors: Vec<Box<dyn Detector>>,
    pub findings: Findings,
    pub silent_servers: SilentServers,
    pub set_ups: SetUps,
}

impl Detectors {
    pub fn new(settings: Settings) -> Self {
        Self {
            settings,
            detectors: detectors(),
            findings: Findings::default(),
            set_ups: SetUps::default(),
            silent_servers: SilentServers::default(),
        }
    }

    /// Shows an observation to every detector. What is to be published then waits in the findings.
    pub fn observe(&mut self, seen: &Observation<'_>, table: &Table, now: Now) {
        let context = Context { now, table, settings: self.settings };
        for detector in &mut self.detectors {
            detector.observe(seen, &context, &mut self.findings);
        }
        for event in self.set_ups.observe(seen, table, self.settings.home_ns, now) {
            self.findings.report(event);
        }
        match seen {
            Observation::Check(_) => self.findings.let_time_pass(now),
            Observation::Measured(Measurement::NfsServers(servers)) => {
                self.silent_servers.follow(servers, self.settings.stuck_after, now.monotonic);
            }
            _ => {}
        }
    }
}
