//! The phases of a call, which tell where in the kernel it spends its time.

use std::collections::BTreeMap;

use mountscope_abi::Phase;

use super::{Named, WireName};

crate::wire_name_from_strum!(Phase);

/// The nanoseconds that a call spent in each phase. A phase that took no time is left out.
pub type PhaseTimes = BTreeMap<Named<Phase>, u64>;

/// Where a call is that has not yet returned.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum CurrentPhase {
    In(Phase),
    /// The call is in its syscall and in none of the phases, or phases are not being measured.
    Syscall,
}

impl WireName for CurrentPhase {
    fn name(self) -> &'static str {
        match self {
            Self::In(phase) => phase.name(),
            Self::Syscall => "syscall",
        }
    }

    fn from_name(name: &str) -> Option<Self> {
        Phase::from_name(name)
            .map(Self::In)
            .or(Some(Self::Syscall).filter(|phase| phase.name() == name))
    }
}
