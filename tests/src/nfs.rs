//! A real NFS server on the loopback of a guest, and its outages.
//!
//! A guest has one kernel server. Each [`NfsServer`] is a relay to it, with an address and a
//! directory that no other test gets, so clients take it for a server of its own.

mod relay;

use std::{
    ffi::CString,
    fs, io,
    net::{Ipv4Addr, SocketAddrV4},
    panic::resume_unwind,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Once,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use nix::{
    sched::{CloneFlags, unshare},
    unistd::sethostname,
};
use rustix::mount::{MountFlags, mount};

use self::relay::{Pace, Relay};
use crate::host;

const PORT: u16 = 2049;
const EXPORT_ROOT: &str = "/run/nfs-server/export";
/// The first address that a relay may take. The kernel's server listens on the addresses below it.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 10);

/// One test's NFS server. It serves until the process ends, so that its mounts can be torn down
/// after it is dropped.
pub struct NfsServer {
    address: Ipv4Addr,
    relay: Relay,
    /// Whether a firewall rule is in place. `heal` runs nft only then, because that is slow under
    /// emulation.
    is_filtered: AtomicBool,
}

impl NfsServer {
    /// Starts a new server, whose outages affect no other.
    #[track_caller]
    pub fn start() -> Self {
        assert!(host::is_guest(), "NFS needs a guest: run `cargo xtask vm`");
        static STARTED: Once = Once::new();
        STARTED.call_once(|| control(&["start"]));
        let address = claim_address();
        let kernels = SocketAddrV4::new(Ipv4Addr::LOCALHOST, PORT);
        let relay = Relay::start(SocketAddrV4::new(address, PORT), kernels);
        Self { address, relay, is_filtered: AtomicBool::new(false) }
    }

    pub fn address(&self) -> Ipv4Addr {
        self.address
    }

    /// The exported directory, as the server sees it.
    pub fn directory(&self) -> PathBuf {
        directory_of(self.address)
    }

    /// Exports a directory of [`Self::directory`] to version 3 so that root has no rights in it.
    pub fn squash_root_in(&self, name: &str) {
        let options = format!(
            "rw,insecure,root_squash,no_subtree_check,fsid={}",
            self.address.to_bits() & 0xffff
        );
        let export = format!("127.0.0.0/8:{}", self.directory().join(name).display());
        crate::run(&[
            "nsenter",
            "--target=1",
            "--mount",
            "exportfs",
            "-i",
            "-o",
            &options,
            &export,
        ]);
    }

    /// The source to mount with these options. The export's path depends on the NFS version.
    pub fn source(&self, options: &str) -> String {
        let root = if is_version_3(options) { EXPORT_ROOT } else { "" };
        format!("{0}:{root}/{0}", self.address)
    }

    /// Adds what the syscall needs to `options`. Without a `vers=`, the version is 4.2.
    pub fn options(&self, options: &str) -> String {
        let needed = if is_version_3(options) {
            "nolock,proto=tcp,mountproto=tcp"
        } else if options.contains("vers=") {
            "clientaddr=127.0.0.1"
        } else {
            "vers=4.2,clientaddr=127.0.0.1"
        };
        format!("addr={},{needed},{options}", self.address).trim_end_matches(',').to_owned()
    }

    /// Mounts the export on `target`, which is created if need be.
    #[track_caller]
    pub fn mount(&self, target: impl AsRef<Path>, options: &str) {
        self.try_mount(target, options).unwrap();
    }

    pub fn try_mount(&self, target: impl AsRef<Path>, options: &str) -> io::Result<()> {
        let target = target.as_ref();
        let source = self.source(options);
        let data = CString::new(self.options(options))?;
        fs::create_dir_all(target)?;
        Ok(self.as_client(|| mount(source, target, "nfs", MountFlags::empty(), &*data))?)
    }

    /// Runs `work` in a thread whose host name belongs to this server. Start in it any process
    /// that is to mount the server with NFS 4.1 or later: a client of the same name would find
    /// that all addresses are one server, and use the connection of whichever it met first.
    pub fn as_client<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let renamed = || {
            unshare(CloneFlags::CLONE_NEWUTS).unwrap();
            sethostname(format!("client-of-{}", self.address)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(renamed).join())
            .unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Simulates a cut network: nothing is answered, not even by TCP.
    pub fn drop_traffic(&self) -> Outage<'_> {
        self.filter("drop")
    }

    /// Simulates a stopped server: connections are reset, and new ones are refused.
    pub fn refuse_connections(&self) -> Outage<'_> {
        self.filter("refuse")
    }

    fn filter(&self, how: &str) -> Outage<'_> {
        self.is_filtered.store(true, Ordering::Relaxed);
        control(&[how, &self.address.to_string()]);
        Outage(self)
    }

    /// Simulates a hung server: TCP works, but requests are not answered until it is healed.
    pub fn never_reply(&self) -> Outage<'_> {
        self.relay.set_pace(Pace::Stopped);
        Outage(self)
    }

    /// Simulates a slow server. Every reply is late, but while any is due, one comes at least once
    /// in each `delay`.
    pub fn delay_replies(&self, delay: Duration) -> Outage<'_> {
        self.relay.set_pace(Pace::Delayed(delay));
        Outage(self)
    }

    /// Ends all outages of this server.
    pub fn heal(&self) {
        self.relay.set_pace(Pace::Prompt);
        if self.is_filtered.swap(false, Ordering::Relaxed) {
            control(&["heal", &self.address.to_string()]);
        }
    }
}

/// An outage of a server, which ends when this is dropped.
#[must_use = "the outage ends when this is dropped"]
pub struct Outage<'a>(&'a NfsServer);

impl Outage<'_> {
    pub fn heal(self) {}
}

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        self.0.heal();
    }
}

#[track_caller]
fn control(arguments: &[&str]) {
    let output = Command::new("nfs-server").args(arguments).output().unwrap();
    assert!(
        output.status.success() || thread::panicking(),
        "nfs-server {arguments:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
}

/// Finds an unused address, and claims it by creating its directory. That also keeps other test
/// processes from taking it.
fn claim_address() -> Ipv4Addr {
    let claim = |address: &Ipv4Addr| match fs::create_dir(directory_of(*address)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
        made => made.map(|()| true).unwrap(),
    };
    (FIRST_ADDRESS..Ipv4Addr::new(127, 0, 255, 255)).find(claim).unwrap()
}

fn directory_of(address: Ipv4Addr) -> PathBuf {
    Path::new(EXPORT_ROOT).join(address.to_string())
}

fn is_version_3(options: &str) -> bool {
    options.split(',').any(|option| matches!(option, "vers=3" | "nfsvers=3"))
}
