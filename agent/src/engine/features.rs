//! What is on, what is off, why, and how to get it.

use std::error::Error;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Feature {
    pub name: String,
    pub on: bool,
    /// Why it is off.
    pub reason: Option<String>,
    /// How to turn it on.
    pub remedy: Option<String>,
}

#[derive(Clone, Default)]
pub struct Features {
    pub list: Vec<Feature>,
    logs: bool,
}

impl Features {
    pub fn on(&mut self, name: &str) {
        self.set(Feature { name: name.to_owned(), on: true, reason: None, remedy: None });
    }

    pub fn off(&mut self, name: &str, reason: String, remedy: &str) {
        self.set(Feature {
            name: name.to_owned(),
            on: false,
            reason: Some(reason),
            remedy: Some(remedy.to_owned()),
        });
    }

    /// Logs what is off, and from now on each change. Start-up is left to settle first.
    pub fn start_logging(&mut self) {
        self.logs = true;
        self.list.iter().filter(|feature| !feature.on).for_each(log);
    }

    fn set(&mut self, feature: Feature) {
        if self.logs {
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

/// An error and its causes on one line. A verifier's log is cut to its verdict.
pub fn one_line(error: &(dyn Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for cause in std::iter::successors(Some(error), |error| (*error).source()) {
        let text = cause.to_string();
        let lines: Vec<&str> = text.lines().collect();
        if lines.len() > 3 {
            tracing::debug!("{text}");
        }
        let part = lines[lines.len().saturating_sub(5)..].join(" ");
        if parts.last().is_none_or(|last| !last.contains(&part)) {
            parts.push(
                part.trim_end_matches("Verifier output: ").trim_end_matches([' ', '.']).to_owned(),
            );
        }
    }
    parts.join(": ")
}
