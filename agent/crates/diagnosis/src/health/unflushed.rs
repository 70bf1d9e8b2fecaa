//! Finds and follows the writes that wait for an NFS server which does not take them.
//!
//! The kernel keeps such writes after their process has exited and their mount has gone, and sends them
//! whenever the server is back. A reboot loses them, and they overwrite what another node has written
//! meanwhile. All the evidence is the kernel's, so it is the same after a restart and without a daemon.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use mountscope_bpf::kernel::{Kernel, Whereabouts, Writes};
use mountscope_engine::{Handle, detect::BRIEF_FINDING_LASTS};
use mountscope_model::{
    event::Text,
    table::{Dev, Table},
};
use mountscope_sys::{
    clock::{self, Monotonic},
    procfs::Procfs,
    sysfs,
};
use mountscope_worker::{Pool, protocol::PingNfsServer};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::SILENCE_TIMEOUT;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often all of the kernel's superblocks are searched, for those that the table has never had.
const SEARCH_PERIOD: Duration = Duration::from_secs(30);
const REPLY_CHECK_PERIOD: Duration = Duration::from_millis(50);
/// The kernel writes a dirty page within about 35 s. So once a server has kept replying for this long,
/// what is still unflushed is newer than its outage.
const CATCH_UP_TIME: Duration = Duration::from_secs(60);
/// A server that has replied is taken to go on doing so, until it has been quiet for this long while
/// writes were in flight.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(10);

/// An NFS filesystem that has unflushed writes, and whose server does not answer.
pub struct UnflushedFilesystem {
    pub dev: Dev,
    pub server: SocketAddr,
    pub writes: Writes,
}

#[derive(Clone)]
pub struct WriteWatch {
    engine: Handle,
    workers: Pool,
    /// The filesystems whose writes are being followed.
    open: Arc<Mutex<BTreeMap<Dev, Outage>>>,
    lost: Arc<Mutex<Vec<LostWrites>>>,
}

/// Writes that wait for a server, of a filesystem that is to go or has gone.
#[derive(Clone, PartialEq)]
pub struct WaitingWrites {
    pub dev: Dev,
    pub server: Option<SocketAddr>,
    /// The mount points that they may have gone through, as far as those are known.
    pub targets: BTreeSet<Text>,
    pub is_server_back: bool,
}

/// The executor has unpublished a volume whose writes had failed.
#[derive(Clone, PartialEq)]
pub struct LostWrites {
    pub target: Text,
    pub warning: String,
    pub time: Monotonic,
}

#[derive(Default)]
struct Outage {
    server: Option<SocketAddr>,
    /// The mount points that the writes may have gone through, as far as they are known.
    targets: BTreeSet<Text>,
    /// The transport's count of replies at the latest poll.
    replies: Option<u64>,
    /// When the server was first and last seen to reply again.
    recovery: Option<(Instant, Instant)>,
}

impl Outage {
    /// Takes in one poll of the filesystem's writes and of its server's count of replies, and says whether
    /// writes from the outage may still be unflushed.
    fn continues(&mut self, writes: Writes, replies: u64, now: Instant) -> bool {
        let has_replied = self.replies.replace(replies).is_some_and(|before| before != replies);
        if has_replied {
            let first = self.recovery.map_or(now, |(first, _)| first);
            self.recovery = Some((first, now));
        } else if writes.are_in_flight {
            self.recovery.take_if(|(_, last)| now - *last >= RECOVERY_TIMEOUT);
        }
        let has_caught_up =
            self.recovery.is_some_and(|(first, last)| last - first >= CATCH_UP_TIME);
        writes.are_unflushed() && !has_caught_up
    }
}

impl WriteWatch {
    pub fn new(engine: Handle, workers: Pool) -> Self {
        Self { engine, workers, open: Arc::default(), lost: Arc::default() }
    }

    /// The unflushed writes of a filesystem, or `None` if the kernel's memory does not tell.
    pub fn writes_of(&self, dev: Dev) -> Option<Writes> {
        self.engine.kernel()?.writes(dev)
    }

    pub fn has_unflushed(&self, dev: Dev) -> bool {
        self.writes_of(dev).is_some_and(Writes::are_unflushed)
    }

    pub fn server_of(&self, dev: Dev) -> Option<SocketAddr> {
        Some(self.engine.kernel()?.nfs_transport(dev)?.server)
    }

    /// The NFS filesystems that the kernel still has, and that have no mount in the table.
    pub fn detached(&self) -> Option<Vec<Dev>> {
        let mut filesystems = nfs_filesystems(self.engine.kernel()?)?;
        self.engine.last_table(|table| filesystems.retain(|dev| !is_mounted(*dev, table)));
        Some(filesystems)
    }

    /// Those of `filesystems` that have unflushed writes, and whose server is silent for all of `timeout`.
    pub async fn unflushed_among(
        &self,
        filesystems: &[Dev],
        timeout: Duration,
    ) -> Vec<UnflushedFilesystem> {
        let checks = filesystems.iter().map(|dev| self.check(*dev, timeout));
        join_all(checks).await.into_iter().flatten().collect()
    }

    async fn check(&self, dev: Dev, timeout: Duration) -> Option<UnflushedFilesystem> {
        let kernel = self.engine.kernel()?;
        let deadline = Instant::now() + timeout;
        let read_writes = || kernel.writes(dev).filter(|writes| writes.are_unflushed());
        let mut writes = read_writes()?;
        let transport = kernel.nfs_transport(dev)?;
        if !writes.are_in_flight {
            // The kernel has not asked the server yet, so we do. If a container has the filesystem, its
            // server may be reachable only from there, and dirty pages are part of normal work.
            let mounts = kernel.mounts_of(dev)?;
            if mounts.iter().any(|mount| matches!(mount.whereabouts, Whereabouts::Namespace(_))) {
                return None;
            }
            let ping = PingNfsServer { server: transport.server, timeout };
            if self.workers.run_for(ping, 2 * timeout).await.unwrap_or(false) {
                return None;
            }
        }
        while Instant::now() < deadline {
            sleep(REPLY_CHECK_PERIOD).await;
            writes = read_writes()?;
            if kernel.nfs_transport(dev)?.replies != transport.replies {
                return None;
            }
        }
        Some(UnflushedFilesystem { dev, server: transport.server, writes })
    }

    /// Takes note of a volume that could not be flushed.
    pub fn report_unflushed(&self, dev: Dev, target: &Text) {
        let server = self.server_of(dev);
        let mut open = self.open.lock();
        let outage = open.entry(dev).or_default();
        outage.server = server.or(outage.server);
        outage.targets.insert(target.clone());
    }

    /// Takes note that a filesystem's server has just taken all its writes.
    pub fn report_flushed(&self, dev: Dev) {
        self.open.lock().remove(&dev);
    }

    /// Takes note of a volume that was let go although its writes had failed. The warning says why.
    pub fn report_lost(&self, target: &Text, warning: &str) {
        self.lost.lock().push(LostWrites {
            target: target.clone(),
            warning: warning.to_owned(),
            time: clock::monotonic(),
        });
    }

    pub(crate) fn waiting(&self) -> Vec<WaitingWrites> {
        let describe = |(dev, outage): (&Dev, &Outage)| WaitingWrites {
            dev: *dev,
            server: outage.server,
            targets: outage.targets.clone(),
            is_server_back: outage.recovery.is_some(),
        };
        self.open.lock().iter().map(describe).collect()
    }

    pub(crate) fn lately_lost(&self) -> Vec<LostWrites> {
        let mut lost = self.lost.lock();
        lost.retain(|lost| clock::monotonic() - lost.time < BRIEF_FINDING_LASTS);
        lost.clone()
    }

    /// Looks now for detached filesystems whose writes wait. The error says why that could not be ruled out.
    pub(crate) async fn search(
        &self,
        procfs: &Procfs,
        deadline: Instant,
    ) -> Result<(), &'static str> {
        const UNREADABLE: &str = "whether a detached NFS mount has unflushed writes shows only to the probes, which \
                                  need root and Linux 5.11 with BTF";
        let mut listed = listed_in_procfs(procfs);
        self.engine.last_table(|table| listed.retain(|dev| !is_mounted(*dev, table)));
        let filesystems = self.detached().unwrap_or_default();
        if deadline < Instant::now() + SILENCE_TIMEOUT
            && filesystems.iter().any(|dev| self.has_unflushed(*dev))
        {
            return Err(
                "an NFS filesystem that is not mounted here has unflushed writes, and there was no time to \
                        see whether its server takes them",
            );
        }
        self.update(self.unflushed_among(&filesystems, SILENCE_TIMEOUT).await);
        let is_unreadable = |dev: &Dev| {
            self.engine.kernel().is_none()
                || filesystems.contains(dev) && self.writes_of(*dev).is_none()
        };
        if listed.iter().any(is_unreadable) { Err(UNREADABLE) } else { Ok(()) }
    }

    /// Finds the detached filesystems whose writes wait, and follows all such writes until they are written.
    pub(crate) async fn keep_watching(self) {
        let mut detached = BTreeSet::new();
        let mut next_search = Instant::now();
        let mut last_poll = clock::Monotonic::ZERO;
        loop {
            let departed = self.engine.departures_since(last_poll);
            last_poll = clock::monotonic();
            let departed: BTreeSet<Dev> =
                departed.iter().filter(|mount| mount.is_nfs()).map(|mount| mount.dev).collect();
            let is_search_due = Instant::now() >= next_search && !self.engine.coverage().home_only;
            if is_search_due {
                next_search = Instant::now() + SEARCH_PERIOD;
            }
            // Most of those have gone altogether, which one search shows for all of them.
            if is_search_due || !departed.is_empty() {
                let alive = self.detached().unwrap_or_default().into_iter();
                detached.extend(alive.filter(|dev| is_search_due || departed.contains(dev)));
            }
            self.engine.last_table(|table| detached.retain(|dev| !is_mounted(*dev, table)));
            detached.retain(|dev| self.server_of(*dev).is_some());
            let is_new = |dev: &Dev| !self.open.lock().contains_key(dev);
            let suspects: Vec<Dev> = detached.iter().copied().filter(is_new).collect();
            let unflushed = self.unflushed_among(&suspects, self.engine.stuck_after()).await;
            self.update(unflushed);
            sleep(POLL_INTERVAL).await;
        }
    }

    fn update(&self, unflushed: Vec<UnflushedFilesystem>) {
        let mut open = std::mem::take(&mut *self.open.lock());
        if open.is_empty() && unflushed.is_empty() {
            return;
        }
        open.retain(|dev, outage| self.outage_continues(*dev, outage));
        for UnflushedFilesystem { dev, server, .. } in unflushed {
            let last_mount = self.engine.departure_of(dev).map(|(mount, _)| mount);
            let outage = open.entry(dev).or_default();
            outage.server = Some(server);
            outage.targets.extend(
                last_mount.filter(|mount| mount.is_nfs()).map(|mount| mount.target.clone()),
            );
        }
        *self.open.lock() = open;
    }

    fn outage_continues(&self, dev: Dev, outage: &mut Outage) -> bool {
        let kernel = self.engine.kernel();
        let Some((writes, transport)) =
            kernel.and_then(|kernel| kernel.writes(dev).zip(kernel.nfs_transport(dev)))
        else {
            // Without evidence, the finding lasts for as long as the filesystem is known to exist.
            return self.engine.last_table(|table| is_mounted(dev, table))
                || self.server_of(dev).is_some();
        };
        outage.continues(writes, transport.replies, Instant::now())
    }
}

fn is_mounted(dev: Dev, table: &Table) -> bool {
    table.of_dev(dev).next().is_some()
}

/// The NFS filesystems that were mounted from our network namespace. Any user may read this list.
fn listed_in_procfs(procfs: &Procfs) -> Vec<Dev> {
    parse_volumes(&procfs.line("self/net/nfsfs/volumes").unwrap_or_default())
}

/// Reads the fourth column of `nfsfs/volumes`, which has the device numbers.
fn parse_volumes(text: &str) -> Vec<Dev> {
    text.lines().filter_map(|line| Dev::parse(line.split_whitespace().nth(3)?)).collect()
}

/// Searching all superblocks takes milliseconds, which a node without the NFS client is spared.
fn nfs_filesystems(kernel: &Kernel) -> Option<Vec<Dev>> {
    let lacks_client = sysfs::directory().is_ok() && sysfs::names("module/nfs").is_empty();
    if lacks_client { Some(Vec::new()) } else { kernel.nfs_filesystems() }
}

#[cfg(test)]
mod tests {
    use super::{Duration, Instant, Outage, Writes};

    const FLUSHED: Writes = Writes { files: 0, are_in_flight: false, has_lost_some: false };
    const DIRTY: Writes = Writes { files: 1, ..FLUSHED };
    const SENT: Writes = Writes { are_in_flight: true, ..DIRTY };
    const DIRECT: Writes = Writes { files: 0, ..SENT };

    /// The second of a poll, the writes that it finds, and the server's count of replies.
    type Poll = (u64, Writes, u64);

    #[test]
    fn an_outage_ends_when_all_is_flushed_or_the_server_has_replied_for_a_minute() {
        #[rustfmt::skip]
        let cases: &[(&str, &[Poll], bool)] = &[
            ("silent", &[(0, SENT, 7), (600, SENT, 7)], true),
            ("a direct write", &[(0, DIRECT, 7), (1, DIRECT, 7)], true),
            ("flushed", &[(0, SENT, 7), (1, FLUSHED, 8)], false),
            ("one reply", &[(0, SENT, 7), (100, SENT, 8)], true),
            ("replies for 59 s", &[(0, SENT, 7), (1, SENT, 8), (60, SENT, 9)], true),
            ("replies for 60 s", &[(0, SENT, 7), (1, SENT, 8), (61, SENT, 9)], false),
            ("silent again", &[(0, SENT, 7), (1, SENT, 8), (11, SENT, 8), (61, SENT, 9)], true),
            ("briefly silent", &[(0, SENT, 7), (1, SENT, 8), (10, SENT, 8), (61, SENT, 9)], false),
            ("quiet while idle", &[(0, SENT, 7), (1, SENT, 8), (30, DIRTY, 8), (61, SENT, 9)], false),
        ];
        let start = Instant::now();
        for (name, polls, expected) in cases {
            let mut outage = Outage::default();
            let mut continues = true;
            for (second, writes, replies) in *polls {
                assert!(continues, "{name} ended before second {second}");
                continues =
                    outage.continues(*writes, *replies, start + Duration::from_secs(*second));
            }
            assert_eq!(continues, *expected, "{name}");
        }
    }

    #[test]
    fn the_kernels_list_of_nfs_volumes_gives_their_device_numbers() {
        let text = "NV SERVER   PORT DEV          FSID                              FSC\n\
                    v4 c0000201  801 0:53         8f3a:0                            no\n\
                    v3 c0000202  801 0:1054       1:0                               no\n\
                    v4\n";
        assert_eq!(super::parse_volumes(text), ["0:53", "0:1054"].map(crate::fixtures::dev));
    }
}
