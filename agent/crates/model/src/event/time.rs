//! Wall-clock time, as RFC 3339 with nanoseconds.

use std::{
    borrow::Cow,
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// Nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Time(pub i64);

impl Time {
    /// The microseconds since 1970, as the first value of a counter of ids. An earlier run of the
    /// daemon cannot have counted this far, so ids are not repeated after a restart.
    pub fn as_serial_number(self) -> u64 {
        self.0.unsigned_abs() / 1000
    }

    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_nanos().try_into().unwrap_or(i64::MAX)))
    }

    /// The date and the time for people, such as `2026-01-31 23:59:07 UTC`.
    pub fn to_the_second(self) -> String {
        self.to_string().get(..19).unwrap_or_default().replace('T', " ") + " UTC"
    }

    /// The time of day in UTC, to the millisecond.
    pub fn time_of_day(self) -> String {
        self.to_string().get(11..23).unwrap_or_default().to_owned()
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i64,
            Err(before) => (before.duration().as_nanos() as i64).wrapping_neg(),
        })
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = Timestamp::from_nanosecond(self.0.into()).map_err(|_| fmt::Error)?;
        write!(formatter, "{time:.9}")
    }
}

/// Why a text is not a [`Time`].
#[derive(Debug, thiserror::Error)]
pub enum TimeError {
    #[error(transparent)]
    Malformed(#[from] jiff::Error),
    #[error("the time is too far from 1970")]
    OutOfRange,
}

impl FromStr for Time {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        let time: Timestamp = text.parse()?;
        time.as_nanosecond().try_into().map(Self).map_err(|_| TimeError::OutOfRange)
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

impl JsonSchema for Time {
    fn schema_name() -> Cow<'static, str> {
        "Time".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}
