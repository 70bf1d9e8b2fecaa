//! The mount table that a question is about: our own, or that of another process.

use std::io::ErrorKind;

use mountscope_engine::{Handle, sources};
use mountscope_model::table::Table;
use mountscope_sys::procfs::Procfs;
use mountscope_worker::{Pool, protocol::ReadMountinfo};
use tokio::time::Instant;

use super::error::WhyError;

pub enum MountNamespace {
    Home(Handle),
    Process(u32, Box<Table>),
}

impl MountNamespace {
    pub async fn of(
        pid: u32,
        engine: &Handle,
        workers: &Pool,
        procfs: &Procfs,
        deadline: Instant,
    ) -> Result<Self, WhyError> {
        let failed = |reason: &dyn ToString| WhyError::Unreadable(pid, reason.to_string());
        let mnt_ns = procfs.namespace(pid, "mnt").map_err(|error| match error.kind() {
            ErrorKind::NotFound => WhyError::NoProcess(pid),
            _ => failed(&error),
        })?;
        let has_our_root = procfs.link(&format!("{pid}/root")).is_ok_and(|root| root == b"/");
        if mnt_ns == engine.coverage().home_ns && has_our_root {
            return Ok(Self::Home(engine.clone()));
        }
        let texts = workers.run_until(ReadMountinfo(vec![pid]), deadline).await;
        let text = texts.map_err(|error| failed(&error))?.pop().flatten();
        let text = text.ok_or_else(|| failed(&"they are too many"))?;
        let table = sources::table_from(&text).map_err(|error| failed(&error))?;
        Ok(Self::Process(pid, table.into()))
    }

    /// The thread whose root the table's paths start from, unless it is ours.
    pub fn thread(&self) -> Option<u32> {
        if let Self::Process(pid, _) = self { Some(*pid) } else { None }
    }

    pub fn with_table<T>(&self, read: impl FnOnce(&Table) -> T) -> T {
        match self {
            Self::Home(engine) => engine.last_table(read),
            Self::Process(_, table) => read(table),
        }
    }
}
