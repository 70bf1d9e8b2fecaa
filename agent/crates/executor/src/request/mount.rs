//! Checks a request for a mount or a remount.

use mountscope_model::{
    event::Text,
    fstype::{Driver, FsType, split_nfs_source},
    options::{self, Options, Propagation, take_layers},
    requests::MountBody,
    secrets::{check_secret_options, mask_source},
    table::path::PATH_MAX,
};
use mountscope_worker::spec::{DETECT_TYPE, Filesystem, MountSpec, Mountable, RemountSpec, tag_in};

use super::{Action, Request, Timing, require};
use crate::{Failure, roots::Roots};

const MAX_OPTIONS: usize = 256;

impl Request {
    /// Checks a request for a mount or a remount.
    pub fn mount(body: MountBody, roots: &Roots) -> Result<(Self, Timing), Failure> {
        let list = body.options.unwrap_or_default();
        let secrets = body.secret_options.unwrap_or_default();
        require(
            list.len() + secrets.len() <= MAX_OPTIONS,
            "a request can have 256 options at most",
        )?;
        require(
            !list.iter().chain(&secrets).chain(&body.source).any(|text| text.contains(&0)),
            "the source or an option contains a NUL",
        )?;
        require(
            secrets.iter().chain(&body.source).all(|text| text.len() < PATH_MAX),
            "the source and each secret can be 4,095 bytes long at most",
        )?;
        let mut options =
            Options::parse(&list).map_err(|error| Failure::malformed(error.to_string()))?;
        let secrets = check_secret_options(&secrets)
            .map_err(|error| Failure::malformed(error.to_string()))?;
        if options.bind.is_some() {
            options::check_ignored_by_bind(&options.for_filesystem)
                .map_err(|error| Failure::malformed(error.to_string()))?;
        }
        if let Some(word) = &body.propagation {
            let unknown =
                || Failure::malformed("propagation must be private, slave, shared or unbindable");
            options.propagation = Some(options::propagation_named(word).ok_or_else(unknown)?);
        }
        let fstype = body.fstype.filter(|fstype| !fstype.is_empty());
        require(
            fstype.as_deref().is_none_or(is_type_name),
            "fstype may hold only letters, digits, `_`, `-` and single dots, \
             and must begin with a letter or a digit",
        )?;
        let source = body.source.filter(|source| !source.is_empty());
        let flags = options.flags;
        let propagation = options.propagation;
        let directory_mode = options.directory_mode;
        let mount = |what| {
            Action::Mount(MountSpec { what, flags, propagation, directory_mode, publication: None })
        };
        let action = match options.bind {
            _ if options.remount => Action::Remount(remount(options, secrets)),
            Some(_) => mount(bind(source, &options, roots)?),
            None => mount(filesystem(source, fstype, options, secrets, roots)?),
        };
        let timing = Timing::new(body.timeout_ms, body.retry_for_ms)?;
        Ok((Self::new(&body.target, body.volume, action, roots)?, timing))
    }
}

fn remount(options: Options, secrets: Vec<Text>) -> RemountSpec {
    let Options { flags, propagation, bind, covers_tree, for_filesystem, .. } = options;
    let filesystem = Filesystem { options: for_filesystem, secrets, ..Filesystem::default() };
    let recursive = covers_tree || bind == Some(true);
    RemountSpec {
        flags,
        propagation,
        recursive,
        filesystem: bind.is_none().then(|| filesystem.into()),
    }
}

/// Checks a request for a bind. As with mount(8), a type and a filesystem's options are ignored,
/// and are no error: kubelet passes both.
fn bind(source: Option<Text>, options: &Options, roots: &Roots) -> Result<Mountable, Failure> {
    let receives_mounts =
        options.propagation.is_some_and(|propagation| propagation != Propagation::Private);
    require(
        !(options.flags.asks_for_read_only() && receives_mounts),
        "a read-only bind must be private, or writable mounts could appear in it",
    )?;
    require(
        options.subdirectory.is_none(),
        "a bind does not take the option X-mount.subdir: put the directory in the source",
    )?;
    let source = source.ok_or_else(|| Failure::malformed("a bind needs a source"))?;
    // What is refused may have been meant as the source of a filesystem, and may hold a secret.
    let confined = roots.confine(&source).map_err(|mut failure| {
        let masked = Text::copy(&mask_source(&source, b"")).to_string();
        failure.error.message = failure.error.message.replace(&source.to_string(), &masked);
        failure
    })?;
    Ok(Mountable::Bind { source: confined, recursive: options.bind == Some(true) })
}

fn filesystem(
    source: Option<Text>,
    fstype: Option<String>,
    options: Options,
    secrets: Vec<Text>,
    roots: &Roots,
) -> Result<Mountable, Failure> {
    let given = fstype.filter(|fstype| fstype != DETECT_TYPE);
    let fstype = given
        .or_else(|| type_suggested_by(source.as_ref()?).map(str::to_owned))
        .ok_or_else(|| {
            Failure::malformed(
                "cannot tell what to mount: give fstype, or a device to read the type from, \
             or one of the options bind, rbind and remount",
            )
        })?;
    require(
        !matches!(&*fstype, "bind" | "none"),
        "the types bind and none mean nothing without the option bind or rbind",
    )?;
    let source = source.unwrap_or_else(|| fstype.clone().into());
    require(
        !source.starts_with(b"-"),
        "the source begins with `-`, and a helper could take it for an option",
    )?;
    let mut what = Filesystem {
        fstype,
        source,
        options: options.for_filesystem,
        helper_options: options.for_helper,
        secrets,
        layers: Vec::new(),
        through_loop: options.through_loop,
        subdirectory: options.subdirectory,
    };
    let family = what.fstype.split_once('.').map_or(&*what.fstype, |(family, _)| family);
    if FsType::named(family).driver == Driver::Overlay {
        require(what.is_overlay(), "the type overlay has no subtypes")?;
        require(what.secrets.is_empty(), "an overlay takes no secret_options")?;
        what.layers = take_layers(&mut what.options);
        for layer in &mut what.layers {
            layer.path = roots.confine(&layer.path)?;
        }
    }
    Ok(Mountable::Filesystem(what.into()))
}

/// The type that mount(8) takes from the form of a source when it is given none.
fn type_suggested_by(source: &[u8]) -> Option<&'static str> {
    if source.starts_with(b"//") {
        Some("cifs")
    } else if source.starts_with(b"/") || tag_in(source).is_some() {
        Some(DETECT_TYPE)
    } else {
        split_nfs_source(source).map(|_| "nfs")
    }
}

/// Whether `name` is acceptable as a filesystem type. The rule is strict because the type becomes
/// part of a helper's file name, `mount.TYPE`.
fn is_type_name(name: &str) -> bool {
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    name.len() <= 64 && name.split('.').all(is_word)
}
