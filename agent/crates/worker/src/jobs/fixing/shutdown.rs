//! Shuts an NFS filesystem down through sysfs.

use std::{sync::mpsc, thread, time::Duration};

use mountscope_sys::{procfs::Procfs, sysfs};
use rustix::{fs, io::Errno};

use super::{Stop, child, failed_to, refuse};
use crate::{
    jobs::lookup::places::{self, Fallback},
    protocol::{Fixed, JobError, ShutDownNfs},
};

/// The server gets this last chance to answer.
const WATCH_TIME: Duration = Duration::from_secs(2);
const RELEASE_TIME: Duration = Duration::from_secs(10);

pub fn shut_down(job: &ShutDownNfs, procfs: &Procfs) -> Result<Fixed, JobError> {
    child::run::<()>(procfs, |_| {
        let file = ShutDownNfs::file_of(job.dev);
        if !sysfs::line(&file).is_ok_and(|state| state == "0") {
            return Err(Stop::Answer(Fixed::Needless));
        }
        let (sender, reply) = mpsc::channel();
        let through = job.through.clone();
        let ask = move || {
            let answer = through
                .map(|place| places::open_clone(&place, Fallback::HoldMount).and_then(fs::fstatfs));
            answer.into_iter().for_each(|answer| _ = sender.send(answer.map(drop)));
        };
        thread::Builder::new().spawn(ask).map_err(failed_to("start a thread"))?;
        match reply.recv_timeout(WATCH_TIME) {
            Ok(Err(Errno::NOENT)) => return Err(refuse("it has been unmounted meanwhile")),
            // A soft mount has given up.
            Ok(Err(Errno::IO | Errno::TIMEDOUT)) | Err(_) => {}
            Ok(_) => return Err(refuse("its server answers again")),
        }
        sysfs::write(&file, "1").map_err(failed_to("shut it down"))?;
        match reply.recv_timeout(RELEASE_TIME) {
            Err(mpsc::RecvTimeoutError::Timeout) => Err(JobError::Occupied(
                "it was shut down, but requests still wait for it".to_owned(),
            )
            .into()),
            _ => Ok(()),
        }
    })
}
