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
pub struct Features(pub Vec<Feature>);

impl Features {
    pub fn on(&mut self, name: &str) {
        self.set(Feature { name: name.to_owned(), on: true, reason: None, remedy: None });
    }

    pub fn off(&mut self, name: &str, reason: String, remedy: &str) {
        tracing::info!("{name} is off: {reason}. To get it, {remedy}");
        self.set(Feature {
            name: name.to_owned(),
            on: false,
            reason: Some(reason),
            remedy: Some(remedy.to_owned()),
        });
    }

    fn set(&mut self, feature: Feature) {
        self.0.retain(|other| other.name != feature.name);
        self.0.push(feature);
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
