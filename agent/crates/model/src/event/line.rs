//! Writes events as lines of JSON.
//!
//! The types and their serde attributes define the format. Calls and changes come by the hundred
//! thousand though, so they are spelled out here a second time, and a test holds the result to serde's
//! bytes. That saves 37% of the daemon's CPU in `cargo xtask bench churn`: a call and its change take
//! 6.0 µs, against 9.5 µs through serde.

use std::{io::Write, sync::Arc};

use serde::Serialize;

use super::{
    Call, CallId, Envelope, Event, FORMAT_VERSION, Level, Mount, MountEvent, Payload, Process,
    Text, Time, Workload,
};

const SECOND: i64 = 1_000_000_000;

/// What every line says about its origin.
#[derive(Clone)]
pub struct Origin {
    pub node: String,
    pub instance: String,
}

pub struct LineWriter {
    origin: Origin,
    line: Json,
    /// What follows the time on a line of level `info`, up to the value of `seq`.
    after_time: Vec<u8>,
    /// The latest second, and a line's start up to its fraction.
    second: Option<(i64, String)>,
    /// Events come in runs from one process.
    process: Option<(Arc<Process>, Vec<u8>)>,
    /// A call and its changes have one workload. This is the end of their lines.
    workload: Option<(Arc<Workload>, Vec<u8>)>,
}

impl LineWriter {
    pub fn new(origin: Origin) -> Self {
        let mut after_time = Json::default();
        after_time.raw(r#"Z","level":"info","node":"#).any(&origin.node);
        after_time.raw(r#","instance":"#).any(&origin.instance).raw(r#","seq":"#);
        Self {
            origin,
            line: Json::default(),
            after_time: after_time.0,
            second: None,
            process: None,
            workload: None,
        }
    }

    /// With its newline.
    pub fn write(&mut self, event: &Event, seq: u64) -> &[u8] {
        self.line.0.clear();
        let is_plain = event.level == Level::Info && event.body.message.is_none();
        match &event.body.payload {
            Payload::Call { call } if is_plain => {
                self.begin(event, seq).call(call);
                self.end(event);
            }
            Payload::MountAdded(change)
            | Payload::MountRemoved(change)
            | Payload::MountChanged(change)
            | Payload::MountPresent(change)
                if is_plain =>
            {
                self.begin(event, seq).change(change);
                self.end(event);
            }
            _ => _ = self.line.any(&envelope(&self.origin, event, seq)),
        }
        &self.line.raw("\n").0
    }

    fn begin(&mut self, event: &Event, seq: u64) -> &mut Json {
        let second = event.time.0.div_euclid(SECOND);
        let fraction = event.time.0.rem_euclid(SECOND);
        self.second.take_if(|(known, _)| *known != second);
        let (_, start) = self.second.get_or_insert_with(|| {
            let time = Time(event.time.0 - fraction).to_string();
            let whole = time.strip_suffix("000000000Z").unwrap_or(&time);
            (second, format!(r#"{{"v":{FORMAT_VERSION},"time":"{whole}"#))
        });
        // The leading 1 is there to keep the zeroes.
        self.line.raw(start).raw(&itoa::Buffer::new().format(SECOND + fraction)[1..]);
        self.line.0.extend_from_slice(&self.after_time);
        self.line.number(seq).raw(r#","type":""#).raw(event.body.payload.name()).raw("\"")
    }

    fn end(&mut self, event: &Event) {
        if let Some(process) = &event.body.process {
            self.process.take_if(|(known, _)| !Arc::ptr_eq(known, process));
            let (_, json) = self.process.get_or_insert_with(|| {
                (process.clone(), serde_json::to_vec(process).unwrap_or_default())
            });
            self.line.raw(r#","process":"#).0.extend_from_slice(json);
        }
        self.line.if_any(r#","requested_by":"#, &event.body.requested_by);
        let workload = &event.body.workload;
        self.workload.take_if(|(known, _)| !Arc::ptr_eq(known, workload));
        let (_, json) = self.workload.get_or_insert_with(|| {
            let Workload { pod, container, volume } = &**workload;
            let mut json = Json::default();
            json.if_any(r#","pod":"#, pod).if_any(r#","container":"#, container);
            json.if_any(r#","volume":"#, volume).raw("}");
            (workload.clone(), json.0)
        });
        self.line.0.extend_from_slice(json);
    }
}

fn envelope<'a>(origin: &'a Origin, event: &'a Event, seq: u64) -> Envelope<'a> {
    let Origin { node, instance } = origin;
    let Event { time, level, body } = event;
    Envelope { v: FORMAT_VERSION, time: *time, level: *level, node, instance, seq, body }
}

#[derive(Default)]
struct Json(Vec<u8>);

impl Json {
    /// Every field is named, so that a new one cannot be forgotten.
    fn call(&mut self, call: &Call) {
        let Call {
            id,
            syscall,
            source,
            target,
            resolved_target,
            resolved_source,
            fstype,
            flags,
            options,
            options_hidden,
            error,
            duration_ns,
            duration_bound,
            phases,
            mnt_ns,
            fd,
            result_fd,
            counted_in,
            ns_born: _,
        } = call;
        self.raw(r#","call":{"id":"#).call_id(*id);
        self.raw(r#","syscall":""#).raw(syscall.into());
        self.raw(r#"","source":"#).text_or_null(source);
        self.raw(r#","target":"#).text_or_null(target);
        self.raw(r#","resolved_target":"#).text_or_null(resolved_target);
        self.if_any(r#","resolved_source":"#, resolved_source);
        self.raw(r#","fstype":"#).text_or_null(fstype);
        self.raw(r#","flags":"#).any(flags);
        self.raw(r#","options":"#).texts(options);
        self.raw(r#","options_hidden":"#).number(*options_hidden);
        self.raw(r#","error":"#).any(error);
        self.raw(r#","duration_ns":"#).number(*duration_ns);
        self.raw(r#","duration_bound":"#).any(duration_bound);
        self.raw(r#","phases":"#).any(phases);
        self.raw(r#","mnt_ns":"#).number(*mnt_ns);
        self.if_any(r#","fd":"#, fd).if_any(r#","result_fd":"#, result_fd);
        self.if_any(r#","counted_in":"#, counted_in).raw("}");
    }

    fn change(&mut self, MountEvent { mount, previous, call_id }: &MountEvent) {
        self.raw(r#","mount":"#).mount(mount);
        if let Some(previous) = previous {
            self.raw(r#","previous":"#).mount(previous);
        }
        if let Some(id) = call_id {
            self.raw(r#","call_id":"#).call_id(*id);
        }
    }

    fn mount(&mut self, mount: &Mount) {
        let Mount {
            uid,
            id,
            parent,
            dev,
            root,
            target,
            fstype,
            source,
            options,
            super_options,
            propagation,
            covered,
        } = mount;
        self.raw(r#"{"uid":"#).any(uid);
        self.raw(r#","id":"#).number(*id);
        self.raw(r#","parent":"#).number(*parent);
        self.raw(r#","dev":"#).any(dev);
        self.raw(r#","root":"#).text_or_null(root);
        self.raw(r#","target":"#).text(target);
        self.raw(r#","fstype":"#).text(fstype);
        self.raw(r#","source":"#).text_or_null(source);
        self.raw(r#","options":"#).texts(options);
        match super_options {
            Some(options) => self.raw(r#","super_options":"#).texts(options),
            None => self.raw(r#","super_options":null"#),
        };
        self.raw(r#","propagation":"#).texts(propagation);
        self.raw(if *covered { r#","covered":true}"# } else { r#","covered":false}"# });
    }

    #[inline(always)]
    fn raw(&mut self, json: &str) -> &mut Self {
        self.0.extend_from_slice(json.as_bytes());
        self
    }

    fn any(&mut self, value: &impl Serialize) -> &mut Self {
        // Events have no map with odd keys, and memory does not fail to be written.
        let _ = serde_json::to_writer(self.0.by_ref(), value);
        self
    }

    fn if_any(&mut self, key: &str, value: &Option<impl Serialize>) -> &mut Self {
        match value {
            Some(value) => self.raw(key).any(value),
            None => self,
        }
    }

    fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.raw(itoa::Buffer::new().format(number))
    }

    fn call_id(&mut self, id: CallId) -> &mut Self {
        self.raw("\"").hex(id.started.as_nanos()).raw("-").hex(id.thread.into()).raw("\"")
    }

    fn hex(&mut self, number: u64) -> &mut Self {
        let digit = |place: u32| b"0123456789abcdef"[(number >> (4 * place)) as usize & 15];
        self.0.extend((0..number.checked_ilog2().unwrap_or(0) / 4 + 1).rev().map(digit));
        self
    }

    fn text(&mut self, text: &Text) -> &mut Self {
        let is_special =
            |byte: u8| !(b' '..=b'~').contains(&byte) | (byte == b'"') | (byte == b'\\');
        // With no early exit, this is done in vectors.
        if text.iter().fold(false, |found, byte| found | is_special(*byte)) {
            return self.any(text);
        }
        self.raw("\"").0.extend_from_slice(text);
        self.raw("\"")
    }

    fn text_or_null(&mut self, text: &Option<Text>) -> &mut Self {
        match text {
            Some(text) => self.text(text),
            None => self.raw("null"),
        }
    }

    fn texts(&mut self, texts: &[Text]) -> &mut Self {
        self.raw("[");
        for (index, text) in texts.iter().enumerate() {
            if index > 0 {
                self.raw(",");
            }
            self.text(text);
        }
        self.raw("]")
    }
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        option,
        prelude::{Strategy, any, prop_assert_eq, prop_oneof, proptest},
    };

    use super::{CallId, Event, LineWriter, Origin, Payload, Text, Time, envelope};
    use crate::event::{Container, Pod, Volume};

    fn text() -> impl Strategy<Value = Text> {
        prop_oneof!["[ -~]{0,40}".prop_map(Text::from), vec(any::<u8>(), 0..4).prop_map(Text::from)]
    }

    /// One of each type, from a real run.
    fn samples() -> Vec<Event> {
        let lines = include_str!("../../../../../tests/fixtures/v1.jsonl").lines();
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    proptest! {
        #![proptest_config(proptest::test_runner::Config { cases: 128, ..mountscope_testing::seeded() })]

        #[test]
        fn a_line_is_what_serde_would_write(
            maybe in option::of(text()),
            list in vec(text(), 0..3),
            name in option::of(any::<String>()),
            time in 0..i64::MAX / 2,
            number in any::<u64>(),
            shift in 0..64u32,
        ) {
            let origin = Origin { node: name.clone().unwrap_or_default(), instance: "i".into() };
            let mut writer = LineWriter::new(origin.clone());
            let id = CallId { started: crate::event::Monotonic::from_nanos(number >> shift), thread: shift };
            for (index, mut event) in samples().into_iter().enumerate() {
                event.time = Time(time + index as i64 * 300_000_001);
                match &mut event.body.payload {
                    Payload::Call { call } => {
                        (call.id, call.source, call.options) = (id, maybe.clone(), list.clone());
                        call.resolved_source = maybe.clone();
                        (call.fd, call.result_fd) = (maybe.as_ref().map(|_| 3), name.as_ref().map(|_| 4));
                    }
                    Payload::MountAdded(change) | Payload::MountChanged(change) => {
                        (change.call_id, change.mount.covered) = (maybe.as_ref().map(|_| id), shift % 2 == 0);
                        (change.mount.root, change.mount.propagation) = (maybe.clone(), list.clone());
                        change.mount.super_options = name.as_ref().map(|_| list.clone());
                    }
                    _ => {}
                }
                event.body.requested_by = event.body.process.clone().filter(|_| shift % 3 == 0);
                let workload = super::Arc::make_mut(&mut event.body.workload);
                workload.pod = name.clone().map(|uid| Pod { uid, name: None, namespace: None });
                workload.container = maybe.as_ref().map(|_| Container { id: None, name: name.clone() });
                workload.volume = name.clone().map(|name| Volume { name: Some(name), ..Volume::default() });
                let expected = serde_json::to_string(&envelope(&origin, &event, number))? + "\n";
                prop_assert_eq!(str::from_utf8(writer.write(&event, number))?, expected);
            }
        }
    }
}
