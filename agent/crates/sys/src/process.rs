//! Starting children whose exit status cannot get lost.

use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::Command,
    sync::OnceLock,
};

use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::{
        prctl,
        signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
    },
    unistd::{ForkResult, fchdir, fork, getpid, getppid, setsid},
};

use super::procfs::Procfs;

/// Resets and unblocks SIGCHLD. A process can inherit `SIG_IGN` for it, and the kernel then throws
/// the exit statuses of its children away.
/// Call it before any handler for SIGCHLD is installed.
pub fn keep_child_statuses() -> io::Result<()> {
    // SAFETY: the default action runs no code of ours.
    unsafe {
        sigaction(
            Signal::SIGCHLD,
            &SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty()),
        )
    }?;
    Ok(SigSet::from(Signal::SIGCHLD).thread_unblock()?)
}

/// Finds a child that has exited, without reaping it. This calls libc, because nix's `waitid` fails
/// on a child that a real-time signal killed.
pub fn exited_child() -> Option<rustix::process::Pid> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all zeros is a valid `siginfo_t`, and its pid stays zero unless waitid finds a child.
    let pid = unsafe {
        let mut status: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_ALL, 0, &raw mut status, flags);
        status.si_pid()
    };
    rustix::process::Pid::from_raw(pid)
}

/// Whether two threads have one table of descriptors, as nearly all do. If the kernel will not say, the
/// answer is yes.
pub fn share_descriptors(first: u32, second: u32) -> bool {
    const KCMP_FILES: libc::c_int = 2;
    // SAFETY: kcmp takes only numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, first, second, KCMP_FILES, 0, 0) <= 0 }
}

/// Set in a worker that must enter its parent's mount namespace by itself.
const FOLLOW_PARENT: &str = "MOUNTSCOPE_FOLLOW_PARENT";
/// The mount namespace that has this program's shared libraries, once the process has left it.
static LIBRARIES: OnceLock<File> = OnceLock::new();

/// Prepares for leaving this mount namespace, for one that may have no /proc, no /sys and no libraries.
pub fn prepare_to_leave_namespace() -> io::Result<()> {
    let procfs = Procfs::open()?;
    let _ = super::sysfs::directory();
    // Holding the namespace keeps its mounts alive, so a static binary does not.
    if !cfg!(target_feature = "crt-static") {
        let _ = LIBRARIES.set(procfs.file("self/ns/mnt")?);
    }
    Ok(())
}

/// Moves the calling thread, and no other, into a mount namespace.
pub fn enter_with_this_thread(namespace: &File) -> io::Result<()> {
    unshare(CloneFlags::CLONE_FS)?;
    Ok(setns(namespace, CloneFlags::CLONE_NEWNS)?)
}

/// As [`follow_parent`], for a process that goes on to read sysfs and to run this program again.
pub fn follow_parent_prepared(procfs: &Procfs) -> io::Result<()> {
    if std::env::var_os(FOLLOW_PARENT).is_some() {
        let _ = super::sysfs::directory();
        let _ = LIBRARIES.set(procfs.file("self/ns/mnt")?);
    }
    follow_parent(procfs)
}

/// Moves a process that had to be started in another mount namespace into that of its parent.
pub fn follow_parent(procfs: &Procfs) -> io::Result<()> {
    if std::env::var_os(FOLLOW_PARENT).is_some() {
        let parent = procfs.own_pid().and_then(|own| procfs.stat_column(own, 4));
        let namespace =
            procfs.file(&format!("{}/ns/mnt", parent.ok_or(io::ErrorKind::NotFound)?))?;
        setns(namespace, CloneFlags::CLONE_NEWNS)?;
        fchdir(procfs.directory())?;
    }
    Ok(())
}

/// A command that runs this program again, even if its file has been moved or replaced. The child
/// has procfs as its working directory.
pub fn own_program(procfs: &Procfs) -> Command {
    let mut command = Command::new("self/exe");
    // These variables configure this process, and some hold secrets. They are not passed on, since a
    // descendant such as a FUSE server would keep them for as long as it runs.
    let is_private = |name: &OsString| {
        ["OTEL_", "MOUNTSCOPE_", "NOTIFY_SOCKET", "WATCHDOG_"]
            .iter()
            .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
    };
    std::env::vars_os()
        .map(|(name, _)| name)
        .filter(is_private)
        .for_each(|name| _ = command.env_remove(name));
    let directory = procfs.directory();
    let libraries = LIBRARIES.get();
    command.envs(libraries.map(|_| (FOLLOW_PARENT, "1")));
    let prepare = move || {
        libraries.map(|namespace| setns(namespace, CloneFlags::CLONE_NEWNS)).transpose()?;
        Ok(fchdir(&directory)?)
    };
    // SAFETY: setns and fchdir are async-signal-safe, and the descriptors stay open.
    unsafe { command.arg0("mountscope").pre_exec(prepare) };
    command
}

/// Starts a process that is not the caller's child, in a session of its own. The nearest subreaper adopts
/// it. An error in starting its program is still returned.
pub fn spawn_detached(command: &mut Command) -> io::Result<()> {
    let prepare = || {
        setsid()?;
        // SAFETY: this is already the child of a fork, which has one thread and holds none of libc's
        // locks. Its own child only goes on to exec.
        if unsafe { fork() }?.is_parent() {
            // SAFETY: `_exit` runs none of our code.
            unsafe { libc::_exit(0) }
        }
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
    unsafe { command.pre_exec(prepare) }.spawn()?.wait().map(drop)
}

/// Runs `work` in a copy of this process, which is killed when this one ends unless it calls [`outlive_parent`].
pub fn fork_tied(procfs: &Procfs, work: impl FnOnce()) -> io::Result<rustix::process::Pid> {
    if procfs.numbers_in("self/task").len() != 1 {
        return Err(io::Error::other("a process with several threads cannot be forked"));
    }
    let parent = getpid();
    // SAFETY: this process has one thread, so the copy holds no lock that nobody would release.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return rustix::process::Pid::from_raw(child.as_raw())
            .ok_or(io::ErrorKind::NotFound.into());
    }
    if prctl::set_pdeathsig(Signal::SIGKILL).is_ok() && getppid() == parent {
        work();
    }
    // SAFETY: `_exit` runs none of our code.
    unsafe { libc::_exit(0) }
}

/// From now on only a SIGKILL that is meant for this very process ends it.
pub fn outlive_parent() -> io::Result<()> {
    SigSet::all().thread_block()?;
    prctl::set_pdeathsig(None)?;
    Ok(setsid().map(drop)?)
}

/// The user namespace that owns another namespace.
pub fn owner_of_namespace(namespace: &File) -> io::Result<File> {
    const NS_GET_USERNS: libc::Ioctl = 0xb701;
    // SAFETY: this request takes no argument.
    let result = unsafe { libc::ioctl(namespace.as_raw_fd(), NS_GET_USERNS) };
    Ok(super::own(result.into())?.into())
}

/// Gives the child a session of its own, and has the kernel kill it when the calling thread ends.
/// The child's own children inherit the session, but are not killed.
pub fn tie_to_this_thread(command: &mut Command) -> &mut Command {
    let parent = getpid();
    let prepare = move || {
        setsid()?;
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if getppid() == parent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes only async-signal-safe calls, and does not allocate.
    unsafe { command.pre_exec(prepare) }
}
