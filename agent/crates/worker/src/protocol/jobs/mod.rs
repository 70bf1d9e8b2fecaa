//! The list of jobs. Each job's input is declared in the file of its subject.

mod devices;
mod fixing;
mod health;
mod holders;
mod kubelet;
mod lookup;
mod mounting;
mod nfs;
mod output;
mod processes;
mod unmounting;

use mountscope_model::{answers::holders::Holder, event::Text, kubelet::VolumeFile, space::Space};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::{
    devices::*, fixing::*, health::*, holders::*, kubelet::*, lookup::*, mounting::*, nfs::*,
    output::*, processes::*, unmounting::*,
};
use super::JobError;
use crate::findings::{
    Bind, Checked, Kubelet, Lookup, Namespaces, PodDirectory, SleepingCall, WalkEnd,
};

/// A piece of work for a worker. `crate::jobs` implements each one.
pub trait Job: Into<AnyJob> {
    type Answer: Serialize + DeserializeOwned + Send + 'static;
}

/// Lists every job with the type of its answer.
macro_rules! jobs {
    ($($job:ident => $answer:ty,)*) => {
        #[derive(Serialize, Deserialize)]
        pub enum AnyJob {
            $($job($job),)*
        }

        $(
            impl Job for $job {
                type Answer = $answer;
            }

            impl From<$job> for AnyJob {
                fn from(job: $job) -> Self {
                    Self::$job(job)
                }
            }
        )*
    };
}

jobs! {
    Follow => Text,
    Confirm => (),
    Examine => Examination,
    Mount => Mounted,
    Adjust => (),
    Remount => (),
    Unmount => Vec<FlushFailure>,
    Flush => Option<JobError>,
    PingNfsServer => bool,
    IsSendingTo => bool,
    IsInUse => bool,
    Remove => bool,
    HealthCheck => Checked,
    Measure => Vec<Result<Space, JobError>>,
    LookUp => Lookup,
    Locate => WalkEnd,
    CountEntries => Option<u64>,
    ReadMapperStatus => Vec<Vec<MapperTarget>>,
    FindOpenFiles => Vec<u32>,
    FindMappedFiles => Vec<u32>,
    FindLoopsAndSwaps => Vec<Holder>,
    FindCopies => Namespaces,
    FindNamespaces => Namespaces,
    ReadMountinfo => Vec<Option<Text>>,
    FindSleepingCalls => Vec<SleepingCall>,
    FindKubelet => Option<Kubelet>,
    ListPods => Vec<PodDirectory>,
    FindPodCgroups => Vec<Text>,
    ReadVolumeFiles => Vec<Option<VolumeFile>>,
    ReadBinds => Vec<Vec<Bind>>,
    ReadBundle => Option<Vec<Bind>>,
    WriteFile => Written,
    Rebind => Fixed,
    UnmountLeftover => Fixed,
    AbortConnection => Fixed,
    ShutDownNfs => Fixed,
}
