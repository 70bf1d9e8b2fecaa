//! Reads a volume's attributes as csi-driver-nfs does, so that its PersistentVolumes work unchanged.
//!
//! Whoever may create a volume writes them, so each is checked. No message quotes one of them. Other
//! attributes, such as those for csi-driver-nfs's controller, are ignored.

use std::{collections::BTreeMap, net::Ipv6Addr};

use mountscope_engine::workload::KubeletNames;
use mountscope_model::{event::Text, kubelet::MAX_NAME_LENGTH};
use tonic::Status;

const SERVER: &str = "server";
const SHARE: &str = "share";
const SUBDIRECTORY: &str = "subDir";
const OPTIONS: &str = "mountOptions";
const PERMISSIONS: &str = "mountPermissions";
/// The provisioner adds these three, and kubelet those of the pod.
const CLAIM: &str = "csi.storage.k8s.io/pvc/name";
const CLAIM_NAMESPACE: &str = "csi.storage.k8s.io/pvc/namespace";
const VOLUME: &str = "csi.storage.k8s.io/pv/name";
const POD: &str = "csi.storage.k8s.io/pod.name";
const POD_NAMESPACE: &str = "csi.storage.k8s.io/pod.namespace";
const POD_UID: &str = "csi.storage.k8s.io/pod.uid";
const EPHEMERAL: &str = "csi.storage.k8s.io/ephemeral";

const KNOWN: [&str; 12] = [
    SERVER,
    SHARE,
    SUBDIRECTORY,
    OPTIONS,
    PERMISSIONS,
    CLAIM,
    CLAIM_NAMESPACE,
    VOLUME,
    POD,
    POD_NAMESPACE,
    POD_UID,
    EPHEMERAL,
];
/// What `subDir` may contain, with the attribute that takes its place.
const PLACEHOLDERS: [(&str, &str); 3] = [
    ("${pvc.metadata.name}", CLAIM),
    ("${pvc.metadata.namespace}", CLAIM_NAMESPACE),
    ("${pv.metadata.name}", VOLUME),
];
const MAX_BYTES: usize = 4000;

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum AttributeError {
    #[error("the volume lacks the attribute {0}")]
    Missing(&'static str),
    #[error("the volume has the attribute {0} twice, in different case and with different values")]
    Twice(&'static str),
    #[error("the volume's {0} is longer than {MAX_BYTES} bytes")]
    TooLong(&'static str),
    #[error("the volume's {0} has a control character in it")]
    Control(&'static str),
    #[error("the volume's {0} must not contain `..`")]
    ParentComponent(&'static str),
    #[error("the volume's {0} is not the name of a Kubernetes object")]
    NotAName(&'static str),
    #[error(
        "the volume's server must be a host name or an IP address and nothing else; a port goes in \
         the mount option port="
    )]
    NotAHost,
    #[error("the volume's mountPermissions must be a mode in octal, such as 0770")]
    NotAMode,
}

impl From<AttributeError> for Status {
    fn from(error: AttributeError) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// The known attributes that are not empty.
pub struct Attributes<'a>(BTreeMap<&'static str, &'a str>);

pub struct NfsSource {
    /// An IPv6 address is in brackets.
    pub server: String,
    pub path: String,
}

impl<'a> Attributes<'a> {
    pub fn read(context: &'a BTreeMap<String, String>) -> Result<Self, AttributeError> {
        let mut found = BTreeMap::new();
        for (key, value) in context.iter().filter(|(_, value)| !value.is_empty()) {
            let Some(name) = KNOWN.into_iter().find(|known| known.eq_ignore_ascii_case(key)) else {
                continue;
            };
            if value.len() > MAX_BYTES {
                return Err(AttributeError::TooLong(name));
            }
            if found.insert(name, value.as_str()).is_some_and(|other| other != value) {
                return Err(AttributeError::Twice(name));
            }
        }
        Ok(Self(found))
    }

    fn required(&self, name: &'static str) -> Result<&'a str, AttributeError> {
        self.0.get(name).copied().ok_or(AttributeError::Missing(name))
    }

    pub fn source(&self) -> Result<NfsSource, AttributeError> {
        let server = host(self.required(SERVER)?).ok_or(AttributeError::NotAHost)?;
        let mut subdirectory = self.0.get(SUBDIRECTORY).copied().unwrap_or_default().to_owned();
        // One that has no value stays, since the controller has then made a directory of that very name.
        for (placeholder, name) in PLACEHOLDERS {
            if self.0.contains_key(name) && subdirectory.contains(placeholder) {
                let value = self.name(name).ok_or(AttributeError::NotAName(name))?;
                subdirectory = subdirectory.replace(placeholder, &value);
            }
        }
        let parts =
            [components(SHARE, self.required(SHARE)?)?, components(SUBDIRECTORY, &subdirectory)?];
        Ok(NfsSource { server, path: format!("/{}", parts.concat().join("/")) })
    }

    /// The options of the PersistentVolume, then those of its attributes. A later one overrides an
    /// earlier one, and nothing overrides `is_read_only` or the restrictions of an inline volume.
    pub fn options(
        &self,
        volume_id: &str,
        flags: &[String],
        is_read_only: bool,
    ) -> Result<Vec<Text>, AttributeError> {
        let given = flags.iter().map(String::as_str).chain(self.0.get(OPTIONS).copied());
        let checked = |list: &str| match list {
            _ if list.len() > MAX_BYTES => Err(AttributeError::TooLong(OPTIONS)),
            // A list in a block of YAML has line ends around its options.
            _ if list.split(',').any(|option| option.trim_ascii().contains(char::is_control)) => {
                Err(AttributeError::Control(OPTIONS))
            }
            _ => Ok(Text::from(list)),
        };
        let imposed =
            [is_read_only.then_some("ro"), self.is_inline(volume_id).then_some("nosuid,nodev")];
        given.chain(imposed.into_iter().flatten()).map(checked).collect()
    }

    /// Whether the volume is written in a pod's spec, so that any pod's author may have chosen its server.
    /// kubelet says so only if the CSIDriver has `podInfoOnMount`, but always makes the id of such a volume
    /// from `csi-` and a SHA-256 digest.
    fn is_inline(&self, volume_id: &str) -> bool {
        let is_digest =
            |text: &str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        self.0.get(EPHEMERAL) == Some(&"true")
            || volume_id.strip_prefix("csi-").is_some_and(is_digest)
    }

    /// A mode of 0 means that the root's mode is left alone.
    pub fn permissions(&self) -> Result<Option<u32>, AttributeError> {
        let Some(text) = self.0.get(PERMISSIONS) else { return Ok(None) };
        let mode = u32::from_str_radix(text, 8)
            .ok()
            .filter(|mode| *mode <= 0o7777 && !text.starts_with('+'));
        Ok(Some(mode.ok_or(AttributeError::NotAMode)?).filter(|mode| *mode != 0))
    }

    pub fn kubelet_names(&self, driver: &str) -> KubeletNames {
        let namespace = self.name(POD_NAMESPACE);
        // A pod can only have a claim of its own namespace.
        let is_same_namespace = namespace
            .as_ref()
            .zip(self.name(CLAIM_NAMESPACE))
            .is_none_or(|(pods, claims)| *pods == claims);
        KubeletNames {
            driver: driver.to_owned(),
            pod_uid: self.name(POD_UID),
            pod: namespace.zip(self.name(POD)),
            claim: self.name(CLAIM).filter(|_| is_same_namespace),
        }
    }

    /// An attribute, if it could be the name of a Kubernetes object.
    fn name(&self, attribute: &str) -> Option<String> {
        self.0.get(attribute).filter(|value| is_name(value)).map(ToString::to_string)
    }
}

fn is_name(text: &str) -> bool {
    text.len() <= MAX_NAME_LENGTH
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(|character| {
            character.is_ascii_alphanumeric() || matches!(character, '.' | '-' | '_')
        })
}

/// The server as it is written in an NFS source.
fn host(server: &str) -> Option<String> {
    let bare = server.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(server);
    let (address, interface) = match bare.split_once('%') {
        Some((address, interface)) => (address, Some(interface)),
        None => (bare, None),
    };
    if address.parse::<Ipv6Addr>().is_ok() && interface.is_none_or(is_name) {
        return Some(format!("[{bare}]"));
    }
    is_name(server).then(|| server.to_owned())
}

/// The components of a path on the server.
fn components<'a>(attribute: &'static str, path: &'a str) -> Result<Vec<&'a str>, AttributeError> {
    if path.contains(char::is_control) {
        return Err(AttributeError::Control(attribute));
    }
    // A server on Windows takes a backslash for a separator too.
    if path.split(['/', '\\']).any(|component| component == "..") {
        return Err(AttributeError::ParentComponent(attribute));
    }
    Ok(path.split('/').filter(|component| !matches!(*component, "" | ".")).collect())
}

#[cfg(test)]
mod tests {
    use super::{AttributeError, Attributes, CLAIM, SHARE, SUBDIRECTORY, VOLUME};

    fn source(pairs: &[(&str, &str)]) -> Result<String, AttributeError> {
        let context =
            pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Attributes::read(&context)?
            .source()
            .map(|source| format!("{}:{}", source.server, source.path))
    }

    #[test]
    fn a_source_is_put_together_as_csi_driver_nfs_does_it() {
        for (server, share, subdirectory, expected) in [
            ("nas.shop.svc.", "/", "", "nas.shop.svc.:/"),
            ("10.0.0.1", "/a/", "/b//c/", "10.0.0.1:/a/b/c"),
            ("fd00::1", "a", "${pvc.metadata.name}-${pv.metadata.name}", "[fd00::1]:/a/db-pv-1"),
            (
                "[fe80::1%eth0]",
                "/a..b",
                "${pvc.metadata.namespace}",
                "[fe80::1%eth0]:/a..b/${pvc.metadata.namespace}",
            ),
        ] {
            let pairs = [
                ("SERVER", server),
                ("Share", share),
                ("subdir", subdirectory),
                (CLAIM, "db"),
                (VOLUME, "pv-1"),
            ];
            assert_eq!(source(&pairs).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn no_attribute_leads_out_of_the_share() {
        let with = |share, subdirectory, claim| {
            source(&[
                ("server", "nas"),
                (SHARE, share),
                (SUBDIRECTORY, subdirectory),
                (CLAIM, claim),
            ])
        };
        assert_eq!(with("/a/..", "", ""), Err(AttributeError::ParentComponent(SHARE)));
        assert_eq!(with("/a", r"b\..\..", ""), Err(AttributeError::ParentComponent(SUBDIRECTORY)));
        assert_eq!(with("/a", "${pvc.metadata.name}", ".."), Err(AttributeError::NotAName(CLAIM)));
        assert_eq!(with("/a", "${pvc.metadata.name}", "b/c"), Err(AttributeError::NotAName(CLAIM)));
    }
}
