//! Writes a command's output to a file.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use mountscope_sys::private_file;

use crate::protocol::{WriteFile, Written};

pub fn write_file(job: &WriteFile) -> Written {
    let path = Path::new(OsStr::from_bytes(&job.path));
    if private_file::is_descriptor(path) {
        return Written::IsDescriptor;
    }
    private_file::write(path, &job.contents)
        .map_or_else(|error| Written::Failed(error.to_string()), |()| Written::Done)
}
