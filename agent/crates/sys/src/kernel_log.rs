//! Follows the kernel's log, from the oldest line that it still has.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
};

/// No record is longer than this, with all its escapes.
const MAX_RECORD_BYTES: usize = 8192;

pub struct KernelLog(File);

impl KernelLog {
    pub fn open() -> io::Result<Self> {
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").map(Self)
    }

    /// The next record, as `PRIORITY,NUMBER,TIME,FLAGS;TEXT`, or `None` if there is none yet. Reading it does not
    /// take it from other readers.
    pub fn next_record(&mut self) -> Option<String> {
        let mut record = [0; MAX_RECORD_BYTES];
        loop {
            match self.0.read(&mut record) {
                // The kernel has overwritten some records, and goes on with the oldest that is left.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                Ok(0) | Err(_) => return None,
                Ok(length) => return Some(String::from_utf8_lossy(&record[..length]).into_owned()),
            }
        }
    }
}
