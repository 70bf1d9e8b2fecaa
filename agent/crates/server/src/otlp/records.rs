//! Turns events into OpenTelemetry's log records.
//!
//! A record's attributes are the fields of the event's line of JSON, with nested names joined by dots.
//! So a field that is added to an event needs no change here.

use mountscope_model::event::{Level, Origin, Time};
use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest,
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber},
    resource::v1::Resource,
};
use serde::Deserialize;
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
    lines: impl Iterator<Item = &'a [u8]>,
) -> ExportLogsServiceRequest {
    let scope = InstrumentationScope {
        name: "mountscope".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ..InstrumentationScope::default()
    };
    let logs = ScopeLogs {
        scope: Some(scope),
        log_records: lines.map(record).collect(),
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

/// An event, split into what has a place in a record and the `fields` that become its attributes.
#[derive(Deserialize)]
struct Line {
    time: Time,
    level: Level,
    message: Option<String>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

fn record(line: &[u8]) -> LogRecord {
    let Line { time, level, message, mut fields } =
        serde_json::from_slice(line).expect("the daemon has written this line itself");
    // These belong to the resource.
    fields.retain(|key, _| key != "node" && key != "instance");
    let severity = match level {
        Level::Info => SeverityNumber::Info,
        Level::Warn => SeverityNumber::Warn,
        Level::Error => SeverityNumber::Error,
    };
    let body = message.unwrap_or_else(|| summary(&fields));
    let mut record = LogRecord {
        time_unix_nano: time.0.unsigned_abs(),
        observed_time_unix_nano: Time::now().0.unsigned_abs(),
        severity_number: severity.into(),
        severity_text: severity.as_str_name().trim_start_matches("SEVERITY_NUMBER_").to_owned(),
        event_name: format!("mountscope.{}", fields["type"].as_str().unwrap_or_default()),
        body: any_value(body.into()),
        ..LogRecord::default()
    };
    flatten("", fields, &mut record.attributes);
    record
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
    use super::record;

    #[test]
    fn the_attributes_leave_out_what_has_another_place() {
        for line in include_str!("../../../../../tests/fixtures/v1.jsonl").lines() {
            let attributes = record(line.as_bytes()).attributes;
            let has = |name| attributes.iter().any(|pair| pair.key == format!("mountscope.{name}"));
            assert_eq!(["v", "seq", "type"].map(has), [true; 3]);
            assert_eq!(["time", "level", "message", "node", "instance"].map(has), [false; 5]);
        }
    }
}
