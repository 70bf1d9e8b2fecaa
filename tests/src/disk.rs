//! A filesystem on a loop device.
