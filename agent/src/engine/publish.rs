//! Turns the engine's findings into events.

use super::{Engine, calls::Finished};
use crate::{
    event::{Call, CallFilter, Event, Lost, MountEvent, Payload, Process, Ready},
    sys::clock::Now,
    table::{Change, Entry},
};

impl Engine {
    pub fn publish(&mut self, mut event: Event) {
        self.publish_for(CallFilter::Notable, &mut event);
    }

    /// Every event passes here. `needs` is the narrowest filter of calls that lets it through.
    pub(super) fn publish_for(&mut self, needs: CallFilter, event: &mut Event) {
        self.workloads.annotate(event);
        self.metrics.observe(event);
        self.hub.publish(event, needs);
    }

    /// For a call or a helper.
    pub(super) fn filter_needed(&self, failed: bool, duration_ns: u64, mnt_ns: u32) -> CallFilter {
        match mnt_ns == self.home_ns {
            _ if failed || u128::from(duration_ns) > self.options.slow.as_nanos() => {
                CallFilter::Notable
            }
            true => CallFilter::Home,
            false => CallFilter::All,
        }
    }

    pub fn ready(&self, calls: CallFilter) -> Event {
        let ready = Ready {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            boot_id: self.mountinfo.procfs.line("sys/kernel/random/boot_id").ok(),
            table_source: self.table_source(),
            call_source: self.call_source,
            mounts: self.table.len(),
            calls,
            mnt_ns: self.home_ns,
        };
        Event::now(Payload::Ready { ready })
    }

    /// `during_call` says that the records of the calls that caused these are still to come.
    pub(super) fn publish_changes(&mut self, now: Now, during_call: bool) {
        for index in 0.. {
            let Some((change, cause)) = self.table.take_change() else { break };
            let body = |entry: &Entry, previous: Option<&Entry>| MountEvent {
                mount: entry.to_event(),
                previous: previous.map(|previous| previous.to_event().into()),
                call_id: cause.call,
            };
            let (entry, payload) = match &change {
                Change::Added(entry) => (entry, Payload::MountAdded(body(entry, None))),
                Change::Removed(entry) => (entry, Payload::MountRemoved(body(entry, None))),
                Change::Changed { now, previous } => {
                    (now, Payload::MountChanged(body(now, Some(previous))))
                }
            };
            match &change {
                Change::Added(entry) => self.note_added(entry, &cause, now),
                Change::Removed(entry) => drop(self.origins.remove(&entry.mount.uid)),
                Change::Changed { .. } => {}
            }
            // The changes after the first are only of what that one covers or uncovers.
            if let Some(call) = cause.call.filter(|_| during_call && index == 0) {
                self.calls.note_effect(call, &entry.mount);
            }
            self.publish(
                Event::new(cause.time.unwrap_or(now.wall.into()), payload).by(cause.process),
            );
        }
    }

    pub(super) fn publish_call(&mut self, (call, process): Finished, now: Now) {
        let needs = self.filter_needed(call.error.is_some(), call.duration_ns, call.mnt_ns);
        let failure = failure_message(&call, &process);
        let mut event = Event::new(
            now.wall_time_of(call.id.started + call.duration_ns).into(),
            Payload::Call { call },
        )
        .by(Some(process));
        if let Some(message) = failure {
            event = event.warning(message);
        }
        self.publish_for(needs, &mut event);
    }

    pub(super) fn publish_loss(&mut self, count: Option<u64>, calls: u64) {
        // An overflow stands for at least one event.
        self.lost_in_kernel += count.unwrap_or(1);
        let how_many = count.map_or_else(|| "some".to_owned(), |count| count.to_string());
        let message = format!(
            "{how_many} events were lost on their way from the kernel: if this recurs, raise --ring-size or give the daemon more CPU"
        );
        let lost = Lost {
            count,
            r#where: "kernel".to_owned(),
            calls: Some(calls),
            first_seq: None,
            last_seq: None,
        };
        self.publish(Event::now(Payload::Lost { lost }).warning(message));
    }
}

fn failure_message(call: &Call, process: &Process) -> Option<String> {
    let error = call.error.as_ref()?;
    let place = call.place().map(|place| format!(" on {place}")).unwrap_or_default();
    let hint = call.hint().map(|hint| format!(": {hint}")).unwrap_or_default();
    Some(format!("{}{place} by {process} failed with {error}{hint}", call.syscall))
}
