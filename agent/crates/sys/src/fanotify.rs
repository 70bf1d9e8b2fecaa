//! fanotify's mount events. Needs Linux 6.15.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;

const FAN_REPORT_MNT: u32 = 0x4000;
const FAN_MARK_MNTNS: u32 = 0x110;
const FAN_MNT_ATTACH: u64 = 0x0100_0000;
const FAN_MNT_DETACH: u64 = 0x0200_0000;
/// The size of an event: a `fanotify_event_metadata`, followed by a `fanotify_event_info_mnt`.
const EVENT_BYTES: usize = 40;
const MASK_AT: usize = 8;
const ID_AT: usize = 32;
/// [`MountWatch::read`] stops after this many events, so that it returns even if new ones never stop
/// coming. It is the default of `fs.fanotify.max_queued_events`, so a full queue is read whole.
const MAX_EVENTS: usize = 16_384;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Notification {
    /// The mount with this unique id joined the namespace, or moved in it.
    Attached(u64),
    Detached(u64),
    /// The kernel's queue was full, and it dropped events.
    Overflow,
}

pub struct MountWatch {
    group: OwnedFd,
    buffer: Vec<u8>,
}

impl MountWatch {
    pub fn new(namespace: BorrowedFd<'_>) -> Result<Self, Errno> {
        // SAFETY: the call takes only flags.
        let group = super::own(
            unsafe {
                libc::fanotify_init(FAN_REPORT_MNT | libc::FAN_CLOEXEC | libc::FAN_NONBLOCK, 0)
            }
            .into(),
        )?;
        let flags = libc::FAN_MARK_ADD | FAN_MARK_MNTNS;
        let mask = FAN_MNT_ATTACH | FAN_MNT_DETACH;
        // SAFETY: both descriptors are open, and the path may be null.
        Errno::result(unsafe {
            libc::fanotify_mark(
                group.as_raw_fd(),
                flags,
                mask,
                namespace.as_raw_fd(),
                std::ptr::null(),
            )
        })?;
        Ok(Self { group, buffer: vec![0; EVENT_BYTES * 1024] })
    }

    /// Takes every event that was queued before this call. It does not block.
    pub fn read(&mut self) -> Result<Vec<Notification>, Errno> {
        let mut notifications = Vec::new();
        while notifications.len() <= MAX_EVENTS {
            let length = match nix::unistd::read(&self.group, &mut self.buffer) {
                Err(Errno::EAGAIN) => break,
                Err(Errno::EINTR) => continue,
                result => result?,
            };
            let mut rest = &self.buffer[..length];
            while let Some(size) = rest.first_chunk().map(|size| u32::from_ne_bytes(*size) as usize)
            {
                let (event, after) =
                    rest.split_at_checked(size).filter(|_| size > 0).ok_or(Errno::EBADMSG)?;
                notifications.push(decode(event).ok_or(Errno::EBADMSG)?);
                rest = after;
            }
            if length + EVENT_BYTES <= self.buffer.len() {
                break;
            }
        }
        Ok(notifications)
    }
}

fn decode(event: &[u8]) -> Option<Notification> {
    let word = |at| Some(u64::from_ne_bytes(*event.get(at..)?.first_chunk()?));
    Some(match word(MASK_AT)? {
        mask if mask & libc::FAN_Q_OVERFLOW != 0 => Notification::Overflow,
        mask if mask & FAN_MNT_ATTACH != 0 => Notification::Attached(word(ID_AT)?),
        _ => Notification::Detached(word(ID_AT)?),
    })
}
