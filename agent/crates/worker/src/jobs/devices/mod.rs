//! Finds the block device that a source names, and sets up a loop device for an image file.

mod blkid;
pub mod device;
mod image;
pub mod mapper;
