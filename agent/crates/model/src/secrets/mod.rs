//! Keeps credentials out of everything that the agent prints.
//!
//! These functions are called where text enters the agent, so that the code that prints it later
//! need not think about secrets.

mod allowed;
mod credentials;
mod given;
mod messages;
mod printed;
mod source;
#[cfg(test)]
mod tests;

use std::ffi::CStr;

pub use allowed::{is_safe_option, safe_options};
pub use credentials::{has_credential, is_secret_key};
pub use given::{check_secret_options, lines_of_file};
pub use messages::scrub;
pub use printed::mask_mount;
pub use source::{mask_host, mask_source};

const MASK: &str = "***";

/// Whether a part of this text has been masked, so that different texts can look like it.
pub fn is_masked(text: &[u8]) -> bool {
    memchr::memmem::find(text, MASK.as_bytes()).is_some()
}

/// A worker has this name while it gives a request's secrets to the kernel. Any option can be one of
/// them, so the decoder of calls shows no option of a caller that has this name.
pub const NAME_WITH_SECRETS: &CStr = c"mountscope-hide";
