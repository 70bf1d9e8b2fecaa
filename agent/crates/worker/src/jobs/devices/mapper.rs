//! Reads the status of device-mapper devices, which can wait for a target's locks.

use mountscope_model::table::Dev;
use mountscope_sys::device_mapper::Control;
use rustix::io::Errno;

use crate::{
    jobs::errors::cannot,
    protocol::{JobError, MapperTarget},
};

pub fn status(devices: &[Dev]) -> Result<Vec<Vec<MapperTarget>>, JobError> {
    let control = Control::open().map_err(cannot("open /dev/mapper/control"))?;
    let of_device = |dev: &Dev| match control.status(dev.major, dev.minor) {
        Ok(targets) => {
            Ok(targets.into_iter().map(|(kind, status)| MapperTarget { kind, status }).collect())
        }
        Err(Errno::NXIO) => Ok(Vec::new()),
        Err(errno) => Err(cannot(format_args!("read the status of the device {dev}"))(errno)),
    };
    devices.iter().map(of_device).collect()
}
