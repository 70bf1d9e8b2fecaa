//! The exporter's settings, from `--otlp` and OpenTelemetry's standard variables.

use std::time::Duration;

use tonic::transport::Endpoint;
use ureq::{
    http::{HeaderMap, HeaderName, HeaderValue, Uri},
    tls::TlsConfig,
};

use super::{
    tls::Tls,
    variables::{Variables, boolean, names_of, pairs},
};

const LOGS_PATH: &str = "/v1/logs";
const DEFAULT_TIMEOUT_MS: u64 = 10_000;
const URL: &str = "an http:// or https:// URL";

/// These errors never quote the value of a setting, because a URL or a header may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("the OTLP endpoint must be {URL}")]
    Flag,
    #[error("{0} must be {1}")]
    Variable(String, &'static str),
    #[error("cannot read the file that {0} names")]
    File(String, #[source] std::io::Error),
    #[error("the certificates or the key in the OTEL_EXPORTER_OTLP_ variables cannot be used")]
    Tls(#[source] tonic::transport::Error),
}

pub struct Settings {
    /// This is `None` if no export is wanted, and an error if a variable makes it impossible.
    pub export: Option<Result<Config, ConfigError>>,
    pub warnings: Vec<String>,
}

pub struct Config {
    pub route: Route,
    pub headers: HeaderMap,
    /// The time for one request, if it is limited.
    pub timeout: Option<Duration>,
    pub gzip: bool,
    pub resource: Vec<(String, String)>,
}

pub enum Route {
    Http { url: Uri, is_json: bool, tls: TlsConfig },
    Grpc(Box<Endpoint>),
}

#[derive(Clone, Copy, Default, Eq, PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
enum Protocol {
    #[default]
    #[strum(serialize = "http/protobuf")]
    Protobuf,
    #[strum(serialize = "http/json")]
    Json,
    Grpc,
}

impl Settings {
    /// `flag` is the value of `--otlp`, and only a mistake in that is an error. Certificates and keys are
    /// read here, because the daemon may later enter a mount namespace that lacks them.
    pub fn load(
        flag: Option<&str>,
        look_up: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let mut variables = Variables::new(&look_up);
        let is_wanted = flag.is_some()
            || names_of("ENDPOINT").iter().any(|name| variables.get(name).is_some())
                && !variables.turn_export_off();
        match is_wanted.then(|| Config::load(flag, &mut variables)) {
            Some(Err(ConfigError::Flag)) => Err(ConfigError::Flag),
            export => Ok(Self { export, warnings: variables.warnings }),
        }
    }
}

impl Config {
    fn load(flag: Option<&str>, variables: &mut Variables<'_>) -> Result<Self, ConfigError> {
        variables.warn_of_those_not_followed();
        let header = |(name, value): (String, String)| {
            name.parse::<HeaderName>().ok().zip(value.parse::<HeaderValue>().ok())
        };
        let headers =
            variables.option("HEADERS", "a list such as name=value,other=value", |list| {
                pairs(list)?.into_iter().map(header).collect()
            });
        let timeout =
            variables.option("TIMEOUT", "a number of milliseconds", |text| text.parse().ok());
        let gzip = variables.option("COMPRESSION", "gzip or none", |name| {
            ["none", "gzip"].iter().position(|known| name.eq_ignore_ascii_case(known))
        });
        let resource = variables.parsed(
            "OTEL_RESOURCE_ATTRIBUTES",
            "a list such as key=value,other=value",
            pairs,
        );
        let service =
            variables.get("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name));
        Ok(Self {
            route: Route::load(flag, variables)?,
            headers: headers.unwrap_or_default(),
            // Zero means that there is no limit, and so does a time that a clock could not count up to.
            timeout: Some(timeout.unwrap_or(DEFAULT_TIMEOUT_MS))
                .filter(|milliseconds| (1..=u32::MAX.into()).contains(milliseconds))
                .map(Duration::from_millis),
            gzip: gzip == Some(1),
            resource: resource.into_iter().flatten().chain(service).collect(),
        })
    }
}

impl Route {
    fn load(flag: Option<&str>, variables: &mut Variables<'_>) -> Result<Self, ConfigError> {
        let expected = "grpc, http/protobuf or http/json";
        let protocol: Protocol =
            variables.option("PROTOCOL", expected, |it| it.parse().ok()).unwrap_or_default();
        let [for_logs, for_all] = names_of("ENDPOINT");
        let (mut text, has_path, error) = match (flag, variables.get(&for_logs)) {
            (Some(url), _) => (url.to_owned(), url.contains(LOGS_PATH), ConfigError::Flag),
            (None, Some(url)) => (url, true, ConfigError::Variable(for_logs, URL)),
            (None, None) => (
                variables.get(&for_all).unwrap_or_default(),
                false,
                ConfigError::Variable(for_all, URL),
            ),
        };
        if protocol == Protocol::Grpc && !text.contains("://") {
            let is_insecure = variables.option("INSECURE", "true or false", boolean) == Some(true);
            text.insert_str(0, if is_insecure { "http://" } else { "https://" });
        } else if protocol != Protocol::Grpc && !has_path {
            let (base, query) = text.split_at(text.find('?').unwrap_or(text.len()));
            text = format!("{}{LOGS_PATH}{query}", base.trim_end_matches('/'));
        }
        let url = text
            .parse()
            .ok()
            .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
        let url = url.ok_or(error)?;
        let tls = (url.scheme_str() == Some("https")).then(|| Tls::read(variables)).transpose()?;
        Ok(match (protocol, tls) {
            (Protocol::Grpc, None) => Self::Grpc(Box::new(url.into())),
            (Protocol::Grpc, Some(tls)) => Self::Grpc(
                Endpoint::from(url).tls_config(tls.for_grpc()?).map_err(ConfigError::Tls)?.into(),
            ),
            (_, tls) => {
                let tls = tls.as_ref().map(Tls::for_http).transpose()?.unwrap_or_default();
                Self::Http { url, is_json: protocol == Protocol::Json, tls }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Route, Settings};

    /// A name that does not begin with `OTEL_` is that of an option of the exporter.
    fn load(flag: Option<&str>, variables: &[(&str, &str)]) -> Settings {
        let look_up = |name: &str| {
            let short = name.strip_prefix("OTEL_EXPORTER_OTLP_").unwrap_or(name);
            variables.iter().find(|(key, _)| *key == short).map(|(_, value)| (*value).to_owned())
        };
        Settings::load(flag, look_up).unwrap()
    }

    fn url(flag: Option<&str>, variables: &[(&str, &str)]) -> Option<String> {
        Some(match load(flag, variables).export?.unwrap().route {
            Route::Http { url, .. } => url.to_string(),
            Route::Grpc(endpoint) => format!("gRPC to {}", endpoint.uri()),
        })
    }

    #[test]
    fn only_the_signals_own_endpoint_is_taken_as_it_is() {
        assert_eq!(url(None, &[]), None);
        assert_eq!(url(Some("http://c/base?x=1"), &[]).unwrap(), "http://c/base/v1/logs?x=1");
        assert_eq!(url(None, &[("ENDPOINT", "http://c/base/")]).unwrap(), "http://c/base/v1/logs");
        assert_eq!(
            url(None, &[("ENDPOINT", "http://c"), ("LOGS_ENDPOINT", "http://d/in")]).unwrap(),
            "http://d/in"
        );
        assert_eq!(
            url(Some("http://e:4318/v1/logs"), &[("LOGS_ENDPOINT", "http://d")]).unwrap(),
            "http://e:4318/v1/logs"
        );
    }

    #[test]
    fn grpc_takes_an_endpoint_without_a_scheme_and_is_secure_unless_told_otherwise() {
        let grpc = [("PROTOCOL", "GRPC"), ("ENDPOINT", "c:4317"), ("INSECURE", "True")];
        assert_eq!(url(None, &grpc).unwrap(), "gRPC to http://c:4317/");
        assert_eq!(url(None, &grpc[..2]).unwrap(), "gRPC to https://c:4317/");
    }

    #[test]
    fn only_the_flag_overrules_a_variable_that_turns_the_export_off() {
        for (variable, is_off) in [
            (("OTEL_SDK_DISABLED", "TRUE"), true),
            (("OTEL_SDK_DISABLED", "1"), false),
            (("OTEL_LOGS_EXPORTER", "None"), true),
            (("OTEL_LOGS_EXPORTER", "console"), true),
            (("OTEL_LOGS_EXPORTER", "console, otlp"), false),
            (("OTEL_LOGS_EXPORTER", "zipkin"), false),
        ] {
            let variables = [("ENDPOINT", "http://c"), variable];
            assert_eq!(url(None, &variables).is_none(), is_off, "{variable:?}");
            assert!(url(Some("http://c"), &variables).is_some());
        }
    }

    #[test]
    fn case_does_not_matter_and_zero_is_no_limit() {
        let settings = load(Some("http://c"), &[("COMPRESSION", "GZIP"), ("TIMEOUT", "0")]);
        let config = settings.export.unwrap().unwrap();
        assert_eq!((config.gzip, config.timeout, settings.warnings.len()), (true, None, 0));
    }

    #[test]
    fn a_bad_setting_is_named_and_not_quoted() {
        for (name, value, still_exports) in [
            ("HEADERS", "CANARY", true),
            ("PROTOCOL", "CANARY", true),
            ("LOGS_TIMEOUT", "-1CANARY", true),
            ("COMPRESSION", "CANARY", true),
            ("OTEL_RESOURCE_ATTRIBUTES", "CANARY", true),
            ("OTEL_BLRP_SCHEDULE_DELAY", "CANARY", true),
            ("LOGS_ENDPOINT", "CANARY", false),
            ("CERTIFICATE", "/CANARY", false),
            ("CERTIFICATE", "/dev/zero", false),
            ("CLIENT_KEY", "/proc/version", false),
        ] {
            let Settings { export, mut warnings } =
                load(None, &[("ENDPOINT", "https://c"), (name, value)]);
            assert_eq!(export.as_ref().unwrap().is_ok(), still_exports, "{name}");
            warnings.extend(export.unwrap().err().map(|error| error.to_string()));
            assert!(
                matches!(&warnings[..], [it] if it.contains(name) && !it.contains("CANARY")),
                "{warnings:?}"
            );
        }
    }
}
