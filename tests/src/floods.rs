//! A plain user who makes failing calls as fast as it can.

use std::thread;

use rustix::{
    mount::{MountFlags, mount},
    thread::{Uid, set_thread_uid},
};

pub const NOBODY: u32 = 65534;

/// Has a plain user fail to mount on each of the targets in turn, as fast as it can, for as long as
/// `goes_on` is true of the number of calls so far. Returns that number.
pub fn fail_as_nobody(targets: &[String], goes_on: impl Fn(usize) -> bool + Send) -> usize {
    let fail = move || {
        set_thread_uid(Uid::from_raw(NOBODY)).unwrap();
        let calls = targets.iter().cycle().enumerate().take_while(|(calls, _)| goes_on(*calls));
        let failed = |(_, target): &(usize, &String)| {
            mount("flood", *target, "tmpfs", MountFlags::empty(), None).is_err()
        };
        calls.inspect(|call| assert!(failed(call))).count()
    };
    thread::scope(|scope| scope.spawn(fail).join().unwrap())
}
