//! The processes that serve each FUSE filesystem, and how the latest of them has ended.

use std::time::Duration;

use foldhash::HashMap;
use mountscope_bpf::probes::fuse_servers::{Ending, FuseServerFinder, ServerExit, ServerProcess};
use mountscope_engine::sources::cpu_time;
use mountscope_model::{fstype::Driver, table::Dev};
use mountscope_sys::clock::{self, Monotonic};

use super::filesystems::{Backing, Filesystems};

/// A new server often hands its connection to another process, so it is looked for once more after this long.
const SECOND_SEARCH: Duration = Duration::from_secs(3);
/// Searching takes at most one part in this many of the time.
const SEARCH_SHARE: u32 = 50;
/// The exit of a server whose filesystem has not been seen is kept this long.
const UNCLAIMED_EXIT_LASTS: Duration = Duration::from_secs(5);
const MAX_LISTED: usize = 4;

#[derive(Default)]
struct Connection {
    /// The youngest comes first, since a mounter starts before the server that it hands the connection to.
    holders: Vec<ServerProcess>,
    exit: Option<ServerExit>,
}

pub struct FuseServers {
    /// This is `None` while the feature `fuse_servers` is off.
    finder: Option<FuseServerFinder>,
    connections: HashMap<Dev, Connection>,
    unclaimed_exits: Vec<(Monotonic, ServerExit)>,
    search_due: Option<Monotonic>,
    not_before: Monotonic,
    /// Changes whenever anything here does.
    pub version: u64,
}

impl FuseServers {
    pub fn new(finder: Option<FuseServerFinder>) -> Self {
        Self {
            finder,
            connections: HashMap::default(),
            unclaimed_exits: Vec::new(),
            search_due: None,
            not_before: Monotonic::ZERO,
            version: 0,
        }
    }

    pub fn of(&self, dev: Dev) -> (&[ServerProcess], Option<&ServerExit>) {
        self.connections
            .get(&dev)
            .map_or((&[], None), |connection| (&connection.holders, connection.exit.as_ref()))
    }

    /// The kernel gives the number of a filesystem that has gone to the next.
    pub fn forget(&mut self, dev: Dev) {
        self.connections.remove(&dev);
    }

    /// Has the next [`Self::follow`] look for the servers again.
    pub fn search_soon(&mut self) {
        self.search_due = Some(Monotonic::ZERO);
    }

    /// Takes in the exits, and looks for the servers of new filesystems.
    pub fn follow(&mut self, filesystems: &Filesystems) {
        let Some(finder) = &mut self.finder else { return };
        let now = clock::monotonic();
        let exits = finder.take_exits();
        let is_new = |(dev, backing): &(&Dev, &Backing)| {
            **backing == Backing::Server(Driver::Fuse) && !self.connections.contains_key(dev)
        };
        let new: Vec<Dev> =
            filesystems.backings.iter().filter(is_new).map(|(dev, _)| *dev).collect();
        if !exits.is_empty() {
            self.version += 1;
            self.search_soon();
        }
        exits.into_iter().for_each(|exit| self.take_in(exit, now));
        self.unclaimed_exits.retain(|(time, _)| now - *time < UNCLAIMED_EXIT_LASTS);
        let is_due = !new.is_empty()
            || self.search_due.is_some_and(|due| due <= now) && !self.connections.is_empty();
        if !is_due || now < self.not_before {
            return;
        }
        for dev in &new {
            let exit = self.unclaimed_exits.iter().rfind(|(_, exit)| exit.dev == Some(*dev));
            self.connections.insert(
                *dev,
                Connection { holders: Vec::new(), exit: exit.map(|(_, exit)| exit.clone()) },
            );
        }
        let ((), cost) = cpu_time(|| self.search(&new));
        self.not_before = now + cost * SEARCH_SHARE;
        self.search_due = (!new.is_empty()).then(|| now + SECOND_SEARCH);
    }

    fn take_in(&mut self, exit: ServerExit, now: Monotonic) {
        if exit.dev.is_some_and(|dev| !self.connections.contains_key(&dev)) {
            return self.unclaimed_exits.push((now, exit));
        }
        for (dev, connection) in &mut self.connections {
            let was_holder =
                connection.holders.extract_if(.., |holder| holder.id == exit.server.id).count() > 0;
            // What dies with a server, as its supervisor may, says less than the server's own end.
            let says_less = exit.how == Ending::Code(0)
                && connection.exit.as_ref().is_some_and(|known| known.how != Ending::Code(0));
            if (was_holder || exit.dev == Some(*dev)) && !says_less {
                connection.exit = Some(exit.clone());
            }
        }
    }

    fn search(&mut self, new: &[Dev]) {
        let Some(finder) = &mut self.finder else { return };
        // Without a list, the servers are described as unknown.
        let found = finder.list().unwrap_or_default();
        for (dev, connection) in &mut self.connections {
            let own = found.iter().rev().filter(|(other, _)| other == dev);
            let holders: Vec<ServerProcess> =
                own.take(MAX_LISTED).map(|(_, server)| server.clone()).collect();
            // One that has closed its connection is about to exit, and is kept so that its exit is recognised.
            if holders.is_empty() || holders == connection.holders {
                continue;
            }
            // An exit is over and done with once another process has taken the connection, or was only a hand-over.
            let is_taken_over = new.contains(dev)
                || holders.iter().any(|holder| !connection.holders.contains(holder));
            connection.exit.take_if(|_| is_taken_over);
            connection.holders = holders;
            self.version += 1;
        }
        // The same goes for the exit of a mounter whose server lives on.
        for connection in
            self.connections.values_mut().filter(|connection| !connection.holders.is_empty())
        {
            connection.exit.take_if(|exit| exit.how == Ending::Code(0));
        }
    }
}
