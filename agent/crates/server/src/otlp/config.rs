//! The exporter's settings, from `--otlp` and OpenTelemetry's standard variables.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use hyper::{
    HeaderMap, Uri,
    header::{HeaderName, HeaderValue},
};

use super::{
    connector::{self, Connector},
    proxy, tls,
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
    Tls(#[from] rustls::Error),
}

pub struct Settings {
    /// This is `None` if no export is wanted, and an error if a variable makes it impossible.
    pub export: Option<Result<Config, ConfigError>>,
    pub warnings: Vec<String>,
}

pub struct Config {
    pub url: Uri,
    pub protocol: Protocol,
    pub connector: Connector,
    pub headers: HeaderMap,
    /// The time for one request, if it is limited.
    pub timeout: Option<Duration>,
    pub compression: Compression,
    pub resource: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Compression {
    #[default]
    None,
    Gzip,
}

#[derive(Clone, Copy, Default, Eq, PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Protocol {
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
        let milliseconds =
            variables.option("TIMEOUT", "a number of milliseconds", |text| text.parse().ok());
        // Zero means that there is no limit, and so does a time that a clock could not count up to.
        let timeout = Some(milliseconds.unwrap_or(DEFAULT_TIMEOUT_MS))
            .filter(|milliseconds| (1..=u32::MAX.into()).contains(milliseconds))
            .map(Duration::from_millis);
        let compression = variables.option("COMPRESSION", "gzip or none", |name| name.parse().ok());
        let resource = variables.parsed(
            "OTEL_RESOURCE_ATTRIBUTES",
            "a list such as key=value,other=value",
            pairs,
        );
        let service =
            variables.get("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name));
        let expected = "grpc, http/protobuf or http/json";
        let protocol =
            variables.option("PROTOCOL", expected, |name| name.parse().ok()).unwrap_or_default();
        let url = collector_url(flag, protocol, variables)?;
        let mut tls = match url.scheme_str() {
            Some("https") => tls::from_variables(variables)?,
            _ => tls::built_in()?,
        };
        let proxy = if protocol == Protocol::Grpc {
            tls.alpn_protocols = vec![b"h2".to_vec()];
            None
        } else {
            proxy::for_collector(&url, variables)
        };
        Ok(Self {
            url,
            protocol,
            connector: connector::new(tls, proxy, timeout),
            headers: headers.unwrap_or_default(),
            timeout,
            compression: compression.unwrap_or_default(),
            resource: resource.into_iter().flatten().chain(service).collect(),
        })
    }
}

fn collector_url(
    flag: Option<&str>,
    protocol: Protocol,
    variables: &mut Variables<'_>,
) -> Result<Uri, ConfigError> {
    let [for_logs, for_all] = names_of("ENDPOINT");
    let (mut text, has_path, error) = match (flag, variables.get(&for_logs)) {
        (Some(url), _) => (url.to_owned(), url.contains(LOGS_PATH), ConfigError::Flag),
        (None, Some(url)) => (url, true, ConfigError::Variable(for_logs, URL)),
        (None, None) => {
            let url = variables.get(&for_all).unwrap_or_default();
            (url, false, ConfigError::Variable(for_all, URL))
        }
    };
    if protocol == Protocol::Grpc && !text.contains("://") {
        let is_insecure = variables.option("INSECURE", "true or false", boolean) == Some(true);
        text.insert_str(0, if is_insecure { "http://" } else { "https://" });
    } else if protocol != Protocol::Grpc && !has_path {
        let (base, query) = text.split_at(text.find('?').unwrap_or(text.len()));
        text = format!("{}{LOGS_PATH}{query}", base.trim_end_matches('/'));
    }
    match with_right_brackets(&text).unwrap_or(text).parse::<Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) => Ok(url),
        _ => Err(error),
    }
}

/// Puts brackets around an IPv6 host, or takes them from an IPv4 host, if the URL needs either. Kubernetes replaces
/// `$(NODE_IP)` with a bare address of either family. A number after the last colon is the port, if it can be.
fn with_right_brackets(url: &str) -> Option<String> {
    let (scheme, rest) = url.split_once("://")?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (user, address) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let is_ipv6 = |host: &str| host.parse::<Ipv6Addr>().is_ok();
    let address = match address.rsplit_once(':') {
        Some((host, port)) if is_ipv6(host) && port.parse::<u16>().is_ok() => {
            format!("[{host}]:{port}")
        }
        _ if is_ipv6(address) => format!("[{address}]"),
        _ => {
            let (host, port) = address.strip_prefix('[')?.split_once(']')?;
            format!("{}{port}", host.parse::<Ipv4Addr>().ok()?)
        }
    };
    Some(format!("{scheme}://{user}{address}{path}"))
}

#[cfg(test)]
mod tests {
    use super::{Compression, Protocol, Settings};

    /// A name that does not begin with `OTEL_` is that of an option of the exporter.
    fn load(flag: Option<&str>, variables: &[(&str, &str)]) -> Settings {
        let look_up = |name: &str| {
            let short = name.strip_prefix("OTEL_EXPORTER_OTLP_").unwrap_or(name);
            variables.iter().find(|(key, _)| *key == short).map(|(_, value)| (*value).to_owned())
        };
        Settings::load(flag, look_up).unwrap()
    }

    fn url(flag: Option<&str>, variables: &[(&str, &str)]) -> Option<String> {
        let config = load(flag, variables).export?.unwrap();
        Some(match config.protocol {
            Protocol::Protobuf | Protocol::Json => config.url.to_string(),
            Protocol::Grpc => format!("gRPC to {}", config.url),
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
    fn an_address_of_either_family_works_with_brackets_or_without() {
        for (given, meant) in [
            ("fd00::2:4318", "[fd00::2]:4318"),
            ("fd00:::4318", "[fd00::]:4318"),
            ("2001:db8:0:1:2:3:4:5:14318", "[2001:db8:0:1:2:3:4:5]:14318"),
            ("2001:db8:0:1:2:3:4:5", "[2001:db8:0:1:2:3:4:5]"),
            ("fd00::2", "[fd00::2]"),
            ("me:secret@fd00::2:4318/a:b", "me:secret@[fd00::2]:4318/a:b"),
            ("[fd00::2]:4318", "[fd00::2]:4318"),
            ("[10.0.0.2]:4318", "10.0.0.2:4318"),
        ] {
            assert_eq!(
                url(Some(&format!("http://{given}")), &[]).unwrap(),
                format!("http://{meant}/v1/logs")
            );
        }
        let grpc = [("PROTOCOL", "grpc"), ("ENDPOINT", "fd00::2:4317")];
        assert_eq!(url(None, &grpc).unwrap(), "gRPC to https://[fd00::2]:4317/");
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
        assert_eq!(config.compression, Compression::Gzip);
        assert_eq!(config.timeout, None);
        assert!(settings.warnings.is_empty());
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
                matches!(&warnings[..], [only] if only.contains(name) && !only.contains("CANARY")),
                "{warnings:?}"
            );
        }
    }
}
