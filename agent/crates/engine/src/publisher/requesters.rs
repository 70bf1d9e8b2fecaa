//! Knows for whom the executor is working, so that its events can have `requested_by`.
//!
//! Events are published a little after they happened, and by then a worker may be working for someone
//! else. So each event is matched by its time.

use std::sync::Arc;

use mountscope_model::{
    event::{Event, Payload, Process, Text, Time},
    table::path,
};
use parking_lot::Mutex;

const NOT_YET: Time = Time(i64::MAX);

/// One attempt of the executor.
struct Work {
    requester: Arc<Process>,
    target: Text,
    began: Time,
    ended: Time,
    /// The pid of each worker that it has borrowed, and from when until when.
    loans: Vec<(u32, Time, Time)>,
}

#[derive(Clone, Default)]
pub struct Requesters(Arc<Mutex<Vec<Arc<Mutex<Work>>>>>);

/// The executor's handle on one of its attempts.
#[derive(Clone)]
pub struct Requester(Arc<Mutex<Work>>);

impl Requester {
    /// Notes that the worker with this pid works for this requester from now on.
    pub fn borrow_worker(&self, pid: u32) {
        self.0.lock().loans.push((pid, Time::now(), NOT_YET));
    }

    pub fn return_worker(&self, pid: u32) {
        let loans = &mut self.0.lock().loans;
        if let Some((_, _, until)) = loans.iter_mut().rfind(|loan| loan.0 == pid) {
            *until = Time::now();
        }
    }

    pub fn end(&self) {
        self.0.lock().ended = Time::now();
    }
}

impl Requesters {
    pub fn begin(&self, requester: Arc<Process>, target: Text) -> Requester {
        let work =
            Work { requester, target, began: Time::now(), ended: NOT_YET, loans: Vec::new() };
        let work = Arc::new(Mutex::new(work));
        self.0.lock().push(work.clone());
        Requester(work)
    }

    /// Call this once every event from before `time` has been published.
    pub fn forget_ended_before(&self, time: Time) {
        // An end that lies ahead is from before the clock was set back.
        let is_needed = |ended| ended == NOT_YET || (time..=Time::now()).contains(&ended);
        self.0.lock().retain(|work| is_needed(work.lock().ended));
    }

    pub(super) fn annotate(&self, event: &mut Event) {
        if matches!(event.body.payload, Payload::Operation { .. }) {
            event.body.requested_by = event.body.process.clone();
            return;
        }
        if event.body.requested_by.is_some() {
            return;
        }
        let all = self.0.lock();
        let find = |is_its: fn(&Work, &Event) -> bool| {
            all.iter().map(|work| work.lock()).find(|work| is_its(work, event))
        };
        let work = find(Work::had_the_process).or_else(|| find(Work::had_the_place));
        event.body.requested_by = work.map(|work| work.requester.clone());
    }
}

impl Work {
    /// Whether the event is by one of this attempt's workers, or by a helper that one of them ran.
    fn had_the_process(&self, event: &Event) -> bool {
        let Some(process) = &event.body.process else { return false };
        let pids = [process.pid, process.parent.as_ref().and_then(|parent| parent.pid)];
        let is_its = |&(pid, from, until): &(u32, Time, Time)| {
            pids.contains(&Some(pid)) && (from..=until).contains(&event.time)
        };
        self.loans.iter().any(is_its)
    }

    /// A helper's own children are known only as our descendants, and not every source names a process.
    /// Such an event is this attempt's if it is on the target that the attempt has locked.
    fn had_the_place(&self, event: &Event) -> bool {
        let target = event.body.payload.target();
        event.body.process.as_ref().is_none_or(|process| process.is_descendant)
            && (self.began..=self.ended).contains(&event.time)
            && target.is_some_and(|target| path::is_at_or_under(target, &self.target))
    }
}
