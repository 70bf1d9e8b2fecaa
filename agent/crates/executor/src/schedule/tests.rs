use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use mountscope_model::{event::OperationState as State, options::Switches, table::Dev};
use mountscope_worker::spec::{Filesystem, MountSpec, Mountable, UnmountMode};

use super::{
    Effect, OperationId, Order, Outcome, Scheduler,
    admission::Refusal,
    work_queue::{MAX_WORKERS_OF_A_KIND, Resource, Work, WorkQueue},
};
use crate::{Action, Failure, FailureKind, Request, Timing, request::UnmountSpec};

fn mount(target: &str, volume: Option<&'static str>) -> Request {
    Request { volume: volume.map(Into::into), ..bind("/s", target) }
}

fn bind(source: &str, target: &str) -> Request {
    let spec = MountSpec {
        what: Mountable::Bind { source: source.into(), recursive: false },
        flags: Switches::default(),
        propagation: None,
        directory_mode: None,
        publication: None,
    };
    Request { target: target.into(), volume: None, action: Action::Mount(spec) }
}

fn work_queue(work: Work, minor: u32) -> WorkQueue {
    WorkQueue { work, on: Resource::Filesystem(Dev { major: 0, minor }) }
}

fn unmount(target: &str, volume: Option<&'static str>, how: UnmountMode) -> Request {
    Request {
        action: Action::Unmount(UnmountSpec { how, ..UnmountSpec::default() }),
        ..mount(target, volume)
    }
}

fn refused() -> Outcome {
    Outcome::Failed(Effect::default(), Failure::new(FailureKind::Refused, "no"))
}

fn done() -> Outcome {
    Outcome::Done(Effect::default())
}

/// Stands in for the executor, and checks every order against its own record of what runs and what waits.
struct World {
    scheduler: Scheduler,
    now: Instant,
    active: BTreeMap<OperationId, Request>,
    stopped: BTreeSet<OperationId>,
    /// Those that wait, in the order in which they began to.
    waiting: Vec<(OperationId, Request)>,
    unanswered: BTreeSet<OperationId>,
}

/// Whether two requests may not run together. This follows the documented rules, and shares no code with
/// the scheduler.
fn conflict(a: &Request, b: &Request) -> bool {
    let above = format!("{}/", a.target);
    let below = format!("{}/", b.target);
    let both_unmount = matches!((&a.action, &b.action), (Action::Unmount(_), Action::Unmount(_)));
    above.starts_with(&below)
        || below.starts_with(&above)
        || a.volume.is_some() && a.volume == b.volume && !both_unmount
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            scheduler: Scheduler::new(seed, 0),
            now: Instant::now(),
            active: BTreeMap::new(),
            stopped: BTreeSet::new(),
            waiting: Vec::new(),
            unanswered: BTreeSet::new(),
        }
    }

    fn submit_in(
        &mut self,
        filesystem: u32,
        request: Request,
        timeout_ms: u64,
        retry_for_ms: u64,
    ) -> Result<OperationId, Refusal> {
        let timing = Timing::new(Some(timeout_ms), Some(retry_for_ms)).unwrap();
        let id = self.scheduler.submit(
            request,
            work_queue(Work::Remote, filesystem),
            timing,
            Arc::default(),
            self.now,
        )?;
        self.unanswered.insert(id);
        self.obey();
        Ok(id)
    }

    fn submit(&mut self, request: Request) -> OperationId {
        self.submit_in(0, request, 60_000, 0).ok().unwrap()
    }

    fn finish(&mut self, id: OperationId, outcome: Outcome) {
        assert!(self.active.remove(&id).is_some(), "{id} is not running");
        self.stopped.remove(&id);
        self.scheduler.finish(id, outcome, self.now);
        self.obey();
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        self.scheduler.advance(self.now);
        self.obey();
        assert!(self.scheduler.next_alarm().is_none_or(|alarm| alarm > self.now));
    }

    fn state(&self, id: OperationId) -> State {
        self.scheduler.get(id).unwrap().state
    }

    fn obey(&mut self) {
        for order in self.scheduler.take_orders() {
            match order {
                Order::Start(id) => assert!(self.active.contains_key(&id)),
                Order::Stop(id) => {
                    assert!(self.active.contains_key(&id) && self.stopped.insert(id))
                }
                Order::Announce(operation, _) => {
                    let id = operation.id;
                    let request = Request {
                        target: operation.target.clone(),
                        ..Request::clone(&operation.request)
                    };
                    match operation.state {
                        State::Waiting => self.waiting.push((id, request)),
                        State::Running => self.start(id, request),
                        State::Done | State::Failed => {
                            self.waiting.retain(|(other, _)| *other != id);
                            assert!(!self.active.contains_key(&id) && self.unanswered.remove(&id));
                        }
                        State::Backoff => self.waiting.retain(|(other, _)| *other != id),
                        State::Stuck => {}
                    }
                }
            }
        }
        let mut by_work_queue = HashMap::<&WorkQueue, usize>::new();
        for id in self.active.keys() {
            *by_work_queue.entry(&self.scheduler.get(*id).unwrap().work_queue).or_default() += 1;
        }
        let mut beyond_first = HashMap::<Work, usize>::new();
        for (work_queue, running) in by_work_queue {
            assert!(running <= work_queue.max_running());
            *beyond_first.entry(work_queue.work).or_default() += running - 1;
        }
        assert!(beyond_first.iter().all(|(work, running)| *running < work.workers()));
        assert!(
            self.waiting.is_empty() || !self.active.is_empty() || self.is_overdue(),
            "all wait"
        );
    }

    fn is_overdue(&self) -> bool {
        self.scheduler.next_alarm().is_some_and(|alarm| alarm <= self.now)
    }

    fn start(&mut self, id: OperationId, request: Request) {
        let is_lazy = matches!(request.action, Action::Unmount(spec) if spec.how.lazy);
        for (other_id, other) in &self.active {
            let frees_worker = is_lazy
                && self.stopped.contains(other_id)
                && other.target.starts_with(format!("{}/", request.target).as_bytes());
            assert!(frees_worker || !conflict(&request, other), "{request:?} overlaps {other:?}");
        }
        for (_, earlier) in self.waiting.iter().take_while(|(other, _)| *other != id) {
            assert!(!conflict(&request, earlier), "{request:?} overtook {earlier:?}");
        }
        self.waiting.retain(|(other, _)| *other != id);
        self.active.insert(id, request);
    }
}

#[test]
fn random_interleavings_never_overlap_starve_or_leak() {
    for seed in 0..5000 {
        let mut world = World::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let target = |random: &mut fastrand::Rng| {
            (0..random.usize(1..4))
                .map(|_| format!("/{}", random.char('a'..='c')))
                .collect::<String>()
        };
        let mut with_long_timeout = Vec::new();
        for _ in 0..60 {
            match (random.u8(0..10), random.choice(world.active.keys().copied())) {
                (0..5, _) => {
                    let volume = [None, Some("x"), Some("y")][random.usize(0..3)];
                    let request = if random.bool() {
                        mount(&target(&mut random), volume)
                    } else {
                        let target = target(&mut random);
                        let how = UnmountMode { lazy: random.bool(), force: false };
                        unmount(&target, volume, how)
                    };
                    let timeout_ms = [50, 900, 86_400_000][random.usize(0..3)];
                    // A caller that hangs up needs no case here, since the scheduler is never told of that.
                    let submitted = world.submit_in(
                        random.u32(0..2),
                        request,
                        timeout_ms,
                        random.u64(0..2) * 3000,
                    );
                    with_long_timeout.extend(submitted.ok().filter(|_| timeout_ms > 900));
                }
                (5 | 6, Some(id)) => world.finish(id, done()),
                (7, Some(id)) => world.finish(id, refused()),
                (8, Some(id)) => world.finish(
                    id,
                    Outcome::Redirected(target(&mut random).into(), work_queue(Work::Local, 0)),
                ),
                _ => world.wait(Duration::from_millis(random.u64(0..700))),
            }
        }
        for _ in 0..10 {
            while let Some(id) = world.active.keys().next().copied() {
                world.finish(id, done());
            }
            world.wait(Duration::from_secs(1));
        }
        assert!(
            world.unanswered.is_empty()
                && world.scheduler.unfinished.is_empty()
                && world.scheduler.queue.is_empty(),
            "seed {seed} leaked"
        );
        assert!(
            with_long_timeout.iter().all(|id| world.scheduler.get(*id).unwrap().attempts > 0),
            "seed {seed} starved"
        );
    }
}

#[test]
fn binds_that_are_rescheduled_or_deferred_at_random_never_wait_in_a_circle() {
    for seed in 0..2000 {
        let mut scheduler = Scheduler::new(seed, 0);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut now = Instant::now();
        let timing = Timing::new(Some(86_400_000), Some(3000)).unwrap();
        let path = |random: &mut fastrand::Rng| ["/a", "/a/b", "/b", "/c"][random.usize(0..4)];
        for step in 0..200 {
            let running = scheduler
                .unfinished()
                .filter(|operation| operation.is_active())
                .map(|operation| operation.id);
            let running = random.choice(running.collect::<Vec<_>>());
            match (if step < 40 { random.u8(0..6) } else { 5 }, running) {
                (0..3, _) => {
                    let request = bind(path(&mut random), path(&mut random));
                    drop(scheduler.submit(
                        request,
                        work_queue(Work::Local, 0),
                        timing,
                        Arc::default(),
                        now,
                    ));
                }
                (3, Some(id)) => scheduler.finish(id, refused(), now),
                (4, Some(id)) => {
                    let outcome = Outcome::Rescheduled(
                        vec![path(&mut random).into()],
                        work_queue(Work::Remote, 0),
                    );
                    scheduler.finish(id, outcome, now);
                }
                (_, Some(id)) => scheduler.finish(id, done(), now),
                (_, None) => now += Duration::from_millis(500),
            }
            scheduler.advance(now);
        }
        assert_eq!(scheduler.unfinished().count(), 0, "seed {seed}");
    }
}

#[test]
fn a_bind_follows_the_mount_of_its_source_through_that_mounts_retries() {
    let mut world = World::new(0);
    let stage = world.submit_in(0, mount("/stage", None), 60_000, 60_000).ok().unwrap();
    let view = world.submit(bind("/stage/data", "/view"));
    assert_eq!(world.state(view), State::Waiting);
    world.finish(stage, refused());
    assert_eq!((world.state(stage), world.state(view)), (State::Backoff, State::Backoff));
    world.wait(Duration::from_millis(500));
    assert_eq!((world.state(stage), world.state(view)), (State::Running, State::Waiting));
    world.finish(stage, done());
    assert_eq!(world.state(view), State::Running);
}

#[test]
fn equal_requests_join_unless_a_conflicting_one_came_between() {
    let mut world = World::new(0);
    let first = world.submit(mount("/a", None));
    assert_eq!(world.submit(mount("/a", None)), first);
    world.submit(unmount("/a", None, UnmountMode::PLAIN));
    assert_ne!(world.submit(mount("/a", None)), first);
}

#[test]
fn backoff_doubles_to_two_minutes_and_other_requests_neither_wait_nor_reset_it() {
    let mut world = World::new(0);
    for expected_ms in [500, 1000, 2000, 4000, 8000, 16_000, 32_000, 64_000, 120_000, 120_000] {
        let failing = world.submit(mount("/a", None));
        world.finish(failing, refused());
        let other = world.submit(unmount("/a", None, UnmountMode::PLAIN));
        world.finish(other, done());
        let Err(refusal) = world.submit_in(0, mount("/a", None), 1000, 0) else {
            panic!("it did not back off")
        };
        assert!(
            (expected_ms * 4 / 5..=expected_ms).contains(&refusal.retry_after.as_millis()),
            "{:?}",
            refusal.retry_after
        );
        assert!(refusal.failure.error.message.ends_with(": no"));
        world.wait(refusal.retry_after);
    }
}

#[test]
fn a_hung_filesystem_takes_four_workers_and_part_of_the_queue() {
    let mut world = World::new(0);
    let accepted = (0..2000)
        .filter(|index| world.submit_in(1, mount(&format!("/hung/{index}"), None), 1000, 0).is_ok())
        .count();
    assert_eq!((accepted, world.active.len()), (768, 4));
    let healthy = world.submit(mount("/healthy", None));
    assert_eq!(world.state(healthy), State::Running);

    world.wait(Duration::from_secs(2));
    let lazy_unmount = world.submit(unmount("/hung", None, UnmountMode::LAZY));
    let plain = world.submit(unmount("/hung/0", None, UnmountMode::PLAIN));
    assert_eq!(
        (world.stopped.len(), world.state(lazy_unmount), world.state(plain)),
        (4, State::Running, State::Waiting)
    );
}

#[test]
fn dead_servers_that_hold_every_shared_worker_do_not_delay_a_healthy_one() {
    let mut world = World::new(0);
    let mut submit = |work_queue, pod| {
        world
            .submit_in(work_queue, mount(&format!("/{work_queue}-{pod}"), None), 1000, 0)
            .ok()
            .unwrap()
    };
    for server in 1..=20 {
        (0..5).for_each(|pod| _ = submit(server, pod));
    }
    let healthy = submit(21, 0);
    assert_eq!(world.state(healthy), State::Running);
    assert_eq!(world.active.len(), Work::Remote.workers() + 9);
}

#[test]
fn many_dead_servers_leave_room_for_their_removal() {
    let mut world = World::new(0);
    let mut submit = |work_queue| {
        world.submit_in(work_queue, mount(&format!("/{work_queue}"), None), 1000, 0).ok()
    };
    let last = (0..260).map(&mut submit).last().flatten().unwrap();
    assert_eq!(world.active.len(), MAX_WORKERS_OF_A_KIND);
    let waiting = world.scheduler.describe(world.scheduler.get(last).unwrap(), world.now);
    assert!(!waiting.blocked_by.is_empty());

    let lazy_unmount = unmount("/dead", None, UnmountMode::LAZY);
    let timing = Timing::new(None, None).unwrap();
    let work_queue = work_queue(Work::LazyUnmount, 0);
    let lazy_unmount = world
        .scheduler
        .submit(lazy_unmount, work_queue, timing, Arc::default(), world.now)
        .ok()
        .unwrap();
    assert_eq!(world.state(lazy_unmount), State::Running);
}

#[test]
fn a_finished_operation_keeps_no_secret_and_a_corrected_one_is_not_held_back() {
    let with_password = |password: &str| {
        let what = Filesystem { secrets: vec![password.into()], ..Filesystem::default() };
        let mut request = mount("/a", None);
        if let Action::Mount(spec) = &mut request.action {
            spec.what = Mountable::Filesystem(what.into());
        }
        request
    };
    let mut scheduler = Scheduler::new(0, 0);
    let now = Instant::now();
    let submit = |scheduler: &mut Scheduler, password| {
        let timing = Timing::new(None, None).unwrap();
        let work_queue = work_queue(Work::Remote, 0);
        scheduler.submit(with_password(password), work_queue, timing, Arc::default(), now).ok()
    };
    let id = submit(&mut scheduler, "wrong").unwrap();
    scheduler.finish(id, refused(), now);
    let Action::Mount(kept) = &scheduler.get(id).unwrap().request.action else { panic!() };
    assert!(!kept.filesystem().unwrap().secrets.contains(&"wrong".into()));
    assert!(submit(&mut scheduler, "wrong").is_none() && submit(&mut scheduler, "right").is_some());
}
