//! Why a source could not start, or could not bring the table up to date.

use std::io;

use mountscope_bpf::probes::ProbeError;
use mountscope_model::table::mountinfo::LineError;
use nix::errno::Errno;

#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error("cannot read mountinfo")]
    Read(#[from] io::Error),
    #[error("cannot parse a line of mountinfo")]
    Line(#[from] LineError),
    #[error("fanotify has no mount events here")]
    Fanotify(#[source] Errno),
    #[error("cannot ask the kernel about mounts by id")]
    Statmount(#[source] Errno),
    #[error("records were lost while the table was being read")]
    Disturbed,
    #[error("this source needs the probes, and they are off")]
    NoProbes,
    #[error("the paths of mount {0} are too long for the probes")]
    Undescribable(u32),
    #[error("the daemon's root directory is not a mount point")]
    NoRoot,
    #[error("{0}")]
    Disagrees(String),
    #[error("the self-test failed at {step}")]
    SelfTest {
        step: &'static str,
        #[source]
        cause: Box<SourceError>,
    },
    #[error(transparent)]
    Io(io::Error),
    #[error(transparent)]
    Probe(#[from] ProbeError),
}
