//! The probes of the `fanotify` source, which describe the mounts that fanotify names only by an id.

use mountscope_abi::Family;
use mountscope_sys::clock::Now;

use super::{Functions, MountState, ProbeError, Probes};

impl Probes {
    /// Fails unless the probes can find and describe a mount by the id in a fanotify event.
    pub fn can_describe_by_id(&self) -> Result<(), ProbeError> {
        self.object.require(Family::Mounts)?;
        self.object.require(Family::Sightings)
    }

    /// Attaches the probe that reports each mount at the moment when fanotify is told of it. Such a
    /// report is called a sighting. Without it, a short-lived mount is gone before we can ask.
    pub fn attach_sightings(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        functions.require("fsnotify_mnt", 3)?;
        self.attachments.extend(self.object.attach_to_function(
            "sighting",
            "fsnotify_mnt",
            functions,
        )?);
        Ok(())
    }

    /// Gets sightings from a tracepoint instead, which only the newest kernels have.
    pub fn attach_tracepoint_sightings(&mut self) -> Result<(), ProbeError> {
        self.object.attach_raw("fsnotify", "fsnotify")
    }

    /// Attaches the probe that says which superblock a remount has changed, wherever that was made.
    pub fn attach_remounts(&mut self, functions: &Functions) -> Result<(), ProbeError> {
        let name = "reconfigure_super";
        functions.require(name, 1)?;
        self.attachments.extend(self.object.attach_to_function(name, name, functions)?);
        Ok(())
    }

    /// The unique ids of the mounts in the calling thread's namespace, in order. The probe takes no lock, so
    /// there is an answer only if it finds as many as the kernel has counted.
    pub fn mount_ids(&mut self) -> Option<Vec<u64>> {
        let mut ids: Vec<u64> = Vec::new();
        loop {
            self.object.run("next_mount_id", &[ids.last().copied().unwrap_or(0)]).ok()?;
            let [id, count]: [u64; 2] =
                bytemuck::try_pod_read_unaligned(&self.replies.next()?).ok()?;
            if id == 0 || ids.len() as u64 >= count {
                return (id == 0 && ids.len() as u64 == count).then_some(ids);
            }
            ids.push(id);
        }
    }

    /// The present state of the mount with this unique id, in the calling thread's namespace. The probe
    /// takes no lock, so it may miss a mount while others come and go.
    pub fn describe_by_id(
        &mut self,
        id: u64,
        now: Now,
    ) -> Result<Option<Box<MountState>>, ProbeError> {
        self.ask_about_mount("describe_by_id", id, now)
    }
}
