//! Masks a mount as mountinfo prints it.

use std::borrow::Cow;

use super::{MASK, is_secret_key, mask_source};
use crate::{
    event::{Text, unescape},
    table::{Mount, mountinfo, split_option, split_options},
};

pub fn mask_mount(mut mount: Mount) -> Mount {
    if let Some(printed) = &mount.source
        && let Cow::Owned(masked) = mask_source(&unescape(printed), &mount.fstype)
    {
        mount.source = Some(mountinfo::printed_name(&masked));
    }
    mount.super_options = mount.super_options.map(mask_printed_options);
    mount
}

/// Masks the values of secret keys in the options that mountinfo shows. No allow-list is needed
/// here, because a filesystem escapes the commas in a value, so no part of a password can look like
/// an option of its own.
fn mask_printed_options(options: Text) -> Text {
    // A stray quote in one value joins the options after it to that one, so look past commas.
    fn secret_start(option: &[u8]) -> Option<usize> {
        let mut start = 0;
        option.split(|byte| *byte == b',').find_map(|piece| {
            let (key, value) = split_option(piece);
            let value_start = start + key.len() + 1;
            start += piece.len() + 1;
            (value? != b"<hidden>" && is_secret_key(key)).then_some(value_start)
        })
    }
    if !split_options(&options).any(|option| secret_start(option).is_some()) {
        return options;
    }
    let mask = |option: &[u8]| {
        secret_start(option)
            .map_or_else(|| option.to_vec(), |start| [&option[..start], MASK.as_bytes()].concat())
    };
    split_options(&options).map(mask).collect::<Vec<_>>().join(&b',').into()
}

#[cfg(test)]
mod tests {
    use super::mask_printed_options;

    #[test]
    fn printed_options_are_masked_by_key() {
        assert_eq!(
            mask_printed_options("rw,secret=<hidden>,password=a\\054b,passthrough=1".into()),
            "rw,secret=<hidden>,password=***,passthrough=1".into()
        );
    }

    #[test]
    fn a_stray_quote_does_not_shield_a_printed_password() {
        assert_eq!(
            mask_printed_options("rw,user=o\"neil,password=a".into()),
            "rw,user=o\"neil,password=***".into()
        );
    }
}
