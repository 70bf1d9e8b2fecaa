//! Turns events into OpenTelemetry's log records.
//!
//! A record's attributes are the event's fields, as its `Serialize` implementation names them, with
//! nested names joined by dots. So a field that is added to an event needs no change here.

use mountscope_engine::sinks::Numbered;
use mountscope_model::event::{Event, FORMAT_VERSION, Level, Origin, Time};
use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest,
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber},
    resource::v1::Resource,
};
use serde_json::{Map, Value};

/// The fields that OpenTelemetry's semantic conventions have a name for, each with that name. All
/// other fields keep their own name, with the prefix `mountscope.`.
const CONVENTIONS: &[(&str, &str)] = &[
    ("process.pid", "process.pid"),
    ("process.tid", "thread.id"),
    ("process.comm", "process.executable.name"),
    ("process.uid", "process.real_user.id"),
    ("process.cgroup", "process.linux.cgroup"),
    ("pod.uid", "k8s.pod.uid"),
    ("pod.name", "k8s.pod.name"),
    ("pod.namespace", "k8s.namespace.name"),
    ("container.id", "container.id"),
    ("container.name", "k8s.container.name"),
    ("volume.name", "k8s.volume.name"),
    ("volume.claim", "k8s.persistentvolumeclaim.name"),
    ("call.error", "error.type"),
    ("mount.target", "system.filesystem.mountpoint"),
    ("mount.fstype", "system.filesystem.type"),
    ("nfs.server", "server.address"),
    ("nfs.port", "server.port"),
    ("alert.server", "server.address"),
    ("alert.port", "server.port"),
];

/// Describes the daemon as the source of the records. An entry of `configured` overrides an earlier
/// entry, or a default, with the same key.
pub fn resource(origin: &Origin, configured: &[(String, String)]) -> Resource {
    let own = [
        ("service.name", "mountscope"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", &origin.instance),
        ("host.name", &origin.node),
    ];
    let all: Map<String, Value> = own
        .into_iter()
        .chain(configured.iter().map(|(key, value)| (&**key, &**value)))
        .map(|(key, value)| (key.to_owned(), value.into()))
        .collect();
    Resource {
        attributes: all.into_iter().filter_map(|(key, value)| attribute(key, value)).collect(),
        ..Resource::default()
    }
}

pub fn request<'a>(
    resource: &Resource,
    events: impl Iterator<Item = &'a Numbered>,
) -> ExportLogsServiceRequest {
    let scope = InstrumentationScope {
        name: "mountscope".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ..InstrumentationScope::default()
    };
    let logs = ScopeLogs {
        scope: Some(scope),
        log_records: events.map(|numbered| record(&numbered.event, numbered.seq)).collect(),
        ..ScopeLogs::default()
    };
    ExportLogsServiceRequest {
        resource_logs: vec![ResourceLogs {
            resource: Some(resource.clone()),
            scope_logs: vec![logs],
            ..ResourceLogs::default()
        }],
    }
}

fn record(event: &Event, seq: u64) -> LogRecord {
    let severity = match event.level {
        Level::Info => SeverityNumber::Info,
        Level::Warn => SeverityNumber::Warn,
        Level::Error => SeverityNumber::Error,
    };
    let fields = fields(event, seq);
    let body = event.body.message.clone().unwrap_or_else(|| summary(&fields));
    let mut record = LogRecord {
        time_unix_nano: event.time.0.unsigned_abs(),
        observed_time_unix_nano: Time::now().0.unsigned_abs(),
        severity_number: severity.into(),
        severity_text: severity.as_str_name().trim_start_matches("SEVERITY_NUMBER_").to_owned(),
        event_name: format!("mountscope.{}", event.body.payload.name()),
        body: any_value(body.into()),
        ..LogRecord::default()
    };
    flatten("", fields, &mut record.attributes);
    record
}

/// The fields that become attributes: all those for which a record or its resource has no place.
fn fields(event: &Event, seq: u64) -> Map<String, Value> {
    // A body is a struct whose maps have strings as keys, so it always serializes to an object.
    let mut fields = match serde_json::to_value(&event.body) {
        Ok(Value::Object(fields)) => fields,
        _ => Map::new(),
    };
    fields.remove("message");
    fields.insert("v".to_owned(), FORMAT_VERSION.into());
    fields.insert("seq".to_owned(), seq.into());
    fields
}

/// The body of the record of an event that has no message, such as `call umount2 /mnt`.
fn summary(fields: &Map<String, Value>) -> String {
    let details = fields.values().flat_map(|payload| {
        ["syscall", "kind", "state", "target"].into_iter().filter_map(|key| payload[key].as_str())
    });
    let mut words: Vec<&str> =
        fields.get("type").and_then(Value::as_str).into_iter().chain(details).collect();
    words.dedup();
    words.join(" ")
}

fn flatten(prefix: &str, object: Map<String, Value>, attributes: &mut Vec<KeyValue>) {
    for (key, value) in object {
        let path = format!("{prefix}{key}");
        match (value, CONVENTIONS.iter().find(|(ours, _)| *ours == path)) {
            (Value::Object(inner), _) => flatten(&format!("{path}."), inner, attributes),
            (value, Some((_, name))) => attributes.extend(attribute((*name).to_owned(), value)),
            (value, None) => attributes.extend(attribute(format!("mountscope.{path}"), value)),
        }
    }
}

fn attribute(key: String, value: Value) -> Option<KeyValue> {
    Some(KeyValue { key, value: Some(any_value(value)?), ..KeyValue::default() })
}

/// `None` for a null, and for a number that is not an `i64`. Such a field is left out.
fn any_value(value: Value) -> Option<AnyValue> {
    let value = match value {
        Value::Null => return None,
        Value::Bool(flag) => any_value::Value::BoolValue(flag),
        Value::Number(number) => any_value::Value::IntValue(number.as_i64()?),
        Value::String(text) => any_value::Value::StringValue(text),
        Value::Array(items) => any_value::Value::ArrayValue(ArrayValue {
            values: items.into_iter().filter_map(any_value).collect(),
        }),
        Value::Object(object) => any_value::Value::KvlistValue(KeyValueList {
            values: object.into_iter().filter_map(|(key, value)| attribute(key, value)).collect(),
        }),
    };
    Some(AnyValue { value: Some(value) })
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value};

    use super::{Event, Origin, fields};
    use mountscope_model::event::LineWriter;

    #[test]
    fn the_attributes_are_the_fields_of_the_line_that_have_no_other_place() {
        let mut writer = LineWriter::new(Origin { node: "n".into(), instance: "i".into() });
        for line in include_str!("../../../../../tests/fixtures/v1.jsonl").lines() {
            let event: Event = serde_json::from_str(line).unwrap();
            let mut line: Map<String, Value> =
                serde_json::from_slice(writer.write(&event, 7)).unwrap();
            line.retain(|key, _| {
                !["time", "level", "message", "node", "instance"].contains(&&**key)
            });
            assert_eq!(fields(&event, 7), line);
        }
    }
}
