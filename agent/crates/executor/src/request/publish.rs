//! Checks kubelet's requests to publish and unpublish a volume.

use mountscope_model::{event::Text, options::Options, requests::MountBody, table::split_option};
use mountscope_worker::spec::{HostNamespaces, Publication};

use crate::{Action, Failure, Request, Roots};

const MAX_ID_BYTES: usize = 4096;

/// A request to publish an NFS volume.
pub struct Publish {
    pub volume: Text,
    pub target: Text,
    /// The server and its directory, as `HOST:/PATH`.
    pub source: Text,
    pub options: Vec<Text>,
    /// Whether only one pod may have the volume at a time.
    pub is_exclusive: bool,
    /// The mode that the volume's root is to have.
    pub permissions: Option<u32>,
}

impl Publish {
    pub(crate) fn check(
        self,
        roots: &Roots,
        namespaces: &HostNamespaces,
    ) -> Result<Request, Failure> {
        let Self { volume, target, source, options, is_exclusive, permissions } = self;
        refuse_other_work(&options)?;
        let body = MountBody {
            source: Some(source),
            target: target_in(roots, &target)?,
            fstype: Some("nfs".to_owned()),
            options: Some(options),
            ..MountBody::default()
        };
        let (mut request, _) = Request::mount(body, roots)?;
        request.volume = Some(checked_id(volume.clone())?);
        if let Action::Mount(spec) = &mut request.action {
            let namespaces = namespaces.clone();
            spec.publication =
                Some(Publication { volume, is_exclusive, permissions, namespaces }.into());
        }
        Ok(request)
    }
}

/// Whoever may create a volume chooses its options. They must not turn the request into anything but a
/// new mount of the export that it names.
fn refuse_other_work(list: &[Text]) -> Result<(), Failure> {
    let options = Options::parse(list).map_err(|error| Failure::malformed(error.for_volume()))?;
    let names_a_source =
        options.for_filesystem.iter().any(|option| split_option(option).0 == b"source");
    let refused = [
        (options.bind.is_some(), "bind or rbind"),
        (options.remount, "remount"),
        (options.through_loop, "loop"),
        (options.propagation.is_some(), "a propagation, such as shared"),
        (options.directory_mode.is_some(), "X-mount.mkdir"),
        (options.subdirectory.is_some(), "X-mount.subdir"),
        (names_a_source, "source"),
    ];
    refused.iter().find(|(is_given, _)| *is_given).map_or(Ok(()), |(_, what)| {
        Err(Failure::malformed(format!("the mount options of a volume cannot have {what}")))
    })
}

pub fn target_in(roots: &Roots, target: &Text) -> Result<Text, Failure> {
    let target = roots.confine(target)?;
    if roots.real.contains(&target) {
        return Err(Failure::malformed(format!("the target must be below {target}")));
    }
    Ok(target)
}

pub fn checked_id(volume: Text) -> Result<Text, Failure> {
    if !(1..=MAX_ID_BYTES).contains(&volume.len()) {
        let message = format!("the volume's id must have from 1 to {MAX_ID_BYTES} bytes");
        return Err(Failure::malformed(message));
    }
    Ok(volume)
}
