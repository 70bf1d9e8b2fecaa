//! The exporter's settings, from `--otlp` and OpenTelemetry's standard variables.

use std::{fs, sync::Arc, time::Duration};

use percent_encoding::percent_decode_str;
use ureq::{
    http::{HeaderName, HeaderValue, Uri},
    tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem},
};

const LOGS_PATH: &str = "/v1/logs";

/// These errors never quote the value of a setting, because a URL or a header may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("the OTLP endpoint must be an http:// or https:// URL")]
    Endpoint,
    #[error("OTEL_EXPORTER_OTLP_{0} must be {1}")]
    Variable(&'static str, &'static str),
    #[error("cannot read the file that OTEL_EXPORTER_OTLP_{0} names")]
    File(&'static str, #[source] std::io::Error),
}

pub struct Config {
    pub url: Uri,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub timeout: Duration,
    pub json: bool,
    pub gzip: bool,
    pub tls: TlsConfig,
    pub resource: Vec<(String, String)>,
}

impl Config {
    /// Returns `None` if no endpoint is given. `flag` is the value of `--otlp`. Certificates and
    /// keys are read here, because the daemon may later enter a mount namespace that lacks them.
    pub fn load(
        flag: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, ConfigError> {
        let variable = |name: &str| variable(name).filter(|value| !value.is_empty());
        let setting = |name: &str| {
            variable(&format!("OTEL_EXPORTER_OTLP_LOGS_{name}"))
                .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let with_path = |base: &str| format!("{}{LOGS_PATH}", base.trim_end_matches('/'));
        let url = match (
            flag,
            variable("OTEL_EXPORTER_OTLP_LOGS_ENDPOINT"),
            variable("OTEL_EXPORTER_OTLP_ENDPOINT"),
        ) {
            (Some(url), _, _) if url.contains(LOGS_PATH) => url.to_owned(),
            (Some(base), _, _) => with_path(base),
            (None, Some(url), _) => url,
            (None, None, Some(base)) => with_path(&base),
            (None, None, None) => return Ok(None),
        };
        let url: Uri = url
            .parse()
            .ok()
            .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
            .ok_or(ConfigError::Endpoint)?;

        let choose = |name, off, on, expected| match setting(name).as_deref() {
            Some(value) if value != off && value != on => {
                Err(ConfigError::Variable(name, expected))
            }
            value => Ok(value == Some(on)),
        };
        let header = |(name, value): (String, String)| name.parse().ok().zip(value.parse().ok());
        let headers = pairs(&setting("HEADERS").unwrap_or_default())
            .and_then(|pairs| pairs.into_iter().map(header).collect());
        let timeout = setting("TIMEOUT").map_or(Some(10_000), |milliseconds| {
            milliseconds.parse::<u32>().ok().filter(|milliseconds| *milliseconds > 0)
        });
        let mut resource =
            variable("OTEL_RESOURCE_ATTRIBUTES").and_then(|list| pairs(&list)).unwrap_or_default();
        resource
            .extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".to_owned(), name)));
        Ok(Some(Self {
            headers: headers
                .ok_or(ConfigError::Variable("HEADERS", "a list such as name=value,other=value"))?,
            timeout: Duration::from_millis(
                timeout
                    .ok_or(ConfigError::Variable("TIMEOUT", "a positive number of milliseconds"))?
                    .into(),
            ),
            json: choose("PROTOCOL", "http/protobuf", "http/json", "http/protobuf or http/json")?,
            gzip: choose("COMPRESSION", "none", "gzip", "gzip or none")?,
            tls: tls(url.scheme_str() == Some("https"), setting)?,
            url,
            resource,
        }))
    }
}

/// Parses a list such as `a=b,c=d`, with percent-encoded values.
fn pairs(list: &str) -> Option<Vec<(String, String)>> {
    let pair = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        Some((
            name.trim().to_owned(),
            percent_decode_str(value.trim()).decode_utf8().ok()?.into_owned(),
        ))
    };
    list.split(',').filter(|pair| !pair.trim().is_empty()).map(pair).collect()
}

fn tls(is_used: bool, setting: impl Fn(&str) -> Option<String>) -> Result<TlsConfig, ConfigError> {
    let read = |name: &'static str| {
        setting(name)
            .filter(|_| is_used)
            .map(|path| fs::read(path).map_err(|error| ConfigError::File(name, error)))
            .transpose()
    };
    let certificates = |name: &'static str| {
        let Some(pem) = read(name)? else { return Ok(None) };
        let found: Vec<Certificate<'static>> = parse_pem(&pem)
            .filter_map(|item| {
                if let Ok(PemItem::Certificate(certificate)) = item {
                    Some(certificate)
                } else {
                    None
                }
            })
            .collect();
        if found.is_empty() {
            Err(ConfigError::Variable(name, "the path of a PEM file with a certificate"))
        } else {
            Ok(Some(found))
        }
    };
    let of_the_system = || {
        rustls_native_certs::load_native_certs()
            .certs
            .iter()
            .map(|der| Certificate::from_der(der).to_owned())
            .collect::<Vec<_>>()
    };
    let roots = certificates("CERTIFICATE")?
        .or_else(|| is_used.then(of_the_system))
        .filter(|roots| !roots.is_empty());
    let client = match (
        certificates("CLIENT_CERTIFICATE")?,
        read("CLIENT_KEY")?.map(|pem| PrivateKey::from_pem(&pem)),
    ) {
        (None, None) => None,
        (Some(chain), Some(Ok(key))) => Some(ClientCert::new_with_certs(&chain, key)),
        _ => {
            return Err(ConfigError::Variable(
                "CLIENT_KEY",
                "the path of a PEM private key, given together with CLIENT_CERTIFICATE",
            ));
        }
    };
    // A container image that holds only our binary has no root certificates, so built-in ones serve.
    Ok(TlsConfig::builder()
        .root_certs(roots.map_or(RootCerts::WebPki, |roots| RootCerts::Specific(Arc::new(roots))))
        .client_cert(client)
        .build())
}

#[cfg(test)]
mod tests {
    use super::{Config, ConfigError};

    fn load(flag: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<Config>, ConfigError> {
        Config::load(flag, |name| {
            variables
                .iter()
                .find(|(key, _)| name.strip_prefix("OTEL_EXPORTER_OTLP_") == Some(key))
                .map(|(_, value)| (*value).to_owned())
        })
    }

    #[test]
    fn only_the_signals_own_endpoint_is_taken_as_it_is() {
        let url =
            |flag, variables| load(flag, variables).unwrap().map(|config| config.url.to_string());
        assert_eq!(url(None, &[]), None);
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
    fn a_bad_setting_is_named_and_not_quoted() {
        for variable in [
            ("HEADERS", "CANARY"),
            ("PROTOCOL", "CANARY"),
            ("TIMEOUT", "CANARY"),
            ("CERTIFICATE", "/CANARY"),
        ] {
            let message = load(Some("https://c"), &[variable]).err().unwrap().to_string();
            assert!(message.contains(variable.0) && !message.contains("CANARY"), "{message}");
        }
    }
}
