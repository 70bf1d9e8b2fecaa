//! Keeps the symptoms fresh: for the monitor, for a person who asks, and for a command that has no daemon.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use mountscope_bpf::kernel::Basis;
use mountscope_engine::sources::cpu_time;
use mountscope_model::{
    answers::Unchecked,
    event::{Errno, Text},
    table::Dev,
    units,
};
use mountscope_sys::clock;
use tokio::{
    task::yield_now,
    time::{Instant, sleep, timeout_at},
};

use crate::{Diagnosis, evidence::symptoms::CONFIRM_FROM, judges};

/// How often a command without a daemon samples, unless that would take more than a tenth of the time.
const WATCH_PERIOD: Duration = Duration::from_millis(100);
/// It watches for errors at least this long, and goes on while they come at most this far apart.
const MIN_WATCH: Duration = Duration::from_secs(1);
const MAX_PAUSE_IN_ERRORS: Duration = Duration::from_millis(2500);
const MAX_WATCH: Duration = Duration::from_secs(9);
/// One scan can fall between two calls of a process, so a filesystem counts as undecided for this much longer.
const MAX_PAUSE_IN_WAITS: Duration = Duration::from_millis(400);
/// What it leaves of its time for the rest of its work.
const MARGIN: Duration = Duration::from_millis(300);
/// Each feature, with what cannot be seen without it.
const FEATURES: [(&str, &str); 3] = [
    ("blocked", "blocked processes"),
    ("errors", "failing file calls"),
    ("latency", "slow volumes"),
];

impl Diagnosis {
    pub(crate) fn read_counters(&self) {
        let filesystems = self.filesystems.lock();
        let symptoms = &mut *self.symptoms.lock();
        symptoms.meters.read(&filesystems.backings, &self.procfs);
        let is_explained = |dev, kind| judges::is_explained(dev, kind, &filesystems);
        symptoms.errors.let_time_pass(clock::monotonic(), is_explained);
    }

    /// Gives whether there was time for every thread, and the CPU time that it has taken.
    pub(crate) fn scan_once(&self, confirm_from: Duration) -> (bool, Duration) {
        let filesystems = &mut *self.filesystems.lock();
        cpu_time(|| self.symptoms.lock().scan(filesystems, confirm_from, self.engine.stuck_after()))
    }

    /// Looks at every thread, in as many scans as that takes.
    pub(crate) async fn scan(&self, confirm_from: Duration, deadline: Instant) {
        while !self.scan_once(confirm_from).0 && Instant::now() < deadline {
            yield_now().await;
        }
    }

    pub(crate) async fn charge_errors(&self) {
        if let Some(charger) = &self.charger {
            charger.lock().await.charge_new(self).await;
        }
    }

    /// Brings all the symptoms up to now.
    pub(crate) async fn sample(&self, deadline: Instant) {
        let _ = timeout_at(deadline, self.charge_errors()).await;
        self.read_counters();
        self.scan(CONFIRM_FROM, deadline).await;
    }

    /// Has the symptoms sampled for as long as a command without a daemon runs.
    pub fn start_watching(self: &Arc<Self>) {
        let diagnosis = self.clone();
        tokio::spawn(async move {
            loop {
                diagnosis.look_at_changes().await;
                diagnosis.charge_errors().await;
                diagnosis.read_counters();
                let (_, cost) = diagnosis.scan_once(CONFIRM_FROM);
                sleep(WATCH_PERIOD.max(cost * 10)).await;
            }
        });
    }

    /// Waits until the symptoms of the `wanted` filesystems have been watched long enough to be judged, which with a
    /// daemon they have. Gives what could not be seen of them.
    pub(crate) async fn await_symptoms(
        &self,
        deadline: Instant,
        wanted: impl Fn(Dev) -> bool,
    ) -> Vec<Unchecked> {
        let mut unchecked = self.features_that_are_off();
        let mut needed = if self.charger.is_some() { MIN_WATCH } else { Duration::ZERO };
        while !self.is_monitored.load(Ordering::Relaxed) {
            let watched = clock::monotonic() - self.started;
            let mut undecided = self.undecided(&wanted);
            if undecided.is_empty() {
                undecided = self.slow_to_answer(&wanted);
            }
            if !undecided.is_empty() {
                needed = needed.max(watched + MAX_PAUSE_IN_WAITS);
            }
            if watched >= needed {
                break;
            }
            if watched >= MAX_WATCH || Instant::now() + MARGIN >= deadline {
                unchecked.extend(self.by_reason(undecided));
                break;
            }
            sleep(WATCH_PERIOD / 2).await;
        }
        self.sample(deadline).await;
        unchecked.extend(self.by_reason(self.short_of_findings(&wanted)));
        unchecked.extend(self.symptoms.lock().failure.clone().map(Unchecked::because));
        unchecked
    }

    /// The filesystems whose server has just shown that it is alive, but has not answered our health check, and of
    /// whose requests none has been timed yet. Such a server is neither silent nor known to be well.
    pub(crate) fn slow_to_answer(&self, wanted: impl Fn(Dev) -> bool) -> Vec<(Dev, String)> {
        const REASON: &str = "its server is slow to answer, and there was no time to see how slow";
        let symptoms = self.symptoms.lock();
        let untimed = symptoms.meters.all().filter(|(_, meter)| meter.total.operations == 0);
        untimed
            .map(|(dev, _)| dev)
            .filter(|dev| wanted(*dev) && self.checker.statfs.is_pending(*dev))
            .filter(|dev| self.checker.progress.is_completing(*dev))
            .map(|dev| (dev, REASON.to_owned()))
            .collect()
    }

    pub(crate) fn by_reason(&self, reasons: Vec<(Dev, String)>) -> Vec<Unchecked> {
        let filesystems = self.filesystems.lock();
        let target = |dev| {
            filesystems.any_mount_of(dev).map_or_else(Text::default, |mount| mount.target.clone())
        };
        Unchecked::grouped(reasons.into_iter().map(|(dev, reason)| (reason, target(dev))))
    }

    /// What processes are known to suffer although it is no finding. Nobody is told that all is well meanwhile.
    fn short_of_findings(&self, wanted: impl Fn(Dev) -> bool) -> Vec<(Dev, String)> {
        let filesystems = self.filesystems.lock();
        let symptoms = self.symptoms.lock();
        let mut reasons = Vec::new();
        // Without a daemon, `undecided` has told of these.
        if self.is_monitored.load(Ordering::Relaxed) {
            for (dev, episode) in symptoms.meters.slow().filter(|(_, episode)| episode.is_pending())
            {
                let latency = units::elapsed(episode.latency());
                reasons.push((
                    dev,
                    format!("its requests take {latency}, but have not yet for --slow-after"),
                ));
            }
        }
        for (dev, errors) in &symptoms.errors.filesystems {
            // A user's own quota works as it should.
            for run in
                errors.runs.values().filter(|run| run.is_withheld() && run.errno != Errno::EDQUOT)
            {
                let reason = format!(
                    "{} calls of one user have failed with {:?}, and it is not known whether those of others would",
                    run.count, run.errno
                );
                reasons.push((*dev, reason));
            }
        }
        reasons.retain(|(dev, _)| wanted(*dev) && filesystems.faults_of(*dev).next().is_none());
        reasons
    }

    pub(crate) fn features_that_are_off(&self) -> Vec<Unchecked> {
        let mut by_reason = Vec::<(String, Vec<&str>)>::new();
        for (name, unseen) in FEATURES {
            let off = self
                .engine
                .features()
                .get(name)
                .and_then(|feature| feature.reason.zip(feature.remedy));
            let Some((reason, remedy)) = off else { continue };
            let reason = format!("{reason}. To see them, {remedy}");
            match by_reason.iter_mut().find(|(other, _)| *other == reason) {
                Some((_, all)) => all.push(unseen),
                None => by_reason.push((reason, vec![unseen])),
            }
        }
        let describe = |(reason, unseen): (String, Vec<&str>)| {
            format!("{} cannot be seen: {reason}", unseen.join(" and "))
        };
        by_reason.into_iter().map(describe).map(Unchecked::because).collect()
    }

    /// The filesystems on which something has begun that may become a finding, each with what that is.
    fn undecided(&self, wanted: impl Fn(Dev) -> bool) -> Vec<(Dev, String)> {
        let now = clock::monotonic();
        let filesystems = self.filesystems.lock();
        let symptoms = self.symptoms.lock();
        let mut undecided = Vec::new();
        for waiting in
            symptoms.waits.all.iter().filter(|waiting| waiting.wait.basis < Basis::Possible)
        {
            let dev = waiting.place.dev;
            // A busy node always has newer waits. Those are waited for only until one request has been timed.
            let is_untimed =
                symptoms.meters.get(dev).is_some_and(|meter| meter.total.operations == 0);
            let is_young = symptoms.waits.age_of(waiting)
                < self.checker.progress.timeout(dev, self.engine.stuck_after());
            if is_young && (waiting.since <= self.started + MIN_WATCH / 2 || is_untimed) {
                undecided.push((
                    dev,
                    "a process waits for it, and there was no time to see for how long".to_owned(),
                ));
            }
        }
        for (dev, episode) in symptoms.meters.slow().filter(|(_, episode)| !episode.has_lasted) {
            let latency = units::elapsed(episode.latency());
            undecided.push((
                dev,
                format!(
                    "its requests take {latency}, and there was no time to see whether that lasts"
                ),
            ));
        }
        for (dev, errors) in &symptoms.errors.filesystems {
            for run in errors
                .runs
                .values()
                .filter(|run| run.may_open() && now - run.last < MAX_PAUSE_IN_ERRORS)
            {
                undecided.push((
                    *dev,
                    format!(
                        "calls fail with {:?}, and there was no time to see how often",
                        run.errno
                    ),
                ));
            }
        }
        undecided.retain(|(dev, _)| {
            wanted(*dev) && filesystems.faults_of(*dev).all(|fault| fault.allows_lookups())
        });
        undecided
    }
}
