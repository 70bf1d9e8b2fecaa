//! Durations and counts, as people write them.

use std::time::Duration;

pub use mountscope_abi::nanoseconds;

/// Reads a duration such as `500ms`, `2m` or `1d`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let span = if text == "0" { Ok(jiff::Span::new()) } else { text.parse::<jiff::Span>() };
    let exact = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()));
    let parsed = exact.ok().and_then(|duration| Duration::try_from(duration).ok());
    parsed
        .filter(|duration| duration.as_secs() < 366 * 86_400)
        .ok_or("write a number and a unit, such as 500ms, 3s or 2m, and less than a year")
}

/// Reads the time that `why` or `doctor` may take, or for which `volumes` measures.
pub fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text)
        .ok()
        .filter(|time| (Duration::from_millis(1)..=Duration::from_secs(600)).contains(time))
        .ok_or("write a number and a unit, such as 500ms or 3s, from 1ms to 10m")
}

/// Formats a duration with three significant digits, such as `812µs` or `1.25s`. From 100 seconds
/// on it uses two units, such as `2m05s`.
pub fn duration(nanoseconds: u64) -> String {
    let seconds = (nanoseconds as f64 / 1e9).round() as u64;
    let (value, unit) = match nanoseconds as f64 {
        _ if seconds >= 6000 => return format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        _ if seconds >= 100 => return format!("{}m{:02}s", seconds / 60, seconds % 60),
        value if value >= 999.5e6 => (value / 1e9, "s"),
        value if value >= 999.5e3 => (value / 1e6, "ms"),
        value if value >= 1e3 => (value / 1e3, "µs"),
        _ => return format!("{nanoseconds}ns"),
    };
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$}{unit}")
}

/// Formats a [`Duration`] as [`duration`] formats the nanoseconds in an event.
pub fn elapsed(time: Duration) -> String {
    duration(nanoseconds(time))
}

/// Formats a size with three significant digits at most, in powers of 1,024 as `df -h` does.
pub fn bytes(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut units = ["K", "M", "G", "T", "P", "E"].into_iter();
    let mut unit = "B";
    while let Some(larger) = units.next().filter(|_| value >= 999.5) {
        value /= 1024.0;
        unit = larger;
    }
    let decimals = usize::from(value < 9.95 && unit != "B");
    format!("{value:.decimals$}{unit}")
}

/// Formats a number with commas between the thousands.
pub fn count(number: u64) -> String {
    if number < 1000 {
        number.to_string()
    } else {
        format!("{},{:03}", count(number / 1000), number % 1000)
    }
}

/// Formats a number with a noun in the singular or the plural, such as `1 mount` or `8,192 mounts`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// A number of things a second, with a decimal only if it is small.
pub fn rate(per_second: f64) -> String {
    if per_second < 100.0 { format!("{per_second:.1}") } else { count(per_second as u64) }
}

#[cfg(test)]
mod tests {
    use super::{bytes, count, duration};

    #[test]
    fn durations_round_into_the_next_unit() {
        let durations =
            [999, 9_996, 999_600, 1_250_000_000, 125_000_000_000, 56_340_000_000_000].map(duration);
        assert_eq!(durations, ["999ns", "10.0µs", "1.00ms", "1.25s", "2m05s", "15h39m"]);
    }

    #[test]
    fn sizes_have_three_digits_at_most() {
        assert_eq!(
            [0, 999, 1000, 15_155, 3 << 30].map(bytes),
            ["0B", "999B", "1.0K", "15K", "3.0G"]
        );
    }

    #[test]
    fn counts_have_commas() {
        assert_eq!([999, 8_192, 1_000_007].map(count), ["999", "8,192", "1,000,007"]);
    }
}
