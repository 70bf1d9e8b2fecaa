//! Turns the kernel's refusals into sentences.

use std::fmt::Display;

use rustix::io::Errno;

use crate::protocol::{JobError, Reason};

pub fn refusal(errno: Errno, doing: impl Display, detail: Option<&str>) -> JobError {
    let reason = Reason::Errno(errno.raw_os_error());
    let description = nix::errno::Errno::from_raw(errno.raw_os_error()).desc();
    let detail = detail
        .filter(|detail| !detail.is_empty())
        .map(|detail| format!(": {detail}"))
        .unwrap_or_default();
    JobError::Refused {
        reason,
        message: format!("cannot {doing}: {description} ({reason}){detail}"),
    }
}

/// Returns a function for `map_err` that turns an errno into the error "cannot `doing`: ...".
pub fn cannot(doing: impl Display) -> impl FnOnce(Errno) -> JobError {
    move |errno| refusal(errno, doing, None)
}
