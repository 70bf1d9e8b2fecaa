//! Compares the options of a superblock with those that a request names.
//!
//! Most filesystems negotiate, rename or hide their options, so that a difference in mountinfo
//! proves nothing. Only those are compared whose printed form is known.

use std::collections::BTreeSet;

use mountscope_model::{
    event::{Text, unescape},
    fstype::{Driver, FsType},
    options::{Flags, Switches, size_in, value_of},
    table::{Mount, Table, split_option, split_options},
};

use super::{Difference, require};

/// The flags of a superblock that every table source shows, apart from `ro`.
const SHOWN_FLAGS: Flags = Flags::SYNC.union(Flags::DIRSYNC).union(Flags::LAZYTIME);
/// The options that choose which data a mount shows, and set nothing in its superblock.
const SELECTORS: [&[u8]; 4] = [b"subvol", b"subvolid", b"offset", b"sizelimit"];
/// The options of tmpfs that [`Tmpfs`] reads.
const OF_TMPFS: [&[u8]; 7] =
    [b"size", b"nr_blocks", b"nr_inodes", b"mode", b"uid", b"gid", b"huge"];

/// The options that protect the traffic of NFS, each with its values from the weakest to the strongest.
const NFS_SECURITY: [(&str, &[&str]); 2] = [
    ("sec", &["none", "null", "sys", "krb5", "krb5i", "krb5p"]),
    ("xprtsec", &["none", "tls", "mtls"]),
];

/// What a mount may have for a setting that the request does not name.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Unnamed {
    /// This holds for a mount that the executor made, and for one of kubelet's volumes.
    MustBeDefault,
    MayBeAnything,
}

pub fn printed_options(mount: &Mount) -> Vec<Text> {
    let options = mount.super_options.iter().flat_map(|options| split_options(options));
    options.map(|option| Text::copy(&unescape(option))).collect()
}

/// The first superblock option of the request, such as `sync` or `async`, that is not in effect.
pub fn unmet_flag(mount: &Mount, asked: Switches) -> Option<&'static str> {
    let present = Flags::of_mount(mount.super_options.as_ref()?);
    let missing = (asked.on - present) & SHOWN_FLAGS;
    let extra = asked.off & present & SHOWN_FLAGS;
    missing.names().chain(extra.opposite_names()).next()
}

/// Returns a warning if the kernel may have ignored some of a mount's options. When a filesystem is
/// mounted a second time, the new mount gets the existing superblock, whatever options it names.
/// The warning lists those that mountinfo does not show.
pub fn ignored_by_kernel(
    mount: &Mount,
    flags: Switches,
    options: &[Text],
    table: &Table,
) -> Option<String> {
    table
        .of_dev(mount.dev)
        .next()
        .filter(|oldest| *oldest != mount.uid && mount.super_options.is_some())?;
    let printed = printed_options(mount);
    // NFS shares a superblock only if its options are the same.
    let is_unseen = |option: &&Text| {
        mount.is_on_disk()
            && !SELECTORS.contains(&split_option(option).0)
            && !printed.contains(option)
    };
    let keys = options
        .iter()
        .filter(is_unseen)
        .map(|option| Text::copy(split_option(option).0).to_string());
    let names: Vec<String> =
        unmet_flag(mount, flags).map(str::to_owned).into_iter().chain(keys).collect();
    (!names.is_empty()).then(|| {
        format!(
            "the filesystem was mounted already, so these options may have no effect: {}",
            names.join(", ")
        )
    })
}

/// Compares the options that were `asked` for with those that mountinfo has `printed`, for tmpfs,
/// NFS and the journal of a disk.
pub fn compare_printed(
    fstype: &str,
    asked: &[Text],
    printed: &[Text],
    unnamed: Unnamed,
) -> Result<(), Difference> {
    let needs_defaults = unnamed == Unnamed::MustBeDefault;
    let other = |key: &str| format!("has a different value for the option {key}");
    let driver = FsType::named(fstype).driver;
    if driver == Driver::Tmpfs {
        let wanted = Tmpfs::read(asked);
        let present = Tmpfs::read(printed);
        let mut pairs = wanted.0.iter().zip(&present.0);
        let differing = pairs.find(|(wanted, present)| {
            (wanted.is_named || needs_defaults) && wanted.value != present.value
        });
        return differing.map_or(Ok(()), |(wanted, _)| Err(other(wanted.key)));
    }
    if driver != Driver::Nfs {
        // ext4 prints its journalling mode under the name that selects it, unless that is the default.
        let modes = value_of(asked, "data").zip(value_of(printed, "data"));
        return require(modes.is_none_or(|(wanted, present)| wanted == present), || other("data"));
    }

    let version = value_of(asked, "vers").or(value_of(asked, "nfsvers"));
    let has_version = version
        .zip(value_of(printed, "vers"))
        .is_none_or(|(wanted, present)| present.starts_with(wanted));
    require(has_version, || other("vers"))?;
    let recovery = |options: &[Text]| {
        let is_mode = |option: &&Text| matches!(&***option, b"hard" | b"soft" | b"softerr");
        options.iter().rfind(is_mode).cloned()
    };
    let modes = recovery(asked).or(needs_defaults.then(|| "hard".into())).zip(recovery(printed));
    if let Some((wanted, present)) = modes.filter(|(wanted, present)| wanted != present) {
        return Err(format!("is {present}, and {wanted} was asked for"));
    }
    // Unlike `require_security`, this also finds a stronger flavour. For kubelet that is only a warning.
    let flavours = value_of(asked, "sec").zip(value_of(printed, "sec"));
    require(
        flavours.is_none_or(|(list, present)| {
            list.split(|byte| *byte == b':').any(|one| one == present)
        }),
        || other("sec"),
    )
}

/// Checks that an NFS mount protects its traffic at least as well as the options `asked` for would.
pub fn require_security(asked: &[Text], printed: &[Text]) -> Result<(), Difference> {
    for (key, levels) in NFS_SECURITY {
        let Some(wanted) = value_of(asked, key) else { continue };
        let present = value_of(printed, key).unwrap_or(b"none");
        let rank = |name: &[u8]| levels.iter().position(|level| level.as_bytes() == name);
        // Any one of a list will do, and an unknown level only matches itself.
        let is_met = |level: &[u8]| {
            level == present
                || rank(level).zip(rank(present)).is_some_and(|(wanted, has)| has >= wanted)
        };
        require(wanted.split(|byte| *byte == b':').any(is_met), || {
            format!("has a weaker setting of the option {key} than was asked for")
        })?;
    }
    Ok(())
}

/// Compares a request's options with those of the `earlier` request that made the mount. This
/// covers the options that cannot be checked against mountinfo.
pub fn compare_unprinted(fstype: &str, asked: &[Text], earlier: &[Text]) -> Result<(), Difference> {
    let is_unsettled = |option: &&Text| {
        let key = split_option(option).0;
        !(SELECTORS.contains(&key)
            || FsType::named(fstype).driver == Driver::Tmpfs && OF_TMPFS.contains(&key))
    };
    let [asked, earlier] = [asked, earlier]
        .map(|options| options.iter().filter(is_unsettled).collect::<BTreeSet<_>>());
    asked.symmetric_difference(&earlier).next().map_or(Ok(()), |option| {
        Err(format!(
            "was given a different setting of the option {}",
            Text::copy(split_option(option).0)
        ))
    })
}

struct Setting {
    key: &'static str,
    is_named: bool,
    /// The value as a number, or `None` if it could not be parsed.
    value: Option<u64>,
}

/// The settings of a tmpfs as numbers, with the kernel's defaults for those that are not named.
struct Tmpfs([Setting; 6]);

impl Tmpfs {
    fn read(options: &[Text]) -> Self {
        let page = rustix::param::page_size() as u64;
        let memory = nix::sys::sysinfo::sysinfo().map_or(0, |system| system.ram_total());
        let setting = |key, default, parse: &dyn Fn(&[u8]) -> Option<u64>| {
            let text = value_of(options, key);
            Setting { key, is_named: text.is_some(), value: text.map_or(Some(default), parse) }
        };
        let pages = |size: &[u8]| match size.strip_suffix(b"%") {
            Some(percent) => Some((memory.checked_mul(size_in(percent)?)? / 100).div_ceil(page)),
            None => Some(size_in(size)?.div_ceil(page)),
        };
        let octal = |mode: &[u8]| u64::from_str_radix(str::from_utf8(mode).ok()?, 8).ok();
        let policies: [&[u8]; 4] = [b"never", b"always", b"within_size", b"advise"];
        let policy = |name: &[u8]| Some(policies.iter().position(|known| *known == name)? as u64);
        // The later of `size` and `nr_blocks` counts.
        let mut keys = options.iter().map(|option| split_option(option).0);
        let is_in_blocks =
            keys.rfind(|key| matches!(*key, b"size" | b"nr_blocks")) == Some(b"nr_blocks");
        let half = memory / page / 2;
        Self([
            if is_in_blocks {
                setting("nr_blocks", half, &size_in)
            } else {
                setting("size", half, &pages)
            },
            setting("nr_inodes", half, &size_in),
            setting("mode", 0o1777, &octal),
            setting("uid", 0, &size_in),
            setting("gid", 0, &size_in),
            setting("huge", 0, &policy),
        ])
    }
}
