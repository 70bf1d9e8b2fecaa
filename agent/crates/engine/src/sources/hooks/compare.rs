//! Checks what the hooks have built against the kernel's own mountinfo.

use mountscope_model::{
    event::Text,
    table::{Mount, Uid, mountinfo},
};

use crate::sources::error::SourceError;

/// Compares our mounts with the kernel's, in order and ignoring uids. The error shows the first
/// pair that differs, as lines of mountinfo.
pub fn compare(
    ours: impl Iterator<Item = Mount>,
    kernels: impl Iterator<Item = Mount>,
) -> Result<(), SourceError> {
    let bare = |mount| Some(Mount { uid: Uid::default(), ..mount });
    let mut pairs = ours.map(bare).chain([None]).zip(kernels.map(bare).chain([None]));
    let Some((ours, kernels)) = pairs.find(|(ours, kernels)| ours != kernels) else {
        return Ok(());
    };
    let show = |mount: Option<Mount>| {
        let mut line = Vec::new();
        mount.inspect(|mount| mountinfo::print_line(mount, &mut line));
        Text::copy(line.trim_ascii_end())
    };
    Err(SourceError::Disagrees(format!(
        "the table has \"{}\" where the kernel has \"{}\"",
        show(ours),
        show(kernels)
    )))
}
