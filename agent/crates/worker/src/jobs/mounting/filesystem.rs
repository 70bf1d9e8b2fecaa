//! Mounts a filesystem by syscall. Nothing is ever formatted or repaired.
//!
//! The new mount API is used where it can be, because it says why it refuses something. It takes
//! no value of more than 255 bytes, so a request with one goes through mount(2).

use std::{ffi::CString, os::fd::OwnedFd};

use mountscope_model::{
    event::Text,
    options::{Flags, Switches, unquoted, value_of},
    secrets,
    table::split_option,
};
use mountscope_sys::mount_api::Reach;
use rustix::{
    fs::{self, Mode, OFlags, ResolveFlags},
    io::Errno,
};

use super::{
    attributes,
    context::{self, Context},
    overlay::OpenLayers,
};
use crate::{
    jobs::{
        errors::{cannot, refusal},
        lookup::{
            paths,
            target::{Target, TargetKind},
        },
    },
    protocol::JobError,
    spec::Filesystem,
};

pub enum Built {
    Detached(OwnedFd),
    /// The mount was made by mount(2), which has attached it to the target already.
    Attached,
}

pub fn build(
    what: &Filesystem,
    flags: Flags,
    layers: &OpenLayers,
    target: &Target<'_>,
) -> Result<Built, JobError> {
    let source = Text::from([b"source=", &*what.source].concat());
    let mut given = what.options.iter().chain(&what.secrets).chain([&source]);
    // `sloppy` needs mount(2) too. With it, NFS answers an unknown option with a result that the
    // new API does not expect.
    let fits = given.all(|option| context::fits(option) && **option != *b"sloppy");
    if fits {
        let context = Context::for_new(&what.fstype, &what.secrets)?;
        if layers.try_set(&context)? {
            return detached(context, what, flags).map(Built::Detached);
        }
    }
    attach_by_old_api(what, flags, layers, target).map(|()| Built::Attached)
}

pub fn detached(
    mut context: Context<'_>,
    what: &Filesystem,
    flags: Flags,
) -> Result<OwnedFd, JobError> {
    context.set_source(&what.source)?;
    context.configure(Switches::turning_on(flags), &what.options)?;
    let whole = context.mount(flags, &doing(what), |errno| hint(errno, what))?;
    let Some(subdirectory) = &what.subdirectory else { return Ok(whole) };
    attributes::clone(open_subdirectory(&whole, subdirectory)?, Reach::Mount).map_err(|errno| {
        let hint = (errno == Errno::INVAL).then_some("X-mount.subdir needs Linux 6.15");
        refusal(errno, format_args!("mount the directory {subdirectory}"), hint)
    })
}

/// Opens a directory of the detached mount `whole`. Symlinks on the way cannot lead out of that
/// mount.
fn open_subdirectory(whole: &OwnedFd, subdirectory: &Text) -> Result<OwnedFd, JobError> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    fs::openat2(whole, &**subdirectory, flags, Mode::empty(), ResolveFlags::IN_ROOT)
        .map_err(cannot(format_args!("open the directory {subdirectory} of the filesystem")))
}

fn attach_by_old_api(
    what: &Filesystem,
    flags: Flags,
    layers: &OpenLayers,
    target: &Target<'_>,
) -> Result<(), JobError> {
    let refuse = |why: &str| {
        Err(JobError::Malformed(format!(
            "with `sloppy`, or a source or a value of more than 255 bytes, {why}"
        )))
    };
    if what.subdirectory.is_some() {
        return refuse("X-mount.subdir cannot be used");
    }
    if what.secrets.iter().any(|secret| secret.contains(&b',')) {
        return refuse("a secret cannot hold a comma");
    }
    // Quotes are needed only around a comma, and most filesystems would take them as text.
    let plain = |option: &Text| match split_option(option) {
        (key, Some(value)) if !value.contains(&b',') => [key, b"=", unquoted(value)].concat(),
        _ => option.to_vec(),
    };
    let layer_options = layers.as_options();
    let options = layer_options.iter().chain(&what.options).map(plain);
    let data = options
        .chain(what.secrets.iter().map(|secret| secret.to_vec()))
        .collect::<Vec<_>>()
        .join(&b',');
    // The kernel would cut off whatever does not fit in a page, and say nothing.
    let limit = rustix::param::page_size() - 1;
    if data.len() > limit {
        return refuse(&format!("all options together can be {limit} bytes long at most"));
    }
    let Ok(data) = CString::new(data) else { return refuse("an option cannot hold a NUL") };
    let place = target.open(TargetKind::Directory)?;
    context::with_options_hidden(&what.secrets, || {
        rustix::mount::mount(
            &*what.source,
            paths::pinned(&place),
            &what.fstype,
            flags.for_old_api(),
            &*data,
        )
        .map_err(|errno| {
            refusal(errno, doing(what), hint(errno, what).or(Some("dmesg may say more")))
        })
    })
}

fn doing(what: &Filesystem) -> String {
    let source = Text::copy(&secrets::mask_source(&what.source, what.fstype.as_bytes()));
    format!("mount {source} as {}", what.fstype)
}

fn hint(errno: Errno, what: &Filesystem) -> Option<&'static str> {
    let uses_kerberos =
        value_of(&what.options, "sec").is_some_and(|flavour| flavour.starts_with(b"krb5"));
    match errno {
        Errno::INVAL | Errno::ACCESS | Errno::PERM if what.is_nfs() && uses_kerberos => {
            Some("Kerberos needs rpc.gssd to run on this machine, with a keytab")
        }
        _ if !what.source.starts_with(b"/dev/") => None,
        Errno::INVAL => Some(
            "the device may be blank, damaged or of another type; \
             it was not formatted, and dmesg may say more",
        ),
        Errno::ROFS | Errno::ACCESS => Some("the device may be write-protected"),
        Errno::BUSY => Some(
            "the device is in use, or is mounted writable elsewhere; \
             for a read-only view of such a mount, bind it with ro",
        ),
        _ => None,
    }
}
