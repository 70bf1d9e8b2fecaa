//! A FUSE server of other people's making, whose latency a test can set.

use std::{
    io::{Read, Write},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use crate::{Running, mounts, wait_until};

/// A real sshfs, each of whose requests is held up on its way to a real SFTP server.
pub struct Sshfs {
    delay_ms: Arc<AtomicU64>,
    _processes: [Running; 2],
}

impl Sshfs {
    pub fn mount(source: &str, target: &str) -> Self {
        let piped = |command: &mut Command| {
            Running(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
        };
        let mut server = piped(&mut Command::new("/usr/lib/openssh/sftp-server"));
        let options = "passive,direct_io,no_readahead,sshfs_sync";
        let mut client =
            piped(Command::new("sshfs").args(["-f", "-o", options, &format!(":{source}"), target]));
        let delay_ms = Arc::<AtomicU64>::default();
        let relay = |from: &mut Running, to: &mut Running, delay_ms: Arc<AtomicU64>| {
            let mut from = from.0.stdout.take().unwrap();
            let mut to = to.0.stdin.take().unwrap();
            thread::spawn(move || {
                let mut bytes = vec![0; 1 << 16];
                while let Ok(length @ 1..) = from.read(&mut bytes) {
                    thread::sleep(Duration::from_millis(delay_ms.load(Ordering::Relaxed)));
                    let _ = to.write_all(&bytes[..length]);
                }
            });
        };
        relay(&mut client, &mut server, delay_ms.clone());
        relay(&mut server, &mut client, Arc::default());
        wait_until("the mount of sshfs", || !mounts::lines_at(target).is_empty());
        Self { delay_ms, _processes: [client, server] }
    }

    pub fn delay(&self, milliseconds: u64) {
        self.delay_ms.store(milliseconds, Ordering::Relaxed);
    }
}
