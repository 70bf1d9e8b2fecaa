//! Values that are an enum inside the agent, and a name on the wire.
//!
//! Every list of names in the event format may grow, so a saved stream or a newer daemon can send
//! a name that this version lacks. [`Named`] keeps such a name as text, so that the event is still
//! read, and the name is still shown.

use std::{borrow::Cow, cmp::Ordering, convert::Infallible, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Serialize, Serializer};

/// An enum each of whose values has one name on the wire.
pub trait WireName: Copy + Eq {
    fn name(self) -> &'static str;
    fn from_name(name: &str) -> Option<Self>;
}

/// Implements [`WireName`] for an enum that derives strum's `IntoStaticStr` and `EnumString`.
#[macro_export]
macro_rules! wire_name_from_strum {
    ($enum:ty) => {
        impl $crate::event::WireName for $enum {
            fn name(self) -> &'static str {
                self.into()
            }

            fn from_name(name: &str) -> Option<Self> {
                name.parse().ok()
            }
        }
    };
}

/// Makes a type with the functions `all` and `as_str` one that is printed, written and read as its name.
macro_rules! one_of_names {
    ($type:ident) => {
        impl $crate::event::WireName for $type {
            fn name(self) -> &'static str {
                self.as_str()
            }

            fn from_name(name: &str) -> Option<Self> {
                Self::all().into_iter().find(|value| value.as_str() == name)
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.pad(self.as_str())
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(self.as_str())
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let name = String::deserialize(deserializer)?;
                $crate::event::WireName::from_name(&name)
                    .ok_or_else(|| serde::de::Error::custom(format_args!("unknown name {name:?}")))
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": "string", "enum": Self::all()})
            }
        }
    };
}
pub(super) use one_of_names;

/// A value of `T`, or a name that `T` has no value for. It is written, and sorted, as its name.
#[derive(Clone, Debug, Eq, PartialEq, serde_with::DeserializeFromStr)]
pub enum Named<T: WireName> {
    Known(T),
    Other(Box<str>),
}

impl<T: WireName> Named<T> {
    pub fn known(&self) -> Option<T> {
        match self {
            Self::Known(value) => Some(*value),
            Self::Other(_) => None,
        }
    }

    pub fn as_str(&self) -> &str {
        match self {
            Self::Known(value) => value.name(),
            Self::Other(name) => name,
        }
    }

    /// Cuts an unknown name, which may be of any length, to at most `max_bytes`.
    pub fn clip(&mut self, max_bytes: usize) {
        if let Self::Other(name) = self
            && name.len() > max_bytes
        {
            *name = name[..name.floor_char_boundary(max_bytes)].into();
        }
    }
}

impl<T: WireName> From<T> for Named<T> {
    fn from(value: T) -> Self {
        Self::Known(value)
    }
}

impl<T: WireName> From<&str> for Named<T> {
    fn from(name: &str) -> Self {
        T::from_name(name).map_or_else(|| Self::Other(name.into()), Self::Known)
    }
}

impl<T: WireName> FromStr for Named<T> {
    type Err = Infallible;

    fn from_str(name: &str) -> Result<Self, Infallible> {
        Ok(name.into())
    }
}

impl<T: WireName> PartialEq<T> for Named<T> {
    fn eq(&self, value: &T) -> bool {
        self.known() == Some(*value)
    }
}

impl<T: WireName> Ord for Named<T> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

impl<T: WireName> PartialOrd for Named<T> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<T: WireName> fmt::Display for Named<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl<T: WireName> Serialize for Named<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// The schema allows any string, since the list of names may grow.
impl<T: WireName> JsonSchema for Named<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        String::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}
