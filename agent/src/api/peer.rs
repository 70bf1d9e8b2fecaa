//! Who is at the other end of a connection.

use std::sync::{Arc, OnceLock};

use tokio::net::UnixStream;

use crate::{
    event::{Process, Text},
    sys::procfs::Procfs,
};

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

    /// With the name that it had when this was first asked.
    pub fn process(&self, procfs: &Procfs) -> Arc<Process> {
        let name = || {
            let comm = self.pid.and_then(|pid| procfs.line(&format!("{pid}/comm")).ok());
            let comm = comm.map(Text::from);
            Arc::new(Process { pid: self.pid, uid: self.uid, comm, ..Process::default() })
        };
        self.named.get_or_init(name).clone()
    }
}
