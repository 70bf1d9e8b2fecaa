//! The bearer token, which we send ourselves. kube would keep an old one for a minute, and panics on one that ends
//! in a newline.

use std::fs;

use hyper::header::HeaderValue;
use kube::config::AuthInfo;
use secrecy::{ExposeSecret, SecretString};

use crate::error::ApiServerError;

#[derive(Clone)]
pub enum Token {
    Fixed(SecretString),
    /// The file is read for each request.
    InFile(String),
}

impl Token {
    pub fn take_from(user: &mut AuthInfo) -> Option<Self> {
        let fixed = user.token.take().map(Self::Fixed);
        user.token_file.take().map(Self::InFile).or(fixed)
    }

    pub fn header(self) -> Result<HeaderValue, ApiServerError> {
        let text = match self {
            Self::Fixed(token) => token.expose_secret().to_owned(),
            Self::InFile(file) => {
                fs::read_to_string(&file).map_err(|error| ApiServerError::TokenFile(file, error))?
            }
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        if token.is_empty() {
            return Err(ApiServerError::EmptyToken);
        }
        let mut header = HeaderValue::try_from(format!("Bearer {token}"))
            .map_err(|_| ApiServerError::NotAToken)?;
        header.set_sensitive(true);
        Ok(header)
    }
}
