//! `why`: where a path leads, the health of that mount, what holds it, and where else it is mounted.
//!
//! Workers search procfs for holders. The kernel's own count then says whether they have missed any, so
//! that "nothing holds it" is never a guess.

mod device;
mod error;
mod explain;
mod findings;
mod history;
mod links;
pub mod locate;
mod mount;
mod namespace;
mod resolve;
mod search;
mod set_up;

use std::{collections::HashMap, future::pending, sync::Arc};

pub use error::WhyError;
use futures_util::future::{BoxFuture, FutureExt, Shared};
use mountscope_engine::Handle;
use mountscope_model::answers::why::{Question, Why};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::Pool;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::explain::Context;
pub(crate) use self::namespace::MountNamespace;
use crate::health::HealthChecker;

const MAX_SEARCHES: usize = 6;

type Answer = Shared<BoxFuture<'static, Result<Why, WhyError>>>;

#[derive(Clone)]
pub struct Inspector {
    context: Context,
    /// The questions that are being worked on. Callers who ask the same meanwhile share one answer.
    asked: Arc<Mutex<HashMap<Question, Answer>>>,
}

impl Inspector {
    pub fn new(engine: Handle, workers: Pool, checker: HealthChecker, procfs: Procfs) -> Self {
        let searches = Arc::new(Semaphore::new(MAX_SEARCHES));
        Self {
            context: Context { engine, workers, checker, procfs, searches },
            asked: Arc::default(),
        }
    }

    pub async fn why(&self, question: Question) -> Result<Why, WhyError> {
        let own = question.clone();
        let inspector = self.clone();
        let start = || {
            // The search has a task of its own, so that it ends even if all who asked hang up.
            let task = tokio::spawn(async move {
                let answer = inspector.context.explain(&own).await;
                inspector.asked.lock().remove(&own);
                answer
            });
            // A panic ends the process, so the task fails only when the runtime is shutting down.
            async { if let Ok(answer) = task.await { answer } else { pending().await } }
                .boxed()
                .shared()
        };
        let answer = self.asked.lock().entry(question).or_insert_with(start).clone();
        answer.await
    }
}
