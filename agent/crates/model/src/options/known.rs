//! The table of the options that mount(8) interprets by itself. Any other is the filesystem's.

use super::{Flags, Propagation};

/// What an option asks for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Meaning {
    Set(Flags),
    Clear(Flags),
    /// Sets the flag, and in a remount sets it in the mounts below the target too, as
    /// `ro=recursive` does. An rbind applies its flags to the whole tree anyway.
    SetInTree(Flags),
    /// Sets these flags and is passed on to a helper, as `user` does.
    Implies(Flags),
    Bind {
        recursive: bool,
    },
    Remount,
    Propagate(Propagation),
    /// The source is to be mounted through a loop device.
    Loop,
    /// The value is the mode of the directories that are made for the target.
    DirectoryMode,
    /// The value is a directory of the filesystem, which is mounted in place of its root.
    Subdirectory,
    /// The option means nothing to the kernel, but mount(8) passes it on to a helper.
    ForHelper,
    /// The option is meant for mount(8), an init system or a person, and changes nothing in the
    /// mount.
    Ignored,
    /// The option would change the mount in a way that the executor does not implement. It is
    /// refused, since ignoring it would give the caller another mount than was asked for.
    Unsupported,
}

/// How an option is written.
#[derive(Clone, Copy)]
enum Spelling {
    Word(&'static str),
    /// This word, `=` and a value.
    Valued(&'static str),
    /// Anything that begins with this.
    Prefix(&'static str),
}

use Meaning::{
    Bind, Clear, DirectoryMode, ForHelper, Ignored, Implies, Loop, Propagate, Remount, Set,
    SetInTree, Subdirectory, Unsupported,
};
use Spelling::{Prefix, Valued, Word};

const OWNER_FLAGS: Flags = Flags::NOSUID.union(Flags::NODEV);
const USER_FLAGS: Flags = OWNER_FLAGS.union(Flags::NOEXEC);

/// The meaning of each option. The first row that matches applies.
const OPTIONS: &[(Spelling, Meaning)] = &[
    (Word("ro"), Set(Flags::READ_ONLY)),
    (Word("rw"), Clear(Flags::READ_ONLY)),
    (Word("nosuid"), Set(Flags::NOSUID)),
    (Word("suid"), Clear(Flags::NOSUID)),
    (Word("nodev"), Set(Flags::NODEV)),
    (Word("dev"), Clear(Flags::NODEV)),
    (Word("noexec"), Set(Flags::NOEXEC)),
    (Word("exec"), Clear(Flags::NOEXEC)),
    (Word("nosymfollow"), Set(Flags::NOSYMFOLLOW)),
    (Word("symfollow"), Clear(Flags::NOSYMFOLLOW)),
    (Word("relatime"), Set(Flags::RELATIME)),
    (Word("norelatime"), Clear(Flags::RELATIME)),
    (Word("noatime"), Set(Flags::NOATIME)),
    (Word("atime"), Clear(Flags::NOATIME)),
    (Word("strictatime"), Set(Flags::STRICTATIME)),
    (Word("nostrictatime"), Clear(Flags::STRICTATIME)),
    (Word("nodiratime"), Set(Flags::NODIRATIME)),
    (Word("diratime"), Clear(Flags::NODIRATIME)),
    (Word("sync"), Set(Flags::SYNC)),
    (Word("async"), Clear(Flags::SYNC)),
    (Word("dirsync"), Set(Flags::DIRSYNC)),
    (Word("mand"), Set(Flags::MAND)),
    (Word("nomand"), Clear(Flags::MAND)),
    (Word("lazytime"), Set(Flags::LAZYTIME)),
    (Word("nolazytime"), Clear(Flags::LAZYTIME)),
    (Word("silent"), Set(Flags::SILENT)),
    (Word("loud"), Clear(Flags::SILENT)),
    (Word("iversion"), Set(Flags::I_VERSION)),
    (Word("noiversion"), Clear(Flags::I_VERSION)),
    (Word("ro=recursive"), SetInTree(Flags::READ_ONLY)),
    (Word("nosuid=recursive"), SetInTree(Flags::NOSUID)),
    (Word("nodev=recursive"), SetInTree(Flags::NODEV)),
    (Word("noexec=recursive"), SetInTree(Flags::NOEXEC)),
    (Valued("ro"), Unsupported),
    (Valued("rw"), Unsupported),
    (Word("user"), Implies(USER_FLAGS)),
    (Word("users"), Implies(USER_FLAGS)),
    (Word("owner"), Implies(OWNER_FLAGS)),
    (Word("group"), Implies(OWNER_FLAGS)),
    (Word("bind"), Bind { recursive: false }),
    (Word("rbind"), Bind { recursive: true }),
    (Word("remount"), Remount),
    // Propagation is always set on the whole tree, so `shared` is `rshared`.
    (Word("private"), Propagate(Propagation::Private)),
    (Word("rprivate"), Propagate(Propagation::Private)),
    (Word("slave"), Propagate(Propagation::Slave)),
    (Word("rslave"), Propagate(Propagation::Slave)),
    (Word("shared"), Propagate(Propagation::Shared)),
    (Word("rshared"), Propagate(Propagation::Shared)),
    (Word("unbindable"), Propagate(Propagation::Unbindable)),
    (Word("runbindable"), Propagate(Propagation::Unbindable)),
    (Word("loop"), Loop),
    (Valued("X-mount.mkdir"), DirectoryMode),
    (Valued("x-mount.mkdir"), DirectoryMode),
    (Valued("X-mount.subdir"), Subdirectory),
    // To SMB helpers, `user=NAME` is the account to log in with.
    (Valued("user"), ForHelper),
    (Word("_netdev"), ForHelper),
    (Word("nofail"), ForHelper),
    (Word("defaults"), Ignored),
    (Word("auto"), Ignored),
    (Word("noauto"), Ignored),
    (Word("nouser"), Ignored),
    (Word("nousers"), Ignored),
    (Word("noowner"), Ignored),
    (Word("nogroup"), Ignored),
    (Word("comment"), Ignored),
    (Valued("comment"), Ignored),
    (Valued("helper"), Ignored),
    (Valued("uhelper"), Ignored),
    (Word("move"), Unsupported),
    (Valued("loop"), Unsupported),
    (Prefix("verity."), Unsupported),
    (Valued("X-mount.idmap"), Unsupported),
    (Valued("X-mount.owner"), Unsupported),
    (Valued("X-mount.group"), Unsupported),
    (Valued("X-mount.mode"), Unsupported),
    (Valued("X-mount.auto-fstypes"), Unsupported),
    (Prefix("x-"), Ignored),
    (Prefix("X-"), Ignored),
];

pub fn meaning_of(option: &[u8]) -> Option<Meaning> {
    let fits = |spelling: Spelling| match spelling {
        Word(word) => option == word.as_bytes(),
        Valued(key) => {
            option.strip_prefix(key.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
        }
        Prefix(start) => option.starts_with(start.as_bytes()),
    };
    OPTIONS.iter().find(|(spelling, _)| fits(*spelling)).map(|(_, meaning)| *meaning)
}

/// The options that are a fixed word.
pub fn words() -> impl Iterator<Item = &'static str> {
    OPTIONS.iter().filter_map(|(spelling, _)| match spelling {
        Word(word) => Some(*word),
        _ => None,
    })
}

pub fn flag_set_by(option: &[u8]) -> Option<Flags> {
    match meaning_of(option)? {
        Set(flag) => Some(flag),
        _ => None,
    }
}

/// The option that turns one flag on or off. `dirsync` cannot be turned off.
pub fn name_for(wanted: Meaning) -> Option<&'static str> {
    OPTIONS.iter().find_map(|(spelling, meaning)| match spelling {
        Word(word) if *meaning == wanted => Some(*word),
        _ => None,
    })
}
