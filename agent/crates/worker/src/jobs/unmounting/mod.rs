//! Removes mounts, and flushes what they have yet to write.

pub mod flush;
pub mod unmount;
