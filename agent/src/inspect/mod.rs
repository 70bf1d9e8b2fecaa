//! `why`: where a path leads, the health of that mount, what holds it, and where else it is mounted.
//!
//! Workers search procfs for holders. The kernel's own count then says whether they have missed any, so
//! that "nothing holds it" is never a guess.

mod answer;
mod device;
mod inquiry;
mod mount;
mod past;
mod resolve;
mod search;
mod vantage;

use std::{collections::HashMap, future::pending, sync::Arc};

pub use answer::{DEFAULT_TIMEOUT, Question, Why, WhyError};
use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;
pub use past::{Change, Step};
use tokio::sync::Semaphore;

use self::inquiry::Tools;
use crate::{engine::Handle, health::Prober, sys::procfs::Procfs, worker::Pool};

const MOST_SEARCHES: usize = 6;

type Answer = Shared<BoxFuture<'static, Result<Why, WhyError>>>;

#[derive(Clone)]
pub struct Inspector {
    tools: Tools,
    /// The questions that are being worked on. Callers who ask the same meanwhile share one answer.
    asked: Arc<Mutex<HashMap<Question, Answer>>>,
}

impl Inspector {
    pub fn new(engine: Handle, workers: Pool, prober: Prober, procfs: Procfs) -> Self {
        let searches = Arc::new(Semaphore::new(MOST_SEARCHES));
        Self { tools: Tools { engine, workers, prober, procfs, searches }, asked: Arc::default() }
    }

    pub async fn why(&self, question: Question) -> Result<Why, WhyError> {
        let (own, inspector) = (question.clone(), self.clone());
        let start = || {
            // The search has a task of its own, so that it ends even if all who asked hang up.
            let task = tokio::spawn(async move {
                let answer = inspector.tools.investigate(&own).await;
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
