//! Reads the options of a mount request, as they are written in fstab or in a PersistentVolume.
//!
//! `known` is the table that says what each option means. No I/O happens here.

mod bind;
mod filesystems;
mod flags;
mod known;
mod layers;
#[cfg(target_os = "linux")]
mod syscalls;

pub use bind::check_ignored_by_bind;
pub use flags::{Flags, Propagation, Switches};
pub use layers::{Layer, LayerKind, take_layers};

use self::known::Meaning;
use crate::{
    event::Text,
    secrets,
    table::{path, split_option},
};

/// Why a list of options was refused. No message quotes an option's value, because that could be a
/// secret.
#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum OptionError {
    #[error("the option {0} is a secret: pass it in secret_options, or by --secret-options-file")]
    Secret(Text),
    #[error("the executor does not support the option {0}")]
    Unsupported(Text),
    #[error("the option {0} begins with `-`, and a helper could take it for a flag")]
    Dash(Text),
    #[error("the option {0} has a quote that is never closed")]
    OpenQuote(Text),
    #[error("an option begins with `=`, so it has no name")]
    Nameless,
    #[error("the value of the option {0} must be {1}")]
    Value(Text, &'static str),
    #[error(
        "neither mount(8) nor a known filesystem has the option {name} as it is written, and a bind \
         would ignore it: {}",
        likely.map_or("leave it out".to_owned(), |likely| format!("did you mean {likely}?"))
    )]
    Unknown { name: Text, likely: Option<&'static str> },
}

impl OptionError {
    /// The message for the options of a PersistentVolume, which have no other way to pass a secret.
    pub fn for_volume(&self) -> String {
        match self {
            Self::Secret(name) => format!("the option {name} is a secret, and NFS takes none"),
            other => other.to_string(),
        }
    }
}

/// A request's options, sorted by who acts on them: the executor, a helper or the filesystem.
#[derive(Debug, Default)]
pub struct Options {
    pub flags: Switches,
    /// `Some(false)` for `bind`, `Some(true)` for `rbind`, and `None` if neither was given.
    pub bind: Option<bool>,
    pub remount: bool,
    /// Whether a flag was written in the form `ro=recursive`, which extends a remount to the mounts
    /// below the target.
    pub covers_tree: bool,
    pub propagation: Option<Propagation>,
    pub through_loop: bool,
    pub directory_mode: Option<u32>,
    pub subdirectory: Option<Text>,
    /// The options that only a helper gets.
    pub for_helper: Vec<Text>,
    /// The options that the filesystem itself gets.
    pub for_filesystem: Vec<Text>,
}

impl Options {
    /// Parses a request's options. Each item of `list` may hold several, separated by commas. As in
    /// fstab, a later option overrides an earlier one.
    pub fn parse(list: &[Text]) -> Result<Self, OptionError> {
        let mut options = Self::default();
        for option in list.iter().flat_map(|item| split_unescaped(item, b',')) {
            // Lists that people edit by hand have spaces after commas, and line ends.
            match option.trim_ascii() {
                b"" => {}
                option => options.add(option)?,
            }
        }
        Ok(options)
    }

    fn add(&mut self, option: &[u8]) -> Result<(), OptionError> {
        let (key, value) = split_option(option);
        let name = || Text::copy(key);
        let meaning = known::meaning_of(option);
        // An ignored option is never passed on or printed, so it cannot leak a secret even if its
        // name looks like one, as `x-systemd.key` does.
        let is_used = meaning != Some(Meaning::Ignored);
        if is_used && value.is_some_and(|value| is_secret(key, value)) {
            return Err(OptionError::Secret(name()));
        }
        if option.iter().filter(|byte| **byte == b'"').count() % 2 == 1 {
            return Err(OptionError::OpenQuote(name()));
        }
        let value = unquoted(value.unwrap_or_default());
        match meaning {
            Some(Meaning::Set(flags)) => self.flags.turn_on(flags),
            Some(Meaning::Clear(flags)) => self.flags.turn_off(flags),
            Some(Meaning::SetInTree(flags)) => {
                self.flags.turn_on(flags);
                self.covers_tree = true;
            }
            Some(Meaning::Implies(flags)) => {
                self.flags.turn_on(flags);
                self.for_helper.push(Text::copy(option));
            }
            Some(Meaning::Bind { recursive }) => self.bind = self.bind.max(Some(recursive)),
            Some(Meaning::Remount) => self.remount = true,
            Some(Meaning::Propagate(propagation)) => self.propagation = Some(propagation),
            Some(Meaning::Loop) => self.through_loop = true,
            Some(Meaning::DirectoryMode) => {
                let invalid = || OptionError::Value(name(), "a mode in octal, such as 0750");
                self.directory_mode = Some(octal_mode(value).ok_or_else(invalid)?);
            }
            Some(Meaning::Subdirectory) => {
                let inside = path::normalize(&[b"/", value].concat());
                let invalid = |_| OptionError::Value(name(), "a path without `..`");
                self.subdirectory = Some(inside.map_err(invalid)?).filter(|path| **path != *b"/");
            }
            Some(Meaning::ForHelper) => self.for_helper.push(Text::copy(option)),
            Some(Meaning::Ignored) => {}
            Some(Meaning::Unsupported) => return Err(OptionError::Unsupported(name())),
            None if key.is_empty() => return Err(OptionError::Nameless),
            None if key.starts_with(b"-") => return Err(OptionError::Dash(name())),
            None => self.add_for_filesystem(option),
        }
        Ok(())
    }

    fn add_for_filesystem(&mut self, option: &[u8]) {
        match self.for_filesystem.last_mut() {
            // tmpfs writes a list of memory nodes with bare commas, as in `mpol=bind:0,2-3`.
            Some(last) if last.starts_with(b"mpol=") && option[0].is_ascii_digit() => {
                *last = [last, &b","[..], option].concat().into();
            }
            _ => self.for_filesystem.push(Text::copy(option)),
        }
    }
}

/// Parses the name of a propagation type, such as `private` or `rshared`.
pub fn propagation_named(word: &str) -> Option<Propagation> {
    match known::meaning_of(word.as_bytes())? {
        Meaning::Propagate(propagation) => Some(propagation),
        _ => None,
    }
}

/// The value of the last of `options` that has this key, without its quotes.
pub fn value_of<'a>(options: &'a [Text], key: &str) -> Option<&'a [u8]> {
    let mut pairs = options.iter().map(|option| split_option(option));
    pairs.rfind(|(name, _)| *name == key.as_bytes())?.1.map(unquoted)
}

/// Strips the double quotes around a value. They are there only to protect its commas, as in
/// SELinux's `context="a:c1,c2"`.
pub fn unquoted(value: &[u8]) -> &[u8] {
    value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(value)
}

/// Reads a number with an optional binary unit, such as `64m` or `1GiB`. As for the kernel, a number
/// that begins with `0x` is hexadecimal, and any other that begins with `0` is octal.
pub fn size_in(text: &[u8]) -> Option<u64> {
    let text = str::from_utf8(text).ok()?;
    let (radix, text) = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(rest) => (16, rest),
        None => (if text.starts_with('0') { 8 } else { 10 }, text),
    };
    let (digits, unit) = text
        .split_at(text.find(|character: char| !character.is_digit(radix)).unwrap_or(text.len()));
    let units = ["", "k", "m", "g", "t", "p", "e"];
    let power =
        units.iter().position(|known| known.eq_ignore_ascii_case(unit.trim_end_matches("iB")))?;
    u64::from_str_radix(digits, radix).ok()?.checked_mul(1 << (10 * power))
}

/// Splits at each `separator` that is neither in double quotes nor after a backslash.
fn split_unescaped(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    list.split(move |byte| {
        let was_escaped = is_escaped;
        is_escaped = *byte == b'\\' && !was_escaped;
        is_quoted ^= *byte == b'"';
        *byte == separator && !is_quoted && !was_escaped
    })
}

/// Whether an option holds a secret. `credentials=/etc/share.cred` does not, since the secret is in
/// the file that it names.
fn is_secret(key: &[u8], value: &[u8]) -> bool {
    let names_a_file = (key == b"credentials" || key.ends_with(b"file")) && value.starts_with(b"/");
    // A backslash before a comma would otherwise hide the next option from this check.
    let mut after_escaped_commas = value.split(|byte| *byte == b',').skip(1).map(split_option);
    secrets::is_secret_key(key) && !names_a_file
        || after_escaped_commas.any(|(key, value)| value.is_some() && secrets::is_secret_key(key))
}

fn octal_mode(text: &[u8]) -> Option<u32> {
    u32::from_str_radix(str::from_utf8(text).ok()?, 8).ok().filter(|mode| *mode <= 0o7777)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{prop_assert, proptest};

    use super::{Flags, Options, Text};

    #[test]
    fn a_later_option_overrides_an_earlier_one() {
        let list = ["ro,user,noatime", "rw, exec\r\n", "size=1m,atime,defaults"].map(Text::from);
        let options = Options::parse(&list).unwrap();
        assert_eq!(options.flags.on, Flags::NOSUID | Flags::NODEV);
        assert!(options.flags.insists_on_writing());
        assert_eq!(options.for_filesystem, [Text::from("size=1m")]);
    }

    #[test]
    fn a_comma_that_is_quoted_escaped_or_in_a_list_of_nodes_ends_no_option() {
        let whole = [r#"context="a:c1,c2""#, r"lowerdir=/a\,b", "mpol=bind:0,2-3", r"path=\\"];
        let options = Options::parse(&[(whole.join(",") + ",ro").into()]).unwrap();
        assert_eq!(options.for_filesystem, whole.map(Text::from));
        assert!(options.flags.asks_for_read_only());
    }

    proptest! {
        #![proptest_config(mountscope_testing::seeded())]

        #[test]
        fn a_password_among_the_options_is_refused_and_not_quoted(
            before in r"(ro,|bind,|a=b,|a=b\\,|,){0,3}",
            password in r#"(CANARY|,|=|"){1,6}"#,
        ) {
            let result = Options::parse(&[format!("{before}password={password}").into()]);
            prop_assert!(result.is_err_and(|error| !error.to_string().contains("CANARY")));
        }
    }
}
