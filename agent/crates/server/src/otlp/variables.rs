//! Reads OpenTelemetry's standard variables by the rules of its specification.
//!
//! An operator can inject them into every pod of a cluster, with other programs in mind. So a value that
//! makes no sense here is ignored with a warning, and never stops the daemon. A warning does not quote
//! the value, which may hold a secret.

use percent_encoding::percent_decode_str;

/// The variables that concern the export of logs, and that this exporter does not follow.
const NOT_FOLLOWED: [&str; 10] = [
    "OTEL_ATTRIBUTE_COUNT_LIMIT",
    "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
    "OTEL_BLRP_EXPORT_TIMEOUT",
    "OTEL_BLRP_MAX_EXPORT_BATCH_SIZE",
    "OTEL_BLRP_MAX_QUEUE_SIZE",
    "OTEL_BLRP_SCHEDULE_DELAY",
    "OTEL_CONFIG_FILE",
    "OTEL_EXPERIMENTAL_CONFIG_FILE",
    "OTEL_LOGRECORD_ATTRIBUTE_COUNT_LIMIT",
    "OTEL_LOGRECORD_ATTRIBUTE_VALUE_LENGTH_LIMIT",
];

pub struct Variables<'a> {
    look_up: &'a dyn Fn(&str) -> Option<String>,
    pub warnings: Vec<String>,
}

/// The two names of an option of the exporter. The first is for logs alone, and wins.
pub fn names_of(option: &str) -> [String; 2] {
    [format!("OTEL_EXPORTER_OTLP_LOGS_{option}"), format!("OTEL_EXPORTER_OTLP_{option}")]
}

pub fn boolean(value: &str) -> Option<bool> {
    value.to_ascii_lowercase().parse().ok()
}

/// Parses a list such as `a=b,c=d`, with percent-encoded values.
pub fn pairs(list: &str) -> Option<Vec<(String, String)>> {
    let pair = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        Some((
            name.trim().to_owned(),
            percent_decode_str(value.trim()).decode_utf8().ok()?.into_owned(),
        ))
    };
    list.split(',').filter(|pair| !pair.trim().is_empty()).map(pair).collect()
}

impl<'a> Variables<'a> {
    pub fn new(look_up: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self { look_up, warnings: Vec::new() }
    }

    /// An empty variable counts as one that is not set.
    pub fn get(&self, name: &str) -> Option<String> {
        Some((self.look_up)(name)?.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// The value of a variable, unless `parse` refuses it. `expected` completes "it must be ...".
    pub fn parsed<T>(
        &mut self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let value = parse(&self.get(name)?);
        if value.is_none() {
            self.warnings.push(format!("{name} is ignored, because it must be {expected}"));
        }
        value
    }

    /// As [`Self::parsed`], for an option of the exporter under either of its names.
    pub fn option<T>(
        &mut self,
        option: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        names_of(option).iter().find_map(|name| self.parsed(name, expected, &parse))
    }

    /// Whether the export of logs through OTLP has been turned off.
    pub fn turn_export_off(&mut self) -> bool {
        let is_disabled = self.parsed("OTEL_SDK_DISABLED", "true or false", boolean);
        // `console` is what stdout does anyway.
        let has_otlp = self.parsed("OTEL_LOGS_EXPORTER", "otlp, console or none", |list| {
            let list = list.to_ascii_lowercase();
            let known = list
                .split(',')
                .map(str::trim)
                .filter(|exporter| matches!(*exporter, "otlp" | "console" | "none"));
            known.map(|exporter| exporter == "otlp").max()
        });
        is_disabled == Some(true) || has_otlp == Some(false)
    }

    pub fn warn_of_those_not_followed(&mut self) {
        for name in NOT_FOLLOWED {
            let warning = format!("{name} is ignored, because mountscope has no such setting");
            self.warnings.extend(self.get(name).map(|_| warning));
        }
    }
}
