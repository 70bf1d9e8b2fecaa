//! Identifies the process at the other end of a connection, so that an operation can name who
//! requested it.

use std::sync::{Arc, OnceLock};

use mountscope_model::event::{Parent, Process, Text};
use mountscope_sys::procfs::Procfs;
use tokio::net::UnixStream;

pub struct Peer {
    pid: Option<u32>,
    uid: Option<u32>,
    named: OnceLock<Arc<Process>>,
}

impl Peer {
    pub fn of(stream: &UnixStream) -> Self {
        let credentials = stream.peer_cred().ok();
        let pid = credentials.and_then(|peer| u32::try_from(peer.pid()?).ok());
        Self {
            pid: pid.filter(|pid| *pid != 0),
            uid: credentials.map(|peer| peer.uid()),
            named: OnceLock::new(),
        }
    }

    /// This process, as if it were its own client.
    pub fn of_self(procfs: &Procfs) -> Self {
        Self {
            pid: procfs.own_pid(),
            uid: Some(rustix::process::getuid().as_raw()),
            named: OnceLock::new(),
        }
    }

    /// Returns the client's process. Its name is read from procfs on the first call, and is then
    /// kept for the rest of the connection.
    pub fn process(&self, procfs: &Procfs) -> Arc<Process> {
        let name = || {
            let name_of = |pid: u32| procfs.line(&format!("{pid}/comm")).ok().map(Text::from);
            let parent = self.pid.and_then(|pid| procfs.stat_column(pid, 4)?.parse().ok());
            let parent = parent.filter(|pid| *pid != 0);
            Arc::new(Process {
                pid: self.pid,
                uid: self.uid,
                comm: self.pid.and_then(name_of),
                parent: parent.map(|pid| Parent { pid: Some(pid), comm: name_of(pid) }),
                ..Process::default()
            })
        };
        self.named.get_or_init(name).clone()
    }
}
