//! Reads the layers that a block device is made of. Each kind is a [`LayerReader`] in a file of its own, and a line
//! in [`READERS`]. The files of sysfs that they read take no lock that is held during I/O.

mod iscsi;
mod loop_device;
mod mapper;
mod md;
mod multipath;
mod nvme;
mod rbd;
mod scsi;
mod thin_pool;

use mountscope_bpf::kernel::Kernel;
use mountscope_model::table::Dev;
use mountscope_sys::sysfs;
use mountscope_worker::protocol::MapperTarget;

use super::Node;

/// The first that knows a device describes it.
const READERS: &[&dyn LayerReader] = &[
    &loop_device::Loop,
    &thin_pool::ThinPool,
    &multipath::Multipath,
    &mapper::DeviceMapper,
    &md::Md,
    &nvme::Nvme,
    &rbd::Rbd,
    &scsi::Scsi,
];

trait LayerReader: Sync {
    /// Describes a device of its kind, with the layers under it that are no block devices.
    fn read(&self, device: &mut Device<'_>) -> Option<Node>;
}

/// A block device that is being read. For a partition, this is its whole disk.
pub struct Device<'a> {
    dev: Dev,
    /// The kernel's name for it, such as `sdb`.
    name: String,
    /// Its directory under /sys, without symlinks.
    directory: String,
    /// Its targets, if it belongs to the device mapper.
    targets: &'a [MapperTarget],
    kernel: Option<&'a Kernel>,
    reading: Reading,
}

/// What has been read of one device.
#[derive(Clone, Default, PartialEq)]
pub struct Reading {
    /// This is `None` for a kind of device that tells nothing of its state, such as a virtio disk.
    pub node: Option<Node>,
    pub rests_on: Vec<Support>,
    /// The files of sysfs that its state rests on, each with what it has said.
    watched: Vec<(String, Option<String>)>,
    /// Whether only the device mapper can tell when its state has changed.
    pub needs_status: bool,
    pub targets: Vec<MapperTarget>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Support {
    Device(Dev),
    Filesystem(Dev),
    /// The cluster of the RBD image with this number.
    Ceph(Dev),
}

impl Reading {
    pub fn is_outdated(&self) -> bool {
        self.watched.iter().any(|(path, said)| sysfs::line(path).ok() != *said)
    }

    pub fn devices_below(&self) -> impl Iterator<Item = Dev> {
        self.rests_on.iter().filter_map(|support| match support {
            Support::Device(dev) => Some(*dev),
            _ => None,
        })
    }
}

/// Whether the status of a device must be fetched before it is [`read`].
pub fn is_mapped(dev: Dev) -> bool {
    sysfs::link_name(&format!("dev/block/{dev}")).is_ok_and(|name| name.starts_with("dm-"))
}

pub fn read(dev: Dev, targets: Vec<MapperTarget>, kernel: Option<&Kernel>) -> Reading {
    let Ok(link) = sysfs::link(&format!("dev/block/{dev}")) else { return Reading::default() };
    let directory = link.trim_start_matches("../").to_owned();
    let (parent, name) = directory.rsplit_once('/').unwrap_or_default();
    if sysfs::file(&format!("{directory}/partition")).is_ok() {
        return Reading {
            rests_on: Vec::from_iter(number_in(parent).map(Support::Device)),
            ..Reading::default()
        };
    }
    let name = name.to_owned();
    let mut device =
        Device { dev, name, directory, targets: &targets, kernel, reading: Reading::default() };
    let node = READERS.iter().find_map(|reader| reader.read(&mut device));
    let reading = device.reading;
    Reading { node: node.map(|node| Node { dev: Some(dev), ..node }), targets, ..reading }
}

fn number_in(directory: &str) -> Option<Dev> {
    Dev::parse(&sysfs::line(&format!("{directory}/dev")).ok()?)
}

impl Device<'_> {
    fn path(&self) -> String {
        format!("/dev/{}", self.name)
    }

    /// A file in its directory.
    fn line(&self, file: &str) -> Option<String> {
        sysfs::line(&format!("{}/{file}", self.directory)).ok()
    }

    /// A file anywhere under /sys. The device is read again when that changes, so it should be one that says its state.
    fn watch(&mut self, path: String) -> Option<String> {
        let said = sysfs::line(&path).ok();
        self.reading.watched.push((path, said.clone()));
        said
    }

    /// Has it rest on the block devices that sysfs lists under it.
    fn rest_on_members(&mut self) {
        let members = format!("{}/slaves", self.directory);
        let mut below: Vec<Dev> = sysfs::names(&members)
            .iter()
            .filter_map(|name| number_in(&format!("{members}/{name}")))
            .collect();
        below.sort();
        self.reading.rests_on = below.into_iter().map(Support::Device).collect();
    }

    /// The status of its first target of this type.
    fn status_of(&self, kind: &str) -> Option<&str> {
        self.targets.iter().find(|target| target.kind == kind).map(|target| &*target.status)
    }

    fn mapped_name(&self) -> String {
        self.line("dm/name").unwrap_or_else(|| self.name.clone())
    }
}
