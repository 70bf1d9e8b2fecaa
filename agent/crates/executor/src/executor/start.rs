//! Sets the executor up when the daemon starts, and tells `status` whether it can work.

use std::{collections::HashMap, path::PathBuf, sync::Arc};

use mountscope_diagnosis::health::HealthChecker;
use mountscope_engine::Handle;
use mountscope_model::event::{Text, Time};
use mountscope_sys::mount_api;
use mountscope_worker::Pool;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Executor, Shared, State, report::Reporter};
use crate::{KubeletSetup, OLD_KERNEL, Roots, records::Records, schedule::Scheduler};

impl Executor {
    pub async fn start(
        allow_under: Vec<Text>,
        kubelet: Option<KubeletSetup>,
        engine: Handle,
        workers: Pool,
        checker: HealthChecker,
    ) -> Self {
        let roots = Roots::resolve(allow_under, &workers).await;
        let (pod_roots, namespaces) = match kubelet {
            Some(setup) => (Roots::of_pods(&setup.root, &workers).await, setup.namespaces),
            None => Default::default(),
        };
        if roots.is_kernel_too_old || pod_roots.is_kernel_too_old {
            engine.features().off("executor", OLD_KERNEL.to_owned(), "use a newer kernel");
        } else if roots.real.is_empty() && pod_roots.real.is_empty() {
            engine.features().off(
                "executor",
                "no directory is allowed, so the daemon only observes".to_owned(),
                "pass --allow-under DIR, on Linux 5.12 or later",
            );
        } else if *mount_api::TRIAL == Err(rustix::io::Errno::PERM) {
            let reason = "the daemon has no right to mount, so the kernel will refuse its work";
            engine.features().off("executor", reason.to_owned(), "run as root");
        } else {
            engine.features().on("executor");
        }
        let state = State {
            // An id from before a restart must name no operation after it.
            scheduler: Scheduler::new(fastrand::u64(..), Time::now().as_serial_number()),
            alarm: None,
            reporter: Reporter::default(),
            listeners: HashMap::new(),
            stops: HashMap::new(),
            unmounting: HashMap::new(),
            turns: HashMap::new(),
        };
        let shared = Shared {
            roots,
            pod_roots,
            namespaces,
            engine,
            leftover_workers: workers.leftover_workers(),
            workers,
            checker,
            state: Mutex::new(state),
            records: Mutex::default(),
            alarm_moved: Notify::new(),
        };
        let executor = Self { shared: Arc::new(shared) };
        tokio::spawn(executor.clone().run_timer());
        executor
    }

    /// Takes up the records that an earlier daemon has saved in `directory`, and saves new ones there. Call
    /// this before the first request.
    pub async fn keep_records_in(&self, directory: PathBuf, boot_id: &str) {
        if self.shared.roots.real.is_empty() && self.shared.pod_roots.real.is_empty() {
            return;
        }
        let engine = &self.shared.engine;
        match Records::restore(directory.clone(), boot_id, engine).await {
            Ok(records) => *self.records() = records,
            Err(error) => engine.features().off(
                "records",
                format!(
                    "a restart will forget what was asked for: cannot use {}: {error}",
                    directory.display()
                ),
                "remove that directory, or choose another --socket",
            ),
        }
    }
}
