//! Reads what the target of a mount tells of its pod, its container and its volume. No I/O happens here.
//!
//! kubelet's root directory can be anywhere, so these patterns are looked for at any depth:
//!
//! | Path under the root | Is |
//! |---|---|
//! | `pods/UID/volumes/PLUGIN/NAME` | A pod's volume, be it persistent, inline or ephemeral |
//! | `pods/UID/volume-subpaths/NAME/CONTAINER` | A `subPath` of such a volume |
//! | `plugins/kubernetes.io/csi/DRIVER/DIGEST/globalmount` | A staged volume, which its pods then bind |
//! | `plugins/kubernetes.io/csi/pv/NAME/globalmount` | The same before Kubernetes 1.24 |
//! | `plugins/kubernetes.io/csi/volumeDevices/...` | A raw block device |
//! | `plugins/kubernetes.io/PLUGIN/...` | The same two things, for a plugin that is built into kubelet |

use std::sync::LazyLock;

use memchr::memmem::Finder;
use smallvec::SmallVec;

use mountscope_model::kubelet::ids::{is_container_id, is_pod_uid, may_hold_id};

/// The directories in which container runtimes keep a subdirectory for each container, named by its
/// id.
const CONTAINER_PARENTS: [&str; 5] =
    ["k8s.io", "moby", "sandboxes", "overlay-containers", "containers"];

#[derive(Default)]
pub struct Clues<'a> {
    pub pod: Option<&'a str>,
    pub container_id: Option<&'a str>,
    pub container_name: Option<&'a str>,
    pub volume: Option<VolumeClues<'a>>,
}

#[derive(Clone, Copy, Default)]
pub struct VolumeClues<'a> {
    pub role: Role,
    /// The name of the plugin's directory, such as `kubernetes.io~csi` or `iscsi`.
    pub plugin: Option<&'a str>,
    /// The name of the PersistentVolume, or for an inline volume its name in the pod.
    pub name: Option<&'a str>,
    pub driver: Option<&'a str>,
    /// The SHA-256 of the driver's own id for the volume, which is all that a staging path has.
    pub digest: Option<&'a str>,
    /// How many components of the target belong to kubelet's root.
    pub root_depth: usize,
}

#[derive(Clone, Copy, Default, Eq, PartialEq)]
pub enum Role {
    /// It is in the directory of one pod.
    #[default]
    Published,
    /// It is another mount, somewhere inside a volume of one pod.
    Inside,
    /// It is mounted once for all the pods on the node that use it.
    Staged,
    /// It is a raw block device, so the mount's own filesystem is not the volume's.
    Device,
}

/// A fast test that rules out most targets before they are parsed.
pub fn may_hold_clues(target: &[u8]) -> bool {
    static PLUGINS: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new("/kubernetes.io/"));
    may_hold_id(target) || PLUGINS.find(target).is_some()
}

fn components(target: &str) -> impl Iterator<Item = &str> {
    target.split('/').filter(|name| !name.is_empty())
}

pub fn read(target: &str) -> Clues<'_> {
    let names: SmallVec<[&str; 16]> = components(target).collect();
    let mut container = Clues::default();
    for depth in 0..names.len() {
        let mut found = match names[depth..] {
            ["pods", uid, ref rest @ ..] if is_pod_uid(uid.as_bytes()) => in_pod(uid, rest),
            ["plugins", "kubernetes.io", plugin, ref rest @ ..] if !rest.is_empty() => {
                in_plugin(plugin, rest)
            }
            [parent, id, ..]
                if is_container_id(id.as_bytes()) && CONTAINER_PARENTS.contains(&parent) =>
            {
                // The search goes on, since propagation repeats other pods' volumes in a driver's root.
                container.container_id.get_or_insert(id);
                continue;
            }
            _ => continue,
        };
        found.volume.iter_mut().for_each(|volume| volume.root_depth = depth);
        return found;
    }
    container
}

/// `rest` is the part of the path below the pod's directory.
fn in_pod<'a>(uid: &'a str, rest: &[&'a str]) -> Clues<'a> {
    let volume = |role, plugin, name| {
        Some(VolumeClues { role, plugin, name: Some(name), ..VolumeClues::default() })
    };
    let (volume, container_name) = match *rest {
        ["volumes", plugin, name] | ["volumes", plugin @ "kubernetes.io~csi", name, _] => {
            (volume(Role::Published, Some(plugin), name), None)
        }
        ["volumes", plugin, name, ..] => (volume(Role::Inside, Some(plugin), name), None),
        ["volumeDevices", plugin, name, ..] => (volume(Role::Device, Some(plugin), name), None),
        ["volume-subpaths", name, ..] => {
            (volume(Role::Published, None, name), rest.get(2).copied())
        }
        _ => (None, None),
    };
    Clues { pod: Some(uid), container_id: None, container_name, volume }
}

/// `rest` is the part of the path below the plugin's directory.
fn in_plugin<'a>(plugin: &'a str, rest: &[&'a str]) -> Clues<'a> {
    let staged = VolumeClues { role: Role::Staged, plugin: Some(plugin), ..VolumeClues::default() };
    let device = |name| VolumeClues { role: Role::Device, name, ..staged };
    let (volume, pod) = match (plugin, rest) {
        ("csi", &["volumeDevices", "staging", name, ..]) => (device(Some(name)), None),
        (
            "csi",
            &["volumeDevices", "publish", name, uid] | &["volumeDevices", name, "dev", uid],
        )
        | ("local-volume", &["volumeDevices", name, uid]) => (device(Some(name)), Some(uid)),
        (_, &["volumeDevices", .., last]) => (device(None), Some(last)),
        ("csi", &["pv", name, "globalmount", ..]) | ("local-volume", &["mounts", name, ..]) => {
            (VolumeClues { name: Some(name), ..staged }, None)
        }
        ("csi", &[driver, digest, "globalmount", ..]) => {
            (VolumeClues { driver: Some(driver), digest: Some(digest), ..staged }, None)
        }
        _ => (staged, None),
    };
    let pod = pod.filter(|uid| is_pod_uid(uid.as_bytes()));
    Clues { pod, volume: Some(volume), ..Clues::default() }
}

impl VolumeClues<'_> {
    /// The plugin as events name it, such as `csi`, or `vendor/driver` for a FlexVolume.
    pub fn plugin_name(&self) -> Option<String> {
        let plugin = self.plugin?;
        Some(plugin.strip_prefix("kubernetes.io~").unwrap_or(plugin).replace('~', "/"))
    }

    pub fn is_csi(&self) -> bool {
        matches!(self.plugin, Some("csi" | "kubernetes.io~csi"))
    }

    /// The path of the file in which kubelet describes a CSI volume. `target` and `pod` are those that
    /// these clues came with.
    pub fn data_file(&self, target: &str, pod: Option<&str>) -> Option<String> {
        const CSI: &str = "plugins/kubernetes.io/csi";
        let directory = match (self.role, self.driver.zip(self.digest)) {
            _ if !self.is_csi() => return None,
            (Role::Published | Role::Inside, _) => {
                format!("pods/{}/volumes/kubernetes.io~csi/{}", pod?, self.name?)
            }
            (Role::Staged, Some((driver, digest))) => format!("{CSI}/{driver}/{digest}"),
            (Role::Staged, None) => format!("{CSI}/pv/{}", self.name?),
            (Role::Device, _) => format!("{CSI}/volumeDevices/{}/data", self.name?),
        };
        let root = components(target).take(self.root_depth).flat_map(|name| ["/", name]);
        Some(root.chain(["/", &directory, "/vol_data.json"]).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::{may_hold_clues, read};

    const UID: &str = "0f3a1b2c-1111-2222-3333-444455556666";

    /// Gives the pod, the plugin, the name, the driver and the data file, with `-` for what is unknown.
    fn summary(under_root: &str) -> String {
        let target = format!("/data/pods/k0s/{}", under_root.replace("UID", UID));
        assert!(may_hold_clues(target.as_bytes()), "{target}");
        let clues = read(&target);
        let volume = clues.volume.unwrap_or_default();
        let plugin = volume.plugin_name();
        let file = volume.data_file(&target, clues.pod);
        let directory = file.as_deref().map(|file| {
            file.strip_prefix("/data/pods/k0s/").unwrap().strip_suffix("/vol_data.json").unwrap()
        });
        let parts = [clues.pod, plugin.as_deref(), volume.name, volume.driver, directory];
        parts.map(|part| part.unwrap_or("-")).join(" ").replace(UID, "UID")
    }

    #[test]
    fn a_pods_directory_names_the_pod_under_any_root() {
        let csi = "pods/UID/volumes/kubernetes.io~csi/pv-1";
        assert_eq!(summary(&format!("{csi}/mount")), format!("UID csi pv-1 - {csi}"));
        assert_eq!(summary("pods/UID/volumes/acme~disk/data"), "UID acme/disk data - -");
        assert_eq!(summary("pods/UID/volume-subpaths/pv-1/app/0"), "UID - pv-1 - -");
        assert_eq!(summary("pods/UID/etc-hosts"), "UID - - - -");
    }

    #[test]
    fn staging_paths_and_raw_devices_are_read() {
        for (path, expected) in [
            ("csi/d.io/5e/globalmount", "- csi - d.io *csi/d.io/5e"),
            ("csi/d.io/5e/globalmount/0001-handle", "- csi - d.io *csi/d.io/5e"),
            ("csi/pv/v/globalmount", "- csi v - *csi/pv/v"),
            ("csi/volumeDevices/publish/v/UID", "UID csi v - *csi/volumeDevices/v/data"),
            ("csi/volumeDevices/v/dev/UID", "UID csi v - *csi/volumeDevices/v/data"),
            ("csi/volumeDevices/staging/v/handle", "- csi v - *csi/volumeDevices/v/data"),
            ("local-volume/mounts/v", "- local-volume v - -"),
            ("local-volume/volumeDevices/v/UID", "UID local-volume v - -"),
            ("iscsi/iface-default/portal-iqn-lun-0", "- iscsi - - -"),
            ("iscsi/volumeDevices/iface-default/portal-iqn-lun-0/UID", "UID iscsi - - -"),
        ] {
            let plugins = "plugins/kubernetes.io/";
            assert_eq!(
                summary(&format!("{plugins}{path}")),
                expected.replace('*', plugins),
                "{path}"
            );
        }
    }

    #[test]
    fn a_containers_root_is_the_containers_unless_a_pods_volume_shows_in_it() {
        let id = "ab".repeat(32);
        let root = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/rootfs");
        assert_eq!(read(&root).container_id, Some(&*id));
        let copy = format!("{root}/var/lib/kubelet/pods/{UID}/volumes/kubernetes.io~csi/v/mount");
        assert_eq!((read(&copy).pod, read(&copy).container_id), (Some(UID), None));
        let layer = format!("/var/lib/docker/overlay2/{id}/merged");
        assert_eq!(read(&layer).container_id, None);
    }
}
