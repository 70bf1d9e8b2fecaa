//! The daemon's optional features: which are on, why the others are off, and how to turn them on.
//!
//! `status` and the metrics show this list, and the log reports each change to it.

use std::sync::Arc;

use parking_lot::Mutex;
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

/// The list of features. Clones share it, so that each part can report on its own features.
#[derive(Clone, Default)]
pub struct Features(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    list: Vec<Feature>,
    logs_changes: bool,
}

impl Features {
    pub fn list(&self) -> Vec<Feature> {
        self.0.lock().list.clone()
    }

    pub fn get(&self, name: &str) -> Option<Feature> {
        self.0.lock().list.iter().find(|feature| feature.name == name).cloned()
    }

    /// Takes a feature out of the list, since nothing is known of it any more.
    pub fn withdraw(&self, name: &str) {
        self.0.lock().list.retain(|feature| feature.name != name);
    }

    pub fn on(&self, name: &str) {
        self.set(Feature { name: name.to_owned(), on: true, reason: None, remedy: None });
    }

    /// `remedy` must complete the sentence "To get it, ...".
    pub fn off(&self, name: &str, reason: String, remedy: &str) {
        self.set(Feature {
            name: name.to_owned(),
            on: false,
            reason: Some(reason),
            remedy: Some(remedy.to_owned()),
        });
    }

    /// Logs the features that are off, and each change from now on. Nothing is logged before this
    /// call, because a feature can be turned off and on again while the daemon starts.
    pub fn start_logging(&self) {
        let mut state = self.0.lock();
        state.logs_changes = true;
        state.list.iter().filter(|feature| !feature.on).for_each(log);
    }

    fn set(&self, feature: Feature) {
        let mut state = self.0.lock();
        if state.list.contains(&feature) {
            return;
        }
        if state.logs_changes {
            log(&feature);
        }
        state.list.retain(|other| other.name != feature.name);
        state.list.push(feature);
    }
}

fn log(Feature { name, reason, remedy, .. }: &Feature) {
    match reason.as_ref().zip(remedy.as_ref()) {
        Some((reason, remedy)) => tracing::info!("{name} is off: {reason}. To get it, {remedy}"),
        None => tracing::info!("{name} is on"),
    }
}
