//! Parsers for the values of flags.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, time::Duration};

use clap::builder::{OsStringValueParser, TypedValueParser};
use jiff::{SignedDuration, Timestamp, civil, tz::Offset};
use mountscope_model::{
    event::{Text, Time},
    table::path,
};

pub use mountscope_model::units::parse_duration as duration;

/// Reads a duration that would make no sense if it were zero, or nearly so.
pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|time| time.as_millis() > 0).ok_or("it must be at least 1ms")
}

/// Reads a time that has passed: how long ago it was, a time of day, or a date with a time.
pub fn past_time(text: &str) -> Result<Time, &'static str> {
    past_time_at(text, Timestamp::now())
}

/// A time without an offset is in UTC, as every time that we print is.
fn past_time_at(text: &str, now: Timestamp) -> Result<Time, &'static str> {
    const ADVICE: &str =
        "write a duration such as 90s, or a time such as 19:00 or 2026-03-01T19:00:00Z";
    let text = text.strip_suffix(" UTC").unwrap_or(text);
    let in_utc = |time: civil::DateTime| Offset::UTC.to_timestamp(time).ok();
    let latest = |time: civil::Time| {
        let today = in_utc(Offset::UTC.to_datetime(now).date().to_datetime(time))?;
        if today <= now {
            Some(today)
        } else {
            today.checked_sub(SignedDuration::from_hours(24)).ok()
        }
    };
    let in_nanoseconds =
        |time: Timestamp| Time(time.as_nanosecond().clamp(0, i64::MAX.into()) as i64);
    // A bare number is a duration, although ISO 8601 would take it for an hour.
    if !text.contains([':', '-']) {
        return Ok(in_nanoseconds(now).before(positive_duration(text).map_err(|_| ADVICE)?));
    }
    let time = (text.parse::<Timestamp>().ok())
        .or_else(|| in_utc(text.parse().ok()?))
        .or_else(|| {
            latest(
                civil::Time::strptime("%H:%M:%S", text)
                    .or_else(|_| civil::Time::strptime("%H:%M", text))
                    .ok()?,
            )
        })
        .ok_or(ADVICE)?;
    if time > now { Err("that time is still to come") } else { Ok(in_nanoseconds(time)) }
}

pub fn ring_size(text: &str) -> Result<u32, String> {
    let (digits, unit) = text
        .split_at(text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit {
        "" => Some(1),
        "k" | "K" | "KiB" => Some(1 << 10),
        "m" | "M" | "MiB" => Some(1 << 20),
        _ => None,
    };
    let bytes =
        digits.parse::<u32>().ok().zip(unit).and_then(|(number, unit)| number.checked_mul(unit));
    bytes
        .filter(|bytes| bytes.is_power_of_two() && (4096..=1 << 30).contains(bytes))
        .ok_or_else(|| "write a power of two from 4K to 1024M".to_owned())
}

/// A parser that takes an argument exactly as it was typed, even if it is not UTF-8.
pub fn text() -> impl TypedValueParser<Value = Text> {
    OsStringValueParser::new().map(|text| text.into_vec().into())
}

/// A parser that takes a path and passes it through [`absolute`].
pub fn absolute_path() -> impl TypedValueParser<Value = Text> {
    OsStringValueParser::new().try_map(|path: OsString| absolute(&path.into_vec()))
}

/// Makes a path absolute and normalizes it, without touching the filesystem.
///
/// `..` is accepted only at the start of a relative path. There it is safe to resolve as text,
/// because the path of the working directory has no symlinks in it.
pub fn absolute(written: &[u8]) -> Result<Text, String> {
    if written.is_empty() {
        return Err("the path is empty".to_owned());
    }
    if written.starts_with(b"/") {
        return path::normalize(written).map_err(|error| error.to_string());
    }
    let directory = std::env::current_dir()
        .map_err(|error| format!("cannot tell the working directory: {error}"))?
        .into_os_string()
        .into_vec();
    let steps_up = path::components(written).take_while(|name| *name == b"..").count();
    let base = path::ancestors(&directory).nth(steps_up).unwrap_or(b"/");
    path::normalize(&path::join(base, path::components(written).skip(steps_up)))
        .map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_past_time_is_a_duration_a_time_of_day_or_a_timestamp() {
        let now = "2026-03-02T10:00:00Z".parse().unwrap();
        let cases = [
            ("90s", Some("2026-03-02T09:58:30Z")),
            ("9:30", Some("2026-03-02T09:30:00Z")),
            ("19:00", Some("2026-03-01T19:00:00Z")),
            ("09:59:59", Some("2026-03-02T09:59:59Z")),
            ("2026-03-02T10:00:00+02:00", Some("2026-03-02T08:00:00Z")),
            ("2026-03-01 19:00", Some("2026-03-01T19:00:00Z")),
            ("2026-03-01 19:00:00 UTC", Some("2026-03-01T19:00:00Z")),
            ("2026-03-01", Some("2026-03-01T00:00:00Z")),
            ("2026-03-02T10:00:01Z", None),
            ("19:00+02:00", None),
            ("25:00", None),
            ("0", None),
            ("yesterday", None),
        ];
        for (text, expected) in cases {
            let expected =
                expected.map(|time| time.parse::<Timestamp>().unwrap().as_nanosecond() as i64);
            assert_eq!(past_time_at(text, now).ok().map(|time| time.0), expected, "{text}");
        }
    }
}
