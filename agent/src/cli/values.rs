//! Parsers for the values of flags.

use std::{ffi::OsString, os::unix::ffi::OsStringExt, time::Duration};

use clap::builder::{OsStringValueParser, TypedValueParser};
use mountscope_model::{event::Text, table::path};

pub use mountscope_model::units::parse_duration as duration;

/// Reads a duration that would make no sense if it were zero, or nearly so.
pub fn positive_duration(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|time| time.as_millis() > 0).ok_or("it must be at least 1ms")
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
