//! Prints figures, and compares them with their targets.

/// One figure from each round.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
        self.0.sort_by(f64::total_cmp);
    }

    /// Prints the median and the range, and gives the median.
    pub fn show(&self, what: &str, unit: &str) -> f64 {
        let median = self.0[self.0.len() / 2];
        let least = self.0[0];
        let most = self.0[self.0.len() - 1];
        let range = format!("{} to {}", digits(least), digits(most));
        figure(what, median, &if least < most { format!("{unit} ({range})") } else { unit.into() });
        median
    }
}

pub fn heading(text: &str) {
    println!("\n{text}");
}

pub fn figure(what: &str, value: f64, unit: &str) {
    println!("  {what:<58} {:>9} {unit}", digits(value));
}

pub fn at_most(what: &str, value: f64, limit: f64) {
    let verdict = if value <= limit { "met" } else { "MISSED" };
    figure(&format!("-> {what}"), value, &format!("{verdict}: at most {}", digits(limit)));
}

/// Formats a value with three significant digits, but never rounds the digits before the point.
fn digits(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.max(0.0) as usize)
}
