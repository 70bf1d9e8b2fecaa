//! The answer of `fix`.

use serde::{Deserialize, Serialize};

use super::{Finding, Unchecked};
use crate::event::{FixAction, FixResult};

#[derive(Serialize, Deserialize)]
pub struct FixReport {
    pub actions: Vec<FixAction>,
    /// The findings of volumes that do not work, and that a person has to see to.
    pub left: Vec<Finding>,
    pub unchecked: Vec<Unchecked>,
}

impl FixReport {
    pub fn leaves_nothing_to_fix(&self) -> bool {
        let may_have_missed_it =
            self.actions.is_empty() && self.unchecked.iter().any(Unchecked::is_for_lack_of_time);
        self.left.is_empty()
            && !may_have_missed_it
            && self.actions.iter().all(|action| action.result == FixResult::Done)
    }
}
