//! Parses a request's query string. Values are bytes, because a path need not be UTF-8. After
//! percent-decoding, the escapes that events use for such bytes are undone, so a client can send
//! back a path just as an event printed it.

use std::time::Duration;

use axum::extract::Request;
use mountscope_model::{
    event::{Text, Time, unescape},
    requests::WorkloadName,
    table::path,
};
use percent_encoding::percent_decode_str;

use super::ApiError;

#[derive(Clone)]
pub struct Query(Vec<(String, Text)>);

impl Query {
    /// Parses a request's query, which its handler can then take as an `Extension`.
    pub fn attach(mut request: Request, known: &[&str]) -> Result<Request, ApiError> {
        let query = Self::parse(request.uri().query(), known)?;
        request.extensions_mut().insert(query);
        Ok(request)
    }

    /// Parses `query`, and refuses any parameter that is not in `known`. If a misspelled name were
    /// ignored, the client would get the answer to a question that it did not mean to ask.
    fn parse(query: Option<&str>, known: &[&str]) -> Result<Self, ApiError> {
        let decode = |text: &str| {
            Text::copy(&unescape(&percent_decode_str(&text.replace('+', " ")).collect::<Vec<u8>>()))
        };
        let parameter = |pair: &str| {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            if !known.contains(&name) {
                return Err(ApiError::malformed(format!(
                    "unknown parameter `{}`: this route takes {}",
                    decode(name),
                    if known.is_empty() { "none".to_owned() } else { known.join(", ") }
                )));
            }
            Ok((name.to_owned(), decode(value)))
        };
        query
            .unwrap_or_default()
            .split('&')
            .filter(|pair| !pair.is_empty())
            .map(parameter)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &Text> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn one(&self, name: &str) -> Result<Option<&Text>, ApiError> {
        let mut values = self.all(name);
        match (values.next(), values.next()) {
            (value, None) => Ok(value),
            _ => Err(ApiError::malformed(format!("the parameter `{name}` is given twice"))),
        }
    }

    pub fn path(&self, name: &str) -> Result<Option<Text>, ApiError> {
        Ok(self.one(name)?.map(|value| path::normalize(value)).transpose()?)
    }

    pub fn required_path(&self, name: &str) -> Result<Text, ApiError> {
        self.path(name)?
            .ok_or_else(|| ApiError::malformed(format!("the parameter `{name}` is missing")))
    }

    /// The pod or the claim that the request is about, if it names one.
    pub fn workload(&self) -> Result<Option<WorkloadName>, ApiError> {
        match (self.one("pod")?.cloned(), self.one("pvc")?.cloned()) {
            (Some(_), Some(_)) => Err(ApiError::malformed("give `pod` or `pvc`, not both")),
            (pod, claim) => Ok(pod.map(WorkloadName::Pod).or(claim.map(WorkloadName::Claim))),
        }
    }

    pub fn choice<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, ApiError> {
        let Some(value) = self.one(name)? else { return Ok(None) };
        let chosen =
            choices.iter().find(|(word, _)| word.as_bytes() == &**value).map(|(_, choice)| *choice);
        let words = || choices.iter().map(|(word, _)| *word).collect::<Vec<_>>().join(", ");
        chosen.map(Some).ok_or_else(|| {
            ApiError::malformed(format!("`{name}` is \"{value}\", but must be one of {}", words()))
        })
    }

    pub fn timeout(&self) -> Result<Option<Duration>, ApiError> {
        self.duration("timeout", mountscope_model::units::parse_timeout)
    }

    pub fn duration(
        &self,
        name: &str,
        parse: fn(&str) -> Result<Duration, &'static str>,
    ) -> Result<Option<Duration>, ApiError> {
        let parse = |value: &Text| {
            parse(&value.to_string())
                .map_err(|advice| ApiError::malformed(format!("`{name}` is \"{value}\": {advice}")))
        };
        self.one(name)?.map(parse).transpose()
    }

    /// A time in RFC 3339, or a duration, which counts back from now.
    pub fn past_time(&self, name: &str) -> Result<Option<Time>, ApiError> {
        let parse = |value: &Text| {
            let text = value.to_string();
            let ago = mountscope_model::units::parse_duration(&text);
            ago.map(|ago| Time::now().before(ago)).or_else(|_| text.parse()).map_err(|_| {
                ApiError::malformed(format!(
                    "`{name}` is \"{value}\": write a duration of less than a year, such as 90s, \
                     or a time such as 2026-03-01T19:00:00Z"
                ))
            })
        };
        self.one(name)?.map(parse).transpose()
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        self.choice(name, &[("true", true), ("false", false)])
    }
}
