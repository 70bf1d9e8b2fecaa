//! Whether the mount on a target is what a request asks for: the same data, with the same access.
//!
//! The facts come from a worker, and from table entries that the kernel has just confirmed. No I/O
//! happens here.

mod bind;
mod filesystem;
mod propagation;
mod settings;
mod volume;

pub use filesystem::{has_layers, has_source};
use mountscope_model::{
    options::{Flags, Switches},
    table::{Mount, Table},
};
use mountscope_worker::{
    protocol::{Examination, READ_ONLY_SUBVOLUME, read_only_subvolume_warning},
    spec::{MountSpec, Mountable},
};
pub use propagation::{PropagationMatch, compare_propagation};
pub use settings::{ignored_by_kernel, printed_options, unmet_flag};

use super::records::Record;

/// How a mount differs from a request, in words that can follow "it".
pub type Difference = String;

/// All that is needed to compare a mount with a request.
pub struct Comparison<'a> {
    /// The mount that is on the target.
    pub present: &'a Mount,
    /// What the request asks for. Its sources must have their symlinks resolved.
    pub spec: &'a MountSpec,
    /// What a worker found at the target and at the sources.
    pub seen: &'a Examination,
    /// What the executor remembers of this mount, if it made it.
    pub record: Option<&'a Record>,
    pub table: &'a Table,
}

/// Whether writes through this mount fail, because of its own flag or of its superblock.
pub fn is_read_only(mount: &Mount) -> bool {
    mount.has_option(b"ro") || mount.has_read_only_superblock() == Some(true)
}

/// Returns a warning if the request says `rw` of a filesystem that can never be written to, such as
/// squashfs. It is no error, because mount(8) accepts that too.
pub fn never_writable(mount: &Mount, flags: Switches) -> Option<String> {
    (flags.insists_on_writing() && mount.is_read_only_by_design()).then(|| {
        format!("{} is read-only, because this {} cannot be written to", mount.target, mount.fstype)
    })
}

fn require(condition: bool, otherwise: impl FnOnce() -> Difference) -> Result<(), Difference> {
    if condition { Ok(()) } else { Err(otherwise()) }
}

impl Comparison<'_> {
    /// Decides whether the mount satisfies the request. If it does, but falls short in some way,
    /// the result holds a warning.
    pub fn judge(&self) -> Result<Option<String>, Difference> {
        if let Some(what) = self.spec.filesystem() {
            filesystem::compare_data(self, what)?;
            if let Some(publication) = &self.spec.publication {
                return volume::compare(self, publication);
            }
            if what.is_nfs() {
                settings::require_security(&self.seen.options, &printed_options(self.present))?;
            }
        }
        self.judge_exactly()
    }

    /// Looks for any other difference. A filesystem's data and the security of NFS have been compared by now.
    fn judge_exactly(&self) -> Result<Option<String>, Difference> {
        let mut ignored = None;
        let (implied, excuse) = match &self.spec.what {
            Mountable::Bind { source, .. } => {
                let origin = bind::compare(self, source)?;
                // The executor sets `ro` on a bind of a read-only source. So a bind without that
                // flag was writable when it was made, and its source does not excuse it.
                let is_excused = self.present.has_option(b"ro") && is_read_only(origin);
                (
                    Flags::of_mount(&origin.options),
                    is_excused.then(|| format!("{source} is read-only")),
                )
            }
            Mountable::Filesystem(what) => {
                ignored = filesystem::compare_options(self, what)?;
                // FUSE adds these two by itself.
                let added = if self.present.is_fuse() {
                    Flags::NOSUID | Flags::NODEV
                } else {
                    Flags::empty()
                };
                (added, filesystem::excuse_for_read_only(self))
            }
        };
        let warning = self.compare_access(excuse)?;
        self.compare_flags(implied)?;
        if let Some(Record { spec: made_for, .. }) = self.record {
            require(
                made_for.propagation == self.spec.propagation || self.spec.propagation.is_some(),
                || "was made with a propagation that this request does not name".to_owned(),
            )?;
            if let Some((then, now)) =
                made_for.publication.as_ref().zip(self.spec.publication.as_ref())
            {
                require(then.permissions == now.permissions, || {
                    "was made with other mountPermissions".to_owned()
                })?;
            }
        }
        Ok(warning.or(ignored))
    }

    /// Whether a helper made this mount for this very request. A helper may mount under another type
    /// and source than it was given, and add flags.
    fn is_what_our_helper_made(&self) -> bool {
        self.record
            .is_some_and(|record| record.is_by_helper && record.spec == self.spec.without_secrets())
    }

    /// Checks that the mount is read-only or writable as the request asks. A read-only mount can
    /// satisfy a request that says neither `ro` nor `rw`, with a warning, if a new mount would be
    /// read-only too. `excuse` is the reason why it would.
    fn compare_access(&self, excuse: Option<String>) -> Result<Option<String>, Difference> {
        let present = self.present;
        let flags = self.spec.flags;
        if flags.asks_for_read_only() {
            let writable = || "is writable, and read-only was asked for".to_owned();
            return require(present.has_option(b"ro"), writable).map(|()| None);
        }
        if self.seen.is_read_only_subvolume {
            require(!flags.insists_on_writing(), || {
                format!("{READ_ONLY_SUBVOLUME}, and rw was asked for")
            })?;
            return Ok(Some(read_only_subvolume_warning(&present.target)));
        }
        if !is_read_only(present) || present.is_read_only_by_design() {
            return Ok(never_writable(present, flags));
        }
        let from_the_start = || "it has been read-only since it was mounted".to_owned();
        let excuse = match self.record {
            _ if flags.insists_on_writing() => None,
            Some(record) if !record.was_read_only || record.spec.flags.asks_for_read_only() => None,
            // The filesystem or the helper made it read-only, and would do so again.
            Some(record)
                if record.spec == self.spec.without_secrets()
                    && (record.is_by_helper || !present.has_option(b"ro")) =>
            {
                excuse.or_else(|| Some(from_the_start()))
            }
            _ => excuse,
        };
        let what =
            if present.has_option(b"ro") { "is read-only" } else { "has a read-only superblock" };
        let excuse = excuse.ok_or_else(|| format!("{what}, and read-write was asked for"))?;
        Ok(Some(format!("{} is read-only, because {excuse}", present.target)))
    }

    /// Checks the mount's own flags, apart from `ro`. `implied` are the flags that a new mount
    /// would have without being asked.
    fn compare_flags(&self, implied: Flags) -> Result<(), Difference> {
        let is_untouched = self.record.is_some_and(|record| record.options == self.present.options);
        if is_untouched && self.is_what_our_helper_made() {
            return Ok(());
        }
        let asked = self.spec.flags.on;
        let present = Flags::of_mount(&self.present.options);
        let switches = Flags::OF_MOUNT - Flags::ATIMES - Flags::READ_ONLY;
        if let Some(missing) = ((asked - present) & switches).names().next() {
            return Err(format!("lacks {missing}"));
        }
        if let Some(extra) = ((present - asked - implied) & switches).names().next() {
            return Err(format!("has {extra}, which was not asked for"));
        }
        // A request that names no atime mode accepts any, unless it turns the present one off, or
        // the earlier request that made this mount chose it.
        let earlier = self
            .record
            .filter(|_| is_untouched)
            .map_or(Flags::empty(), |record| record.spec.flags.on);
        let is_ruled_out =
            (self.spec.flags.off - implied - Flags::RELATIME).contains(present.atime());
        let matters = (asked | earlier).intersects(Flags::ATIMES) || is_ruled_out;
        require(!matters || present.atime() == asked.atime(), || {
            let [has, wanted] =
                [present, asked].map(|flags| flags.atime().names().collect::<String>());
            format!("has {has}, and {wanted} was asked for")
        })
    }
}
