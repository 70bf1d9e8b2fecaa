//! The daemon's handle on one worker process. It holds the process by a pidfd, and nothing else
//! waits for that process, so its exit status cannot be stolen.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    process::Stdio,
    time::Duration,
};

use mountscope_model::backoff::Backoff;
use mountscope_sys::{self as sys, process, procfs::Procfs, reader::Reader};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, kill_process_group, pidfd_open,
    pidfd_send_signal, test_kill_process_group, waitid,
};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, unix::AsyncFd},
    net::unix::pipe,
};

use super::{
    protocol::{AnyJob, Message},
    wire,
};

const MAX_MESSAGE_BYTES: u64 = 16 << 20;

/// Whether a new worker moves itself out of the cgroup of the process that starts it.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum CgroupChoice {
    Leave,
    Stay,
}

pub struct Worker {
    pub pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
    /// The worker's stdin. This and `messages` are pipes, not a socket pair, because reading from a
    /// socket wakes its other end, which doubles the wake-ups.
    jobs: pipe::Sender,
    messages: BufReader<Reader>,
    /// The part of a message that has been read so far. It is kept here so that `receive` is cancel
    /// safe.
    partial: Vec<u8>,
    /// The process group of the helper that it is running.
    helper: Option<Pid>,
}

impl Worker {
    pub fn spawn(procfs: &Procfs, cgroup: CgroupChoice) -> io::Result<Self> {
        let (stdin, jobs) = io::pipe()?;
        let (messages, stdout) = io::pipe()?;
        let mut command = process::own_program(procfs);
        // A worker that cannot be killed must not hold our output open.
        command.arg("worker").stdin(stdin).stdout(stdout).stderr(Stdio::null());
        if cgroup == CgroupChoice::Leave {
            command.arg("--leave-cgroup");
        }
        let pid = Pid::from_child(&process::tie_to_this_thread(&mut command).spawn()?);
        Ok(Self {
            pid,
            pidfd: sys::watch_readable(pidfd_open(pid, PidfdFlags::empty())?)?,
            jobs: pipe::Sender::from_owned_fd(jobs.into())?,
            messages: BufReader::new(Reader::new(messages.into())?),
            partial: Vec::new(),
            helper: None,
        })
    }

    pub async fn send(&mut self, job: &AnyJob) -> io::Result<()> {
        self.jobs.write_all(&wire::encode(job)?).await
    }

    pub async fn receive<Answer: DeserializeOwned>(&mut self) -> io::Result<Message<Answer>> {
        (&mut self.messages)
            .take(MAX_MESSAGE_BYTES)
            .read_until(wire::END, &mut self.partial)
            .await?;
        let message = wire::decode(&mut std::mem::take(&mut self.partial))?;
        match message {
            Message::ProgramStarted(pid) => self.helper = Pid::from_raw(pid),
            Message::Finished(_) => self.helper = None,
            Message::Placed(_) | Message::Progress(_) => {}
        }
        Ok(message)
    }

    pub fn kill(&self) {
        let _ = pidfd_send_signal(self.pidfd.get_ref(), Signal::KILL);
        if let Some(helper) = self.helper {
            let _ = kill_process_group(helper, Signal::KILL);
        }
    }

    /// Reaps the worker once it has exited. In a hung filesystem, that can take for ever.
    pub async fn reap(&self) {
        let _ = self.pidfd.readable().await;
        let _ = waitid(
            WaitId::PidFd(self.pidfd.get_ref().as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG,
        );
    }

    /// Waits until nothing is left of the killed helper's process group.
    pub async fn helper_gone(&mut self) {
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_secs(1));
        while self.helper.is_some_and(|helper| test_kill_process_group(helper).is_ok()) {
            tokio::time::sleep(backoff.next_delay()).await;
        }
        self.helper = None;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill();
    }
}
