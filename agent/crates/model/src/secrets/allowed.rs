//! The allow-list for a caller's options.
//!
//! Hiding by key is not enough: in `password=a,b` the second half of the password looks like an
//! option of its own. So an option is shown only if both its key and its value's shape are known.

use crate::{
    event::Text,
    table::{split_option, split_options},
};

/// The options that have no value.
const FLAGS: &str = "\
    ac acl allow_other async atime auto barrier bg bind dax default_permissions defaults \
    delalloc dev diratime dirsync discard exec fg fsc grpquota hard inode32 inode64 intr \
    lazytime lock memory_recursiveprot newinstance noac noacl noatime nobarrier nocto nodelalloc \
    nodev nodiratime nodiscard noexec nofail noload nolock norecovery noresvport nosharecache \
    nosuid noswap nosymfollow nouuid nsdelegate prjquota quota rbind relatime remount resvport \
    ro rw seclabel sharecache soft softerr strictatime suid sync tcp udp user_xattr userxattr \
    usrquota volatile";

/// Keys whose value is a number, perhaps with a unit, a version or an address.
const NUMBERS: &str = "\
    acdirmax acdirmin acregmax acregmin actimeo addr barrier blksize clientaddr commit dir_mode \
    dmask fd file_mode fmask gid group_id hidepid max_read minorversion mode mountport mountvers \
    msize nconnect nfsvers nr_blocks nr_inodes pagesize port ptmxmode retrans retry rootmode \
    rsize size stripe subvolid timeo uid umask user_id vers wsize";

/// Keys whose value is one of [`CHOICES`].
const CHOICE_KEYS: &str = "\
    cache compress data dax errors hidepid huge index local_lock lookupcache metacopy mountproto \
    proto redirect_dir sec subset trans uuid xino xprtsec";

const CHOICES: &str = "\
    advise all always auto continue fd flock follow inode invisible journal krb5 krb5i krb5p \
    loose lzo mtls never noaccess nofollow none ntlmssp null off on ordered panic pid pos \
    positive posix rdma remount-ro strict sys tcp tcp6 tls udp virtio within_size writeback zlib \
    zstd";

/// Keys whose value is free text. Such an option is not shown after a hidden value, because it
/// could be the rest of a password that has a comma in it.
const FREE_TEXT: &str = "\
    addr clientaddr context datadir+ defcontext fscontext lowerdir lowerdir+ rootcontext subtype \
    subvol upperdir workdir";

/// The keys under which filesystems take a login.
const LOGIN_KEYS: &str = "\
    dom domain key name pass pass2 passwd password password2 secret user username workgroup";

/// Whether this is the name of an option, and so is not itself a secret.
pub fn is_known_name(name: &[u8]) -> bool {
    let lists = [FLAGS, NUMBERS, CHOICE_KEYS, FREE_TEXT, LOGIN_KEYS];
    lists.iter().flat_map(|list| list.split(' ')).any(|known| known.as_bytes() == name)
}

/// Splits a comma-separated list of options. Returns those that may be shown, and the number of
/// those that may not.
pub fn safe_options(data: &[u8]) -> (Vec<Text>, u32) {
    let mut shown = Vec::new();
    let mut hidden = 0;
    let mut after_hidden_value = false;
    for option in split_options(data) {
        if is_safe(option, !after_hidden_value) {
            shown.push(Text::copy(option));
        } else {
            hidden += 1;
            after_hidden_value |= option.contains(&b'=');
        }
    }
    (shown, hidden)
}

/// Whether an option that was passed on its own may be shown.
pub fn is_safe_option(option: &[u8]) -> bool {
    is_safe(option, true)
}

fn is_safe(option: &[u8], allow_free_text: bool) -> bool {
    let is_in = |list: &str, word: &[u8]| list.split(' ').any(|known| known.as_bytes() == word);
    match split_option(option) {
        (flag, None) => is_in(FLAGS, flag),
        (key, Some(value)) => {
            is_in(NUMBERS, key) && is_number(value)
                || is_in(CHOICE_KEYS, key) && is_in(CHOICES, value)
                || is_in(FREE_TEXT, key) && allow_free_text && !hides_an_option(value)
        }
    }
}

/// Whether a value seems to have swallowed a further `key=value`, which could be a secret. That
/// happens when an unmatched quote keeps the commas after it from ending the value.
fn hides_an_option(value: &[u8]) -> bool {
    value.iter().skip_while(|byte| **byte != b',').any(|byte| *byte == b'=')
}

fn is_number(value: &[u8]) -> bool {
    let digits = match value {
        [digits @ .., unit] if b"kKmMgGtT%".contains(unit) => digits,
        digits => digits,
    };
    (1..=20).contains(&digits.len())
        && digits.iter().all(|byte| byte.is_ascii_digit() || *byte == b'.')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::{prop_assert, proptest};

    use super::{Text, safe_options};

    #[test]
    fn known_options_are_shown_and_the_rest_counted() {
        let shown = ["lowerdir=/a:/b", "vers=4.2", "sec=sys", "hard"].map(Text::from).to_vec();
        let options =
            b"lowerdir=/a:/b,password=my,CANARY,vers=4.2,size=CANARY,sec=sys,upperdir=/CANARY,hard";
        assert_eq!(safe_options(options), (shown, 4));
    }

    proptest! {
        #![proptest_config(mountscope_testing::seeded())]

        #[test]
        fn no_part_of_a_password_is_shown(
            before in r#"(ro,|context="a,|lowerdir=/a,){0,2}"#,
            password in r#"(CANARY|,|=|"|size|lowerdir|sec|1){1,12}"#,
        ) {
            let (shown, _) = safe_options(format!("{before}password={password}").as_bytes());
            prop_assert!(!format!("{shown:?}").contains("CANARY"), "{shown:?}");
        }
    }
}
