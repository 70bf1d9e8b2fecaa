//! A filesystem context: the kernel's object for a superblock that is being set up or changed.

use std::{
    fmt::Display,
    os::fd::{AsFd, OwnedFd},
};

use mountscope_model::{
    event::{Syscall, Text, error_hint},
    fstype::FsType,
    options::{Flags, Switches, unquoted},
    secrets,
    table::split_option,
};
use rustix::{
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, FsPickFlags, fsconfig_create, fsconfig_reconfigure,
        fsconfig_set_fd, fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, fspick,
    },
    thread::set_name,
};

use crate::{
    jobs::errors::{cannot, refusal},
    protocol::{JobError, WORKER_NAME},
};

/// The longest key or value that fsconfig takes.
const MAX_VALUE_BYTES: usize = 255;

pub struct Context<'a> {
    handle: OwnedFd,
    /// The request's secret options. They are set in the context, and masked in the kernel's
    /// messages.
    secrets: &'a [Text],
    /// The source, once it is set. Its secrets are masked in the kernel's messages too.
    source: Text,
}

/// Whether an option, or `source=...`, is short enough to be set in a context.
pub fn fits(option: &[u8]) -> bool {
    let (key, value) = split_option(option);
    key.len().max(value.map_or(0, |value| unquoted(value).len())) <= MAX_VALUE_BYTES
}

/// Runs `calls` under the name that keeps their options out of the events, if there are `secrets`.
pub fn with_options_hidden<T>(
    secrets: &[Text],
    calls: impl FnOnce() -> Result<T, JobError>,
) -> Result<T, JobError> {
    if secrets.is_empty() {
        return calls();
    }
    set_name(secrets::NAME_WITH_SECRETS).map_err(cannot("hide the secret options"))?;
    let result = calls();
    // The result must be reported whatever happens, since the calls may have made a mount.
    let _ = set_name(WORKER_NAME);
    result
}

impl<'a> Context<'a> {
    pub fn for_new(fstype: &str, secrets: &'a [Text]) -> Result<Self, JobError> {
        let (family, subtype) = fstype.split_once('.').unwrap_or((fstype, ""));
        let handle = fsopen(family, FsOpenFlags::FSOPEN_CLOEXEC).map_err(|errno| {
            let hint = error_hint(Syscall::Fsopen, nix::Error::ENODEV)
                .filter(|_| errno == Errno::NODEV)
                .map(|hint| {
                    if FsType::named(fstype).needs_no_helper() {
                        hint.to_owned()
                    } else {
                        format!("{hint}, or install mount.{fstype}")
                    }
                });
            refusal(errno, format_args!("use the type {fstype}"), hint.as_deref())
        })?;
        let context = Self { handle, secrets, source: Text::default() };
        if !subtype.is_empty() {
            context.set_value(b"subtype", Some(subtype.as_bytes()))?;
        }
        Ok(context)
    }

    pub fn for_mounted(mount: &OwnedFd, secrets: &'a [Text]) -> Result<Self, JobError> {
        let flags = FsPickFlags::FSPICK_CLOEXEC | FsPickFlags::FSPICK_EMPTY_PATH;
        let handle =
            fspick(mount, "", flags).map_err(cannot("open the filesystem for a remount"))?;
        Ok(Self { handle, secrets, source: Text::default() })
    }

    /// Sets the flags that belong to a superblock, then the options, then the secrets.
    pub fn configure(&self, flags: Switches, options: &[Text]) -> Result<(), JobError> {
        let on = flags.on & Flags::OF_SUPERBLOCK;
        let off = flags.off & Flags::OF_SUPERBLOCK;
        for name in on.names().chain(off.opposite_names()) {
            self.set_value(name.as_bytes(), None)?;
        }
        for (key, value) in options.iter().map(|option| split_option(option)) {
            self.set_value(key, value.map(unquoted))?;
        }
        // A secret is never part of a comma-separated list, so any quotes around it belong to its
        // value.
        with_options_hidden(self.secrets, || {
            self.secrets.iter().zip(1..).try_for_each(|(secret, number)| {
                let (key, value) = split_option(secret);
                self.set(key, value, format_args!("secret option {number}"))
            })
        })
    }

    pub fn set_source(&mut self, source: &Text) -> Result<(), JobError> {
        self.source = source.clone();
        self.set_value(b"source", Some(source))
    }

    pub fn set_value(&self, key: &[u8], value: Option<&[u8]>) -> Result<(), JobError> {
        self.set(key, value, format_args!("the option {}", Text::copy(key)))
    }

    /// `name` is what an error calls the option.
    fn set(&self, key: &[u8], value: Option<&[u8]>, name: impl Display) -> Result<(), JobError> {
        let result = match value {
            Some(value) => fsconfig_set_string(&self.handle, key, value),
            None => fsconfig_set_flag(&self.handle, key),
        };
        result.map_err(|errno| {
            // The kernel refuses a long value before the filesystem sees it, so the log gives no
            // reason.
            let is_long = value.is_some_and(|value| value.len() > MAX_VALUE_BYTES);
            let hint = is_long.then_some("a value can be 255 bytes long at most here");
            self.refusal(errno, &format!("set {name}"), hint)
        })
    }

    /// Tries to set the option `key` to an open directory, and says whether the filesystem accepted
    /// that.
    pub fn try_set_directory(&self, key: &str, directory: &OwnedFd) -> bool {
        fsconfig_set_fd(&self.handle, key, directory.as_fd())
            .inspect_err(|_| drop(self.log()))
            .is_ok()
    }

    /// Makes the superblock, and a detached mount of it. `hint` explains an errno of the first step.
    pub fn mount(
        self,
        flags: Flags,
        doing: &str,
        hint: impl Fn(Errno) -> Option<&'static str>,
    ) -> Result<OwnedFd, JobError> {
        fsconfig_create(&self.handle).map_err(|errno| self.refusal(errno, doing, hint(errno)))?;
        fsmount(&self.handle, FsMountFlags::FSMOUNT_CLOEXEC, flags.attributes())
            .map_err(|errno| self.refusal(errno, doing, None))
    }

    pub fn reconfigure(
        self,
        doing: &str,
        hint: impl Fn(Errno) -> Option<&'static str>,
    ) -> Result<(), JobError> {
        fsconfig_reconfigure(&self.handle).map_err(|errno| self.refusal(errno, doing, hint(errno)))
    }

    /// Reads and removes the messages that the kernel has logged in this context.
    fn log(&self) -> String {
        let mut lines = Vec::new();
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = rustix::io::read(&self.handle, &mut buffer) {
            // Each message begins with a letter for its level and a space.
            lines.push(buffer[length.min(2)..length].to_vec());
        }
        secrets::scrub(&lines.join(&b'\n'), &self.source, self.secrets)
    }

    fn refusal(&self, errno: Errno, doing: &str, hint: Option<&str>) -> JobError {
        let log = self.log();
        let details: Vec<&str> =
            [Some(&*log), hint].into_iter().flatten().filter(|detail| !detail.is_empty()).collect();
        refusal(errno, doing, Some(&details.join("; ")))
    }
}
