//! Gives an SMB helper the login among a request's secrets, where no other user can read it.

use std::{
    fs::File,
    io::{self, Seek, Write},
    process::Command,
};

use mountscope_model::{event::Text, table::split_option};
use rustix::fs::{MemfdFlags, memfd_create};

/// The keys of a credentials file, each with its spellings. `password2` must come before
/// `password`, because a mount.cifs that does not know it reads it as the password.
const KEYS: [(&str, &[&str]); 4] = [
    ("username", &["username", "user"]),
    ("password2", &["password2", "pass2"]),
    ("password", &["password", "passwd", "pass"]),
    ("domain", &["domain", "dom", "workgroup"]),
];

#[derive(Debug, thiserror::Error)]
pub enum LoginError {
    #[error(
        "secret option {0} is not username=, password=, password2= or domain=, which are all that \
         it can take outside its arguments"
    )]
    Unknown(usize),
    #[error("secret option {0} has a line break, which its credentials file cannot hold")]
    LineBreak(usize),
}

pub enum Login<'a> {
    Password(&'a [u8]),
    /// The text of a credentials file.
    File(Vec<u8>),
}

impl<'a> Login<'a> {
    pub fn of(secrets: &'a [Text]) -> Result<Self, LoginError> {
        let mut lines = Vec::new();
        for (secret, number) in secrets.iter().zip(1..) {
            let (name, value) = split_option(secret);
            let is_name = |spelling: &&str| name.eq_ignore_ascii_case(spelling.as_bytes());
            let place = KEYS.iter().position(|(_, spellings)| spellings.iter().any(is_name));
            let (place, value) = place.zip(value).ok_or(LoginError::Unknown(number))?;
            let (key, _) = KEYS[place];
            if key == "password" && secrets.len() == 1 {
                return Ok(Self::Password(value));
            }
            if value.contains(&b'\n') {
                return Err(LoginError::LineBreak(number));
            }
            let value = if key.starts_with("password") { value } else { value.trim_ascii() };
            lines.push((place, [key.as_bytes(), b"=", value, b"\n"].concat()));
        }
        lines.sort_by_key(|(place, _)| *place);
        Ok(Self::File(lines.into_iter().flat_map(|(_, line)| line).collect()))
    }

    /// Puts the login on the helper's stdin. Returns the option that leads the helper there, if it
    /// needs one.
    pub fn hand_to(&self, helper: &mut Command) -> io::Result<Option<&'static [u8]>> {
        let (contents, option) = match self {
            Self::Password(password) => {
                helper.env("PASSWD_FD", "0");
                (*password, None)
            }
            Self::File(text) => (&**text, Some(&b"credentials=/proc/self/fd/0"[..])),
        };
        // Unlike a pipe, this can be read again when the helper retries.
        let mut file = File::from(memfd_create("login", MemfdFlags::CLOEXEC)?);
        file.write_all(contents)?;
        file.rewind()?;
        helper.stdin(file);
        Ok(option)
    }
}
