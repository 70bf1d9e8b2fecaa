//! `writes_unflushed`: a volume was taken from a pod although its writes could not be flushed.
//!
//! By then the pod is going, so the alert's main use is the Kubernetes Event on its claim.

use super::{
    board::{Alerts, Board, Finding},
    detector::{BRIEF_ALERT_LASTS, Context, Detector, Observation},
};
use crate::event::{AlertKind, Facts, Level, Text};

pub struct UnflushedWrites(Alerts<Text>);

impl UnflushedWrites {
    pub fn new() -> Self {
        Self(Alerts::new(AlertKind::WritesUnflushed, Level::Warn))
    }
}

impl Detector for UnflushedWrites {
    fn observe(&mut self, seen: &Observation<'_>, context: &Context<'_>, board: &mut Board) {
        let now = context.now.monotonic;
        match seen {
            Observation::Unflushed { target, warning } => {
                self.0.raise((*target).clone(), now, board, || Finding {
                    facts: Facts { target: Some((*target).clone()), ..Facts::default() },
                    process: None,
                    message: format!(
                        "the pod's volume was detached so that the pod can go, and {warning}. Check \
                         the files that it wrote last"
                    ),
                });
            }
            Observation::Check(_) => {
                let why =
                    "it happened once, ten seconds ago, and the writes may still be unflushed";
                self.0.clear_if(now, board, why, |_, age| age >= BRIEF_ALERT_LASTS);
            }
            _ => {}
        }
    }
}
