//! The health of a mount or a volume: the kind of its worst finding, if it has one.

use strum::VariantArray;

use super::{FindingKind, named::one_of_names};

/// The worse sorts first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Health {
    Faulty(FindingKind),
    /// It could not be checked.
    Unknown,
    /// It was checked, and nothing is wrong.
    Ok,
}

impl Health {
    /// The health that a finding of this kind gives its mounts, unless it is about something else.
    pub fn of(kind: FindingKind) -> Option<Self> {
        kind.properties().is_health.then_some(Self::Faulty(kind))
    }

    pub fn all() -> Vec<Self> {
        let faulty = FindingKind::VARIANTS.iter().copied().filter_map(Self::of);
        faulty.chain([Self::Unknown, Self::Ok]).collect()
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Faulty(kind) => kind.into(),
            Self::Unknown => "unknown",
            Self::Ok => "ok",
        }
    }
}

one_of_names!(Health);
