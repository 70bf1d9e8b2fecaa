//! The kinds of finding. Each has one row here, which says all that its views need to know of it: its rank, its
//! level, the name of its alert, and how long it must last. The doc comments are published in the JSON Schema.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AlertKind, Level};

/// What all findings of one kind have in common.
#[derive(Clone, Copy)]
pub struct Properties {
    pub level: Level,
    /// Whether it says that a mount does not give its users their data, so that it is a value of `health` too.
    pub is_health: bool,
    /// A fault that passes sooner than this is part of normal work, and is no finding at all.
    pub settles_after: Duration,
    /// The alert is raised once the fault has lasted this long.
    pub alerts_after: Duration,
    /// The finding stays open this long after its fault has gone, so that one which comes and goes is one alert.
    pub lingers_for: Duration,
    /// The name of its alert, if that is not the finding's own.
    alert: Option<AlertKind>,
}

const WARNING: Properties = Properties {
    level: Level::Warn,
    is_health: false,
    settles_after: Duration::ZERO,
    alerts_after: Duration::ZERO,
    lingers_for: Duration::ZERO,
    alert: None,
};
const ERROR: Properties = Properties { level: Level::Error, ..WARNING };

impl Properties {
    const fn health(self) -> Self {
        Self { is_health: true, ..self }
    }

    const fn settles_ms(self, milliseconds: u64) -> Self {
        Self { settles_after: Duration::from_millis(milliseconds), ..self }
    }

    const fn alerts_ms(self, milliseconds: u64) -> Self {
        Self { alerts_after: Duration::from_millis(milliseconds), ..self }
    }

    const fn lingers_ms(self, milliseconds: u64) -> Self {
        Self { lingers_for: Duration::from_millis(milliseconds), ..self }
    }

    const fn alert(self, kind: AlertKind) -> Self {
        Self { alert: Some(kind), ..self }
    }
}

macro_rules! kinds {
    ($($(#[doc = $doc:literal])+ $name:ident = $properties:expr;)+) => {
        /// What a finding is about. These are in the order of their severity, the most severe first.
        #[derive(
            Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize, Deserialize, JsonSchema,
            strum::Display, strum::IntoStaticStr, strum::VariantArray,
        )]
        #[serde(rename_all = "snake_case")]
        #[strum(serialize_all = "snake_case")]
        pub enum FindingKind {
            $($(#[doc = $doc])+ $name,)+
        }

        impl FindingKind {
            pub const fn properties(self) -> Properties {
                match self {
                    $(Self::$name => $properties,)+
                }
            }
        }
    };
}

kinds! {
    /// The filesystem has shut down, or its device has gone.
    Failed = ERROR.health().alerts_ms(400).alert(AlertKind::FilesystemFailed);
    /// The kernel has made the filesystem read-only after an error.
    ReadOnly = ERROR.health().alerts_ms(400).alert(AlertKind::FilesystemFailed);
    /// The filesystem is frozen, or its device is suspended or finishes nothing while requests wait.
    Stalled = ERROR.health().alert(AlertKind::FilesystemStalled);
    /// The filesystem's server does not answer.
    Unresponsive = ERROR.health();
    // A server that stops in good order closes its connection a moment before it unmounts.
    /// The filesystem's FUSE server has exited.
    Disconnected = ERROR.health().settles_ms(400).alert(AlertKind::FuseDisconnected);
    /// The server no longer has the mounted directory.
    Stale = ERROR.health().alerts_ms(1000);
    /// The server refuses this node: its export is revoked, or Ceph has evicted its client.
    Denied = ERROR.health().alerts_ms(1000);
    /// The filesystem, or the volume's quota on it, has no room for more data or for more files.
    Full = ERROR.health().alerts_ms(2000).lingers_ms(4000);
    // The first error often stops the filesystem a moment later, and that is then the fault.
    /// Programs get I/O errors from the filesystem, or it has recorded damage since it was mounted.
    IoErrors = ERROR.health().alerts_ms(2000);
    // Its alert comes after `--blocked-after`.
    /// A process has waited long for the filesystem, although its server or its device seems well.
    Blocked = ERROR.health().lingers_ms(2000);
    // kubelet unmounts a pod's volumes a moment after its processes have gone.
    /// A pod's volume is a bare directory on the node's own disk.
    Unbacked = ERROR.health().settles_ms(2000);
    /// A mount call has not returned.
    CallStuck = ERROR;
    /// A mount on one target has failed three times in a row.
    MountFailing = ERROR;
    /// A container still has an old mount, although the host has mounted something else on its source.
    Replaced = ERROR.health().alerts_ms(2000);
    /// The filesystem completes its requests, but they have long been slow.
    Slow = WARNING.health();
    /// The source of a bind, or a layer of an overlay, has been deleted.
    SourceDeleted = WARNING.health().alerts_ms(2000);
    /// The filesystem works, but has lost a path or a mirror, or its thin pool is nearly full.
    Degraded = WARNING.alerts_ms(3000);
    /// An NFS server has not taken the writes of a volume that is to go, or those writes are lost.
    WritesUnflushed = WARNING;
    /// Mounts are stacked on one path, or a namespace is near the limit on their number.
    Pileup = WARNING.alert(AlertKind::MountPileup);
    /// A program keeps making mounts on new paths, and leaves them behind.
    Leak = WARNING.alert(AlertKind::MountLeak);
    /// A program repeats a failing mount call without backing off.
    RetryStorm = WARNING;
    /// A program has lost the exit status of a mount helper.
    ChildStolen = WARNING;
    /// A pod has ended or gone, and still has mounts.
    Orphaned = WARNING.settles_ms(2000).alerts_ms(120_000);
}

impl FindingKind {
    pub fn level(self) -> Level {
        self.properties().level
    }

    /// The kind of its alert. That of `unresponsive` is another if the type of server has a name of its own.
    pub fn alert(self) -> AlertKind {
        self.properties().alert.unwrap_or(AlertKind::Of(self))
    }
}
