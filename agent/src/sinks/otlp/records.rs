//! Turns lines of the stream into OpenTelemetry's log records.

use opentelemetry_proto::tonic::{
    collector::logs::v1::ExportLogsServiceRequest,
    common::v1::{AnyValue, ArrayValue, InstrumentationScope, KeyValue, KeyValueList, any_value},
    logs::v1::{LogRecord, ResourceLogs, ScopeLogs, SeverityNumber},
    resource::v1::Resource,
};
use serde_json::{Map, Value};

use crate::{
    event::Time,
    sinks::{Line, Origin},
};

/// Fields that have a name in the semantic conventions. The others get the prefix `mountscope.`.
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
    ("call.error", "error.type"),
    ("mount.target", "system.filesystem.mountpoint"),
    ("mount.fstype", "system.filesystem.type"),
    ("nfs.server", "server.address"),
    ("nfs.port", "server.port"),
    ("alert.server", "server.address"),
    ("alert.port", "server.port"),
];

/// Later entries of `configured` override earlier ones, and ours.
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

pub fn request(resource: &Resource, lines: &[Line]) -> ExportLogsServiceRequest {
    let scope = InstrumentationScope {
        name: "mountscope".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ..InstrumentationScope::default()
    };
    let logs = ScopeLogs {
        scope: Some(scope),
        log_records: lines.iter().filter_map(record).collect(),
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

fn record(line: &Line) -> Option<LogRecord> {
    let mut event: Map<String, Value> = serde_json::from_slice(&line.json).ok()?;
    let [time, level, message, ..] =
        ["time", "level", "message", "node", "instance"].map(|key| event.remove(key));
    let severity = match level?.as_str()? {
        "error" => SeverityNumber::Error,
        "warn" => SeverityNumber::Warn,
        _ => SeverityNumber::Info,
    };
    let mut record = LogRecord {
        time_unix_nano: serde_json::from_value::<Time>(time?).ok()?.0.unsigned_abs(),
        observed_time_unix_nano: Time::now().0.unsigned_abs(),
        severity_number: severity.into(),
        severity_text: severity.as_str_name().trim_start_matches("SEVERITY_NUMBER_").to_owned(),
        event_name: format!("mountscope.{}", event.get("type")?.as_str()?),
        body: any_value(message.unwrap_or_else(|| summary(&event).into())),
        ..LogRecord::default()
    };
    flatten("", event, &mut record.attributes);
    Some(record)
}

/// Such as `call umount2 /mnt`, for an event that has no message.
fn summary(event: &Map<String, Value>) -> String {
    let details = event.values().flat_map(|payload| {
        ["syscall", "kind", "state", "target"].into_iter().filter_map(|key| payload[key].as_str())
    });
    let mut words: Vec<&str> =
        event.get("type").and_then(Value::as_str).into_iter().chain(details).collect();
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
