//! The daemon's optional features: which are on, why the others are off, and how to turn them on.
//!
//! `status` and the metrics show this list, and the log reports each change to it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Feature {
    pub name: String,
    pub on: bool,
    /// Why the feature is off.
    pub reason: Option<String>,
    /// What an operator can do to turn the feature on.
    pub remedy: Option<String>,
}

#[derive(Clone, Default)]
pub struct Features {
    pub list: Vec<Feature>,
    logs_changes: bool,
}

impl Features {
    pub fn on(&mut self, name: &str) {
        self.set(Feature { name: name.to_owned(), on: true, reason: None, remedy: None });
    }

    /// `remedy` must complete the sentence "To get it, ...".
    pub fn off(&mut self, name: &str, reason: String, remedy: &str) {
        self.set(Feature {
            name: name.to_owned(),
            on: false,
            reason: Some(reason),
            remedy: Some(remedy.to_owned()),
        });
    }

    /// Logs the features that are off, and each change from now on. Nothing is logged before this
    /// call, because a feature can be turned off and on again while the daemon starts.
    pub fn start_logging(&mut self) {
        self.logs_changes = true;
        self.list.iter().filter(|feature| !feature.on).for_each(log);
    }

    fn set(&mut self, feature: Feature) {
        if self.list.contains(&feature) {
            return;
        }
        if self.logs_changes {
            log(&feature);
        }
        self.list.retain(|other| other.name != feature.name);
        self.list.push(feature);
    }
}

fn log(Feature { name, reason, remedy, .. }: &Feature) {
    match reason.as_ref().zip(remedy.as_ref()) {
        Some((reason, remedy)) => tracing::info!("{name} is off: {reason}. To get it, {remedy}"),
        None => tracing::info!("{name} is on"),
    }
}
