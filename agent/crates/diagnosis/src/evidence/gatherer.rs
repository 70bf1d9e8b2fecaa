//! Runs the gathering of one kind of evidence in a task of its own, so that a worker which hangs in it holds up
//! nothing else. Those who ask at the same time share one run.

use std::{sync::Arc, time::Duration};

use mountscope_model::backoff::Backoff;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// How much is asked of a run.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Depth {
    /// What is due anyway, at a cost that an idle daemon can bear.
    #[default]
    Routine,
    /// A fault has appeared, and whom it concerns must be known soon.
    Urgent,
    /// A person has asked, so everything is looked at afresh.
    Everything,
}

pub trait Gather: Send + 'static {
    type Evidence: Default + Send + Sync + 'static;

    /// Gives `None` if nothing has changed.
    fn gather(
        &mut self,
        depth: Depth,
        previous: &Self::Evidence,
    ) -> impl Future<Output = Option<Self::Evidence>> + Send;

    /// Whether a worker has failed to answer. It may be stuck for good, so the next is not sent soon.
    fn has_failed(&self) -> bool;
}

pub struct Gatherer<Evidence> {
    latest: Mutex<Arc<Evidence>>,
    /// The number of the latest request, and the most that has been asked since a run began.
    requests: Mutex<(u64, Depth)>,
    wake: tokio::sync::Notify,
    /// The number of the latest request that a run has served.
    served: watch::Sender<u64>,
}

impl<Evidence: Default + Send + Sync + 'static> Gatherer<Evidence> {
    pub fn start(source: impl Gather<Evidence = Evidence>) -> Arc<Self> {
        let gatherer = Arc::new(Self {
            latest: Mutex::default(),
            requests: Mutex::default(),
            wake: tokio::sync::Notify::new(),
            served: watch::Sender::new(0),
        });
        tokio::spawn(gatherer.clone().serve(source));
        gatherer
    }

    pub fn latest(&self) -> Arc<Evidence> {
        self.latest.lock().clone()
    }

    pub fn request(&self, depth: Depth) -> u64 {
        let mut requests = self.requests.lock();
        *requests = (requests.0 + 1, requests.1.max(depth));
        self.wake.notify_one();
        requests.0
    }

    /// Waits for a run that begins after now, and says whether it has ended by the deadline.
    pub async fn refresh(&self, depth: Depth, deadline: Instant) -> bool {
        let request = self.request(depth);
        let mut served = self.served.subscribe();
        timeout_at(deadline, served.wait_for(|served| *served >= request)).await.is_ok()
    }

    async fn serve(self: Arc<Self>, mut source: impl Gather<Evidence = Evidence>) {
        let new_backoff = || Backoff::new(Duration::from_secs(5), Duration::from_secs(600));
        let mut backoff = new_backoff();
        let mut not_before = Instant::now();
        loop {
            self.wake.notified().await;
            let (request, depth) = {
                let mut requests = self.requests.lock();
                (requests.0, std::mem::take(&mut requests.1))
            };
            if depth == Depth::Everything || Instant::now() >= not_before {
                if let Some(evidence) = source.gather(depth, &self.latest()).await {
                    *self.latest.lock() = Arc::new(evidence);
                }
                if source.has_failed() {
                    not_before = Instant::now() + backoff.next_delay();
                } else {
                    backoff = new_backoff();
                }
            }
            self.served.send_replace(request);
        }
    }
}
