//! Sorts a request's options into those of the mount and those of its filesystem.

use rustix::mount::MountAttrFlags as Attribute;

use super::Failure;
use crate::{
    event::Text,
    secrets,
    table::{split_option, split_options},
    worker::protocol::Propagation,
};

/// Each attribute, the option that sets it, and the one that takes that back.
pub const SWITCHES: [(Attribute, &str, &str); 6] = [
    (Attribute::MOUNT_ATTR_RDONLY, "ro", "rw"),
    (Attribute::MOUNT_ATTR_NOSUID, "nosuid", "suid"),
    (Attribute::MOUNT_ATTR_NODEV, "nodev", "dev"),
    (Attribute::MOUNT_ATTR_NOEXEC, "noexec", "exec"),
    (Attribute::MOUNT_ATTR_NODIRATIME, "nodiratime", "diratime"),
    (Attribute::MOUNT_ATTR_NOSYMFOLLOW, "nosymfollow", "symfollow"),
];
const ATIMES: [(Attribute, &str); 3] = [
    (Attribute::MOUNT_ATTR_RELATIME, "relatime"),
    (Attribute::MOUNT_ATTR_NOATIME, "noatime"),
    (Attribute::MOUNT_ATTR_STRICTATIME, "strictatime"),
];

#[derive(Debug, Default)]
pub struct Options {
    /// For a bind, whether it is recursive.
    pub bind: Option<bool>,
    pub attributes: u32,
    pub sets_atime: bool,
    pub propagation: Option<Propagation>,
    pub generic: Vec<Text>,
    pub specific: Vec<Text>,
}

impl Options {
    /// As in fstab, a later option overrides an earlier one. No error quotes a value.
    pub fn parse(list: &[Text]) -> Result<Self, Failure> {
        let mut options = Self::default();
        for option in list.iter().flat_map(|item| split_options(item)) {
            let key = split_option(option).0;
            if option.contains(&b'=') && secrets::is_secret_key(key) && !is_credentials_file(option)
            {
                return Err(Failure::malformed(format!(
                    "the option {} is a secret: pass it in secret_options, or by --secret-options-file",
                    Text::copy(key)
                )));
            }
            options.add(option)?;
        }
        Ok(options)
    }

    fn add(&mut self, option: &[u8]) -> Result<(), Failure> {
        let word = str::from_utf8(option).unwrap_or_default();
        if let Some((attribute, on, _)) =
            SWITCHES.iter().find(|(_, on, off)| word == *on || word == *off)
        {
            self.attributes = self.attributes & !attribute.bits()
                | if word == *on { attribute.bits() } else { 0 };
            self.generic.push(Text::copy(option));
        } else if let Some((attribute, _)) = ATIMES.iter().find(|(_, name)| word == *name) {
            self.attributes =
                self.attributes & !Attribute::MOUNT_ATTR__ATIME.bits() | attribute.bits();
            self.sets_atime = true;
            self.generic.push(Text::copy(option));
        } else if let Some(propagation) = propagation(word) {
            self.propagation = Some(propagation);
        } else {
            match word {
                "bind" | "rbind" => self.bind = self.bind.max(Some(word == "rbind")),
                "remount" | "move" | "loop" => {
                    return Err(Failure::malformed(format!("the executor does not do `{word}`")));
                }
                // These speak to mount(8) and to init systems, never to the kernel.
                "defaults" | "auto" | "noauto" | "nofail" | "nouser" | "_netdev" | "atime" => {}
                _ if word.starts_with("x-") => {}
                _ if option.starts_with(b"-") => {
                    return Err(Failure::malformed("an option begins with `-`"));
                }
                _ => self.specific.push(Text::copy(option)),
            }
        }
        Ok(())
    }
}

/// As `credentials=/etc/share.cred` is: the secret is in the file.
fn is_credentials_file(option: &[u8]) -> bool {
    let (key, value) = split_option(option);
    (key == b"credentials" || key.ends_with(b"file"))
        && value.is_some_and(|value| value.starts_with(b"/"))
}

/// Propagation is always set on the whole tree, so `rshared` is `shared`.
pub fn propagation(word: &str) -> Option<Propagation> {
    Some(match word.strip_prefix('r').unwrap_or(word) {
        "private" => Propagation::Private,
        "slave" => Propagation::Slave,
        "shared" => Propagation::Shared,
        "unbindable" => Propagation::Unbindable,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{prop_assert, proptest};

    use super::{Attribute, Options, Text};

    #[test]
    fn a_later_option_overrides_an_earlier_one() {
        let options = Options::parse(&[
            "ro,nosuid,noatime".into(),
            "rw".into(),
            "size=1m,strictatime,defaults".into(),
        ])
        .unwrap();
        assert_eq!(
            options.attributes,
            (Attribute::MOUNT_ATTR_NOSUID | Attribute::MOUNT_ATTR_STRICTATIME).bits()
        );
        assert_eq!(options.specific, [Text::from("size=1m")]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_password_among_the_options_is_refused_and_not_quoted(before in "(ro,|bind,|a=b,|,){0,3}", password in r#"(CANARY|,|=|"){1,6}"#) {
            let result = Options::parse(&[format!("{before}password={password}").into()]);
            prop_assert!(result.is_err_and(|failure| !failure.error.message.contains("CANARY")));
        }
    }
}
