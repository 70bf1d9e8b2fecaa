//! Remembers recent events within a fixed amount of memory, and forgets the noise first.
//!
//! Events are filed by who caused them, and within that by the shape of their path. Room is made by
//! dropping the oldest events of the fullest file of the largest caller. So a flood pushes out only its
//! own events, and a single unmount outlasts any number of containers.

mod file;

use std::{
    hash::{BuildHasher, Hash, Hasher},
    time::Duration,
};

use foldhash::{HashMap, fast::FixedState};
use mountscope_model::{
    answers::Reach,
    event::{Call, CallFilter, CallId, Event, Flag, Level, Payload, Syscall, Text, Time},
    table::path,
};

use self::file::{File, Label, Line, Reader};

/// The lines may take this much. With the maps around them, that is under 4 MiB.
const MAX_BYTES: usize = 3 << 20;
/// Room is made this much at a time, since choosing where to make it takes a while.
const BATCH_BYTES: usize = 64 << 10;
const MAX_KEPT: Duration = Duration::from_secs(7 * 86_400);
/// Further callers share one set of files.
const MAX_CALLERS: usize = 256;
/// A caller with this many files gets new ones only for whole directories, and with twice as many, none.
const MAX_FINE_FILES: usize = 64;

/// The events of one caller.
#[derive(Default)]
struct Files {
    by_shape: HashMap<u64, File>,
    bytes: usize,
}

pub struct History {
    by_caller: HashMap<u64, Files>,
    bytes: usize,
    since: Time,
    /// The time of the latest event that was dropped to make room.
    complete_since: Time,
    /// The latest target, with its key and its shapes. A call and its changes have the same one.
    latest: (Option<Text>, u32, [u64; 2]),
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// A hash of a path that is the same however many slashes a caller has written.
fn key_of(path: &[u8]) -> u32 {
    let mut hasher = FixedState::default().build_hasher();
    path::components(path).for_each(|name| hasher.write(name));
    hasher.finish() as u32
}

/// Hashes of a path and of its directory, without the names that have a digit and so are likely to vary.
fn shapes(target: &[u8]) -> [u64; 2] {
    let mut hasher = FixedState::default().build_hasher();
    let mut directory = 0;
    for name in path::components(target) {
        directory = !hasher.finish();
        hasher.write(if name.iter().any(u8::is_ascii_digit) { b"*" } else { name });
    }
    [hasher.finish(), directory]
}

/// The paths under which `why` finds an event: its target, where it was before a move, and its device.
fn paths_of(payload: &Payload) -> [Option<&[u8]>; 3] {
    let (earlier, source) = match payload {
        Payload::Call { call } if call.error.is_none() => {
            let moves = call.has_flag(Flag::MS_MOVE) || call.syscall == Syscall::MoveMount;
            (call.resolved_source.as_ref().or(call.source.as_ref()).filter(|_| moves), None)
        }
        Payload::Call { .. } | Payload::Operation { .. } => return [None; 3],
        other => other.change().map_or((None, None), |change| {
            (
                change.previous.as_ref().map(|previous| &previous.target),
                change.mount.source.as_ref(),
            )
        }),
    };
    let device = source.filter(|source| source.starts_with(b"/dev/"));
    [payload.target(), earlier, device].map(|path| path.map(|path| &**path))
}

fn parse(json: &[u8]) -> Option<Event> {
    serde_json::from_slice(json).ok()
}

impl History {
    pub fn new(now: Time) -> Self {
        let latest = (None, 0, shapes(b""));
        Self { by_caller: HashMap::default(), bytes: 0, since: now, complete_since: now, latest }
    }

    pub fn remember(&mut self, event: &Event, seq: u64, json: &[u8], needs: CallFilter) {
        let payload = &event.body.payload;
        let name = event.body.payload.name();
        let target = payload.target();
        if self.latest.0.as_ref() != target {
            let path = target.map_or(&[][..], |target| target);
            self.latest = (target.cloned(), key_of(path), shapes(path));
        }
        let [own, earlier, device] = paths_of(payload);
        let mut keys =
            [own.map_or(0, |_| self.latest.1), earlier.map_or(0, key_of), device.map_or(0, key_of)];
        if let Payload::Call { call } = payload {
            keys[2] = hash(call.id) as u32;
        }
        let label = Label { seq, time: event.time, name, needs, keys };

        let process = event.body.requested_by.as_ref().or(event.body.process.as_ref());
        let is_alert = name.starts_with("alert");
        let caller =
            hash((process.filter(|_| !is_alert).map(|process| process.caller()), is_alert));
        let has_room = self.by_caller.len() < MAX_CALLERS || self.by_caller.contains_key(&caller);
        let files = self.by_caller.entry(if has_room { caller } else { 0 }).or_default();

        // Failures are filed apart, so that retries on a path do not push out what changed it.
        let kind = match payload {
            Payload::Alert { alert } | Payload::AlertCleared { alert } => hash(alert.kind),
            Payload::Call { call } => hash((call.error.is_some(), event.level == Level::Info)),
            _ => 0,
        };
        let [fine, coarse] = self.latest.2.map(|shape| shape ^ kind);
        let fits = |(shape, limit): &(u64, usize)| {
            files.by_shape.len() < *limit || files.by_shape.contains_key(shape)
        };
        let choices = [(fine, MAX_FINE_FILES), (coarse, 2 * MAX_FINE_FILES)];
        let shape = choices.into_iter().find(fits).map_or(0, |(shape, _)| shape);

        let file = files.by_shape.entry(shape).or_default();
        let before = file.bytes;
        file.push(label, json);
        files.bytes = files.bytes - before + file.bytes;
        self.bytes = self.bytes - before + file.bytes;
        if self.bytes > MAX_BYTES {
            self.forget_before(event.time.before(MAX_KEPT));
            while self.bytes > MAX_BYTES - BATCH_BYTES {
                self.make_room();
            }
        }
    }

    /// Rare events are never the ones that make room, so only their age can remove them.
    fn forget_before(&mut self, time: Time) {
        // This goes through every file, so it is done about once an hour.
        if time.before(Duration::from_secs(3600)) < self.since {
            return;
        }
        (self.since, self.complete_since) = (time, self.complete_since.max(time));
        for files in self.by_caller.values_mut() {
            files.by_shape.retain(|_, file| {
                while file.next_to_go().is_some_and(|label| label.time < time) {
                    files.bytes -= file.drop_oldest();
                }
                file.count > 0
            });
        }
        self.by_caller.retain(|_, files| files.bytes > 0);
        self.bytes = self.by_caller.values().map(|files| files.bytes).sum();
    }

    /// Drops about an eighth of the fullest file of the largest caller.
    fn make_room(&mut self) {
        let largest = self.by_caller.iter_mut().max_by_key(|(_, files)| files.bytes);
        let Some((&caller, files)) = largest else { return };
        let fullest = files.by_shape.iter_mut().max_by_key(|(_, file)| {
            (file.count, std::cmp::Reverse(file.next_to_go().map(|label| label.seq)))
        });
        let Some((&shape, file)) = fullest else { return };
        let keep = file.count - file.count.div_ceil(8);
        let mut freed = 0;
        while let Some(label) =
            file.next_to_go().filter(|_| file.count > keep && freed < BATCH_BYTES)
        {
            self.complete_since = self.complete_since.max(label.time);
            freed += file.drop_oldest();
        }
        if file.count == 0 {
            files.by_shape.remove(&shape);
        }
        (files.bytes, self.bytes) = (files.bytes - freed, self.bytes - freed);
        if files.bytes == 0 {
            self.by_caller.remove(&caller);
        }
    }

    fn files(&self) -> impl Iterator<Item = &File> {
        self.by_caller.values().flat_map(|files| files.by_shape.values())
    }

    fn in_order(&self, wanted: impl Fn(&Label) -> bool) -> Vec<Line<'_>> {
        let all = self.files().flat_map(File::lines);
        let mut lines: Vec<Line<'_>> = all.filter(|line| wanted(line.label)).collect();
        lines.sort_unstable_by_key(|line| line.label.seq);
        lines
    }

    pub fn reach(&self) -> Reach {
        let events = self.files().map(|file| file.count as u64).sum();
        let bytes = self.bytes as u64;
        Reach { since: self.since, complete_since: self.complete_since, events, bytes }
    }

    /// The events from `since` on, as lines of JSON in the order of the stream. `wanted` is given each
    /// one's type, and the strictest filter of calls that it passes.
    pub fn lines(&self, since: Time, wanted: impl Fn(&str, CallFilter) -> bool) -> Vec<u8> {
        let lines = self.in_order(|label| label.time >= since && wanted(label.name, label.needs));
        let mut reader = Reader::default();
        let mut text = Vec::new();
        lines.iter().for_each(|line| text.extend_from_slice(reader.json(line)));
        text
    }

    pub fn call(&self, id: CallId) -> Option<Call> {
        let key = hash(id) as u32;
        let lines = self.in_order(|label| label.keys[2] == key).into_iter();
        let mut reader = Reader::default();
        let mut events = lines.filter_map(|line| parse(reader.json(&line)));
        events.find_map(|event| match event.body.payload {
            Payload::Call { call } if call.id == id => Some(call),
            _ => None,
        })
    }

    /// The `wanted` changes and calls on a path, oldest first. Of each it gives the latest `limit`.
    pub fn on(&self, path: &[u8], limit: usize, wanted: impl Fn(&Event) -> bool) -> Vec<Event> {
        let key = key_of(path);
        let is_it = |other: &[u8]| {
            other.starts_with(b"/") && path::components(other).eq(path::components(path))
        };
        let mut events = Vec::new();
        let mut calls = 0;
        let mut changes = 0;
        let mut reader = Reader::default();
        for line in self.in_order(|label| label.keys.contains(&key)).into_iter().rev() {
            let count = if line.label.name == "call" { &mut calls } else { &mut changes };
            let event = (*count < limit).then(|| parse(reader.json(&line)));
            if let Some(event) = event.flatten()
                && paths_of(&event.body.payload).into_iter().flatten().any(is_it)
                && wanted(&event)
            {
                *count += 1;
                events.push(event);
            }
        }
        events.reverse();
        events
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::{
        CallFilter, Event, History, MAX_BYTES, MAX_KEPT, Payload, Time, file::MAX_COMPRESSION,
    };
    use mountscope_model::event::{LineWriter, Origin, Process};
    use mountscope_testing as testing;

    struct Stream(History, LineWriter, u64);

    impl Stream {
        fn new() -> Self {
            let origin = Origin { node: "n".into(), instance: "i".into() };
            Self(History::new(Time(0)), LineWriter::new(origin), 0)
        }

        fn unmount(&mut self, uid: u32, target: &str) -> &[u8] {
            self.2 += 1;
            let call =
                testing::call("umount2", target, None, std::time::Duration::from_nanos(self.2));
            let process = Process { uid: Some(uid), ..Process::default() };
            let event = Event::new(Time(self.2 as i64), Payload::Call { call });
            let event = event.by(Some(Arc::new(process)));
            let json = self.1.write(&event, self.2);
            self.0.remember(&event, self.2, json, CallFilter::Home);
            json
        }
    }

    #[test]
    fn one_unmount_outlasts_floods_by_its_own_caller_and_by_many_others() {
        let mut stream = Stream::new();
        let mut random = fastrand::Rng::with_seed(1);
        stream.unmount(0, "/mnt/data");
        for round in 0..15_000 {
            let name: String = (0..8).map(|_| random.lowercase()).collect();
            stream.unmount(0, &format!("/mnt/{round}"));
            stream.unmount(0, &format!("/{name}/{name}"));
            stream.unmount(round + 1, "/mnt/other");
        }
        stream.unmount(0, "/mnt/latest");
        let Stream(history, ..) = stream;
        assert_eq!(
            [b"/mnt/data".as_slice(), b"/mnt/latest"]
                .map(|path| history.on(path, 9, |_| true).len()),
            [1, 1]
        );
        assert!(history.on(b"/mnt/0", 9, |_| true).is_empty());
        let reach = history.reach();
        let text = history.lines(Time(0), |_, _| true);
        assert!(
            text.len() < MAX_COMPRESSION * reach.bytes as usize
                && reach.bytes as usize <= MAX_BYTES
        );
        assert!(reach.since == Time(0) && reach.complete_since > Time(1));
        assert_eq!(text.iter().filter(|byte| **byte == b'\n').count() as u64, reach.events);
    }

    #[test]
    fn more_text_than_the_history_has_memory_comes_back_byte_for_byte() {
        let mut stream = Stream::new();
        let mut random = fastrand::Rng::with_seed(1);
        let mut written = Vec::new();
        while written.len() < 2 * MAX_BYTES {
            let target = format!("/{}/{}", "d".repeat(random.usize(1..5)), random.u64(..));
            written.extend_from_slice(stream.unmount(random.u32(..3), &target));
        }
        assert!(stream.0.lines(Time(0), |_, _| true) == written);
    }

    #[test]
    fn an_old_event_makes_room_however_rare_it_is() {
        let mut stream = Stream::new();
        stream.unmount(0, "/mnt/data");
        stream.2 += 2 * MAX_KEPT.as_nanos() as u64;
        (0..30_000).for_each(|_| _ = stream.unmount(0, "/mnt/other"));
        assert!(
            stream.0.on(b"/mnt/data", 9, |_| true).is_empty() && stream.0.reach().since > Time(1)
        );
    }
}
