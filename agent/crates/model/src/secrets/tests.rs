//! No secret is shown, and what is harmless stays readable.

use proptest::{
    prelude::{prop_assert, prop_assert_eq, proptest},
    sample::select,
};

use super::{
    check_secret_options, has_credential, lines_of_file, mask_host, mask_mount, mask_source,
    safe_options, scrub,
};
use crate::{
    event::Text,
    table::{Mount, mountinfo, split_option},
};

/// In each of these, `{}` stands for the secret.
const SECRET_SOURCES: &[&str] = &[
    "s3fs#KEY:{}:bucket",
    "KEY:{}:bucket",
    "KEY:{}:bucket:/dir",
    "AKIAIOSFODNN7EXAMPLE:{}",
    "me@example.com:/{}@host",
    "me.too:/{}@host",
    "3d.team:/{}@host",
    "me:{}@host:/dir",
    "me%{}@host",
    "curlftpfs#ftp://me:{}@host/",
    "https://me:{}@host:8443/x?region=eu",
    "https://host/x?t={}",
    "https://me:pw@host:8443/x?v=1&t={}",
    "https://host/x;t={}",
    "//me%{}@server/share",
    "//domain;me:{}@server/share",
    ":sftp,key_pem={}:dir",
    ":storj,access_grant={}:b",
    "remote,anything={}:dir",
    "host:/export,anything={}",
    "Endpoint=a;Shared={}",
    "UUID=1,anything={}",
    r#"{"anything":"{}"}"#,
    "{}==",
];
const SECRET: &str = "[/+]{0,2}CANARY(CANARY|[/+=@:,;%#?& 7]){0,4}CANARY={0,2}";
const TYPES: &[&str] = &["", "tmpfs", "fuse", "fuse.rclone", "fuse.s3fs", "cifs"];

fn masked(source: &str, fstype: &str) -> String {
    String::from_utf8(mask_source(source.as_bytes(), fstype.as_bytes()).into_owned()).unwrap()
}

#[test]
fn a_source_is_shown_up_to_where_a_secret_could_begin() {
    for (source, shown) in [
        ("s3fs#KEY:SECRET:bucket", "s3fs#KEY:***"),
        ("s3://KEY:SECRET/bucket", "s3://KEY:***"),
        ("s3://KEY:/SEC/RET/bucket", "s3://KEY:***"),
        ("s3://AKIAIOSFODNN7EXAMPLE:12/SECRET/bucket", "s3://AKIAIOSFODNN7EXAMPLE:***"),
        ("me@example.com:/SECRET@host", "me@example.com:***"),
        (":sftp,key_pem=SECRET:dir", ":sftp,***"),
        ("https://me:p@ss/w@dav.example/x", "https://me:***@dav.example/x"),
        ("//me%pw@server/share", "//me%***@server/share"),
        ("u:SECRET://x@host", "u:***"),
        ("davfs#https://me:pw@host", "davfs#https://me:***@host"),
        ("https://0123456789abcdefghijk@host/x", "https://***@host/x"),
        ("https://host/x?X-Amz-Signature=SECRET", "https://host/x?***"),
    ] {
        assert_eq!(masked(source, "fuse"), shown);
    }
    assert_eq!(masked("me@example.com:/SECRET@host", "fuse.sshfs"), "me@example.com:***");
    assert_eq!(mask_host(b"KEY:SECRET"), b"***");
    assert_eq!(mask_host(b"fe80::1%eth0"), b"fe80::1%eth0");
}

#[test]
fn ordinary_sources_stay_as_they_are() {
    let sources = r"systemd-1 s3fs#bucket /dev/disk/a:b@c bindfs#/a:b //server/share C:\ a?b%c
        me@host:/home me@host:dir me@host: me@corp.example@host:/x CORP\me@host:/x me@[::1]:dir
        sshfs#me@host:/x host:/export host:/büro [::1]:/a [fe80::1%eth0]:/a@b nas:/vol/a@snap
        10.0.0.1:6789,10.0.0.2:6789:/a@b [::1]:6789,[::2]:6789:/ mon1,mon2:/ :/ :/volumes/a
        admin@fsid.cephfs=/ admin@.cephfs=/dir 10.0.0.1@tcp:/fs a@tcp0,b@o2ib:c@o2ib1:/fs/sub
        pool/fs@snap pool/fs@autosnap_2024-01-01_00:00:00_daily UUID=0a-1b LABEL=host:0
        remote:bucket/dir remote{AbC-1}: :s3:bucket JuiceFS:name mfs#master:9421 filer:8888:/a
        https://dav.example:8443/a%20b https://me@host/x?region=eu file:///a tcp://host:3334/fs
        https://dav.example/files/me@example.com/ //server:445/share //server/share/@GMT-1
        //me@server/share NASSERVERPRODUCTION1:/a BACKUPSTORAGE2024:b http://[::1]:80/";
    for source in sources.split_whitespace().chain(["", "my drive:My Files"]) {
        assert_eq!(masked(source, "tmpfs"), source);
    }
    for (source, fstype) in [("NAS:/a@b/year=1/10:00", "nfs4"), ("1:2:3", "fuse.mergerfs")] {
        assert_eq!(masked(source, fstype), source);
    }
}

#[test]
fn only_a_certain_credential_counts_as_one() {
    let certain = "me:pw@host me:/pw@host //me%pw@server/share https://me:pw@host/x
        https://0123456789abcdefghijk@host/x https://host/x?t=0123456789abcdef s3fs#KEY:SECRET:b
        AKIAIOSFODNN7EXAMPLE:SECRET:b s3://KEY:SECRET/b :storj,access_grant=x:b a,password=x";
    for source in certain.split_whitespace() {
        assert!(has_credential(source.as_bytes(), "fuse"), "{source}");
    }
    let harmless = "a:b:c id=7 :sftp,host=a,user=me@example.com:dir remote:bucket/year=1
        me@host:/home/me@example.com https://host/x?a=b https://dav.example:8443/me@example.com
        https://host/a:b s3fs#bucket:/a:b zk://a:1,b:2/x";
    for source in harmless.split_whitespace() {
        assert!(!has_credential(source.as_bytes(), "fuse"), "{source}");
    }
}

#[test]
fn output_loses_known_secrets_and_anything_that_looks_like_one() {
    let output = b"bad value 'xyz'\n\nat https://me:pw@host ('K:S:b') \x1b[0m token=a b\n";
    assert_eq!(
        scrub(output, b"", &["k=q,xyz".into()]),
        "bad value '***'; at https://me:***@host ('K:***') \\033[0m token=***"
    );
}

#[test]
fn an_ordinary_message_stays_as_it_is() {
    for message in [
        "mount.nfs: trying 'vers=4.2,addr=10.0.0.1' for nas:/export: Connection refused",
        r#"time="2024-01-01T10:00:00Z" level=error msg="dial tcp 10.0.0.1:443: timeout""#,
        "tmpfs: Unknown parameter 'password'",
    ] {
        assert_eq!(scrub(message.as_bytes(), b"nas:/export", &["password=e".into()]), message);
    }
}

#[test]
fn a_secrets_file_as_people_save_it_reads_like_a_clean_one() {
    let read = |file: &[u8]| check_secret_options(&lines_of_file(file));
    let clean = "user=me\npassword=a, b= \n";
    let expected = Ok(["user=me", "password=a, b= "].map(Text::from).to_vec());
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        clean.into(),
        utf16,
        format!("\u{feff}# a\r\n\r\n; b\r\n{}\x1a", clean.replace('\n', "\r\n")).into_bytes(),
        "  user = me\n\u{feff}password\t=\ta, b= ".into(),
    ] {
        assert_eq!(read(&file), expected, "{:?}", Text::copy(&file));
    }
    assert_eq!(read(b"password= a"), Ok(vec!["password= a".into()]));
    for key in ["AQBc2VjcmV0IGtleQ==", "AQBc2VjcmV0IGtleXM=", "=a"] {
        assert!(read(key.as_bytes()).is_err(), "{key}");
    }
}

proptest! {
    #![proptest_config(mountscope_testing::seeded())]

    #[test]
    fn a_secret_in_a_source_is_never_shown(
        form in select(SECRET_SOURCES),
        secret in SECRET,
        fstype in select(TYPES),
    ) {
        // A source that is a path is shown, and a key in base64 has no other punctuation.
        let base64 = || format!("A{}", secret.replace(|mark| "=@:,;%#?& ".contains(mark), ""));
        let source = form.replace("{}", &if form == "{}==" { base64() } else { secret.clone() });
        let printed = Some(mountinfo::printed_name(source.as_bytes()));
        let mount = mask_mount(Mount { source: printed, fstype: fstype.into(), ..Mount::default() });
        let message = format!("cannot reach '{source}': bad key {secret}");
        let message = if form == "{}==" { source.clone() } else { message };
        let outputs =
            (masked(&source, fstype), mount.source, scrub(message.as_bytes(), source.as_bytes(), &[]));
        prop_assert!(!format!("{outputs:?}").contains("CANARY"), "{source}: {outputs:?}");
    }

    #[test]
    fn masking_a_source_again_changes_nothing(
        source in r"(https://|x://|//|a#|:|UUID=)?(a|B|1|é|a\.b|tcp|\[::1\]|\*\*\*|[:@=/,%?#&]){0,9}",
        fstype in select(&["", "nfs"][..]),
    ) {
        let once = masked(&source, fstype);
        prop_assert_eq!(masked(&once, fstype), once);
    }

    #[test]
    fn no_part_of_a_secrets_file_is_shown(
        lines in "((password=|password = |size=|CANARY=|)CANARY(CANARY|[/+=@:, \"]){0,4}={0,2}\r?\n){1,3}",
    ) {
        let output = match check_secret_options(&lines_of_file(lines.as_bytes())) {
            Err(error) => error.to_string(),
            Ok(secrets) => {
                let complaint = |secret: &Text| {
                    let (name, value) = split_option(secret);
                    let words = [b"no '", name, b"' with ", value.unwrap_or_default()];
                    scrub(&words.concat(), b"", &secrets)
                };
                secrets.iter().map(complaint).collect()
            }
        };
        prop_assert!(!output.contains("CANARY"), "{output}");
    }

    #[test]
    fn a_secret_among_a_callers_options_is_never_shown(
        name in "password|key_pem|anything|size|sec",
        secret in SECRET,
    ) {
        let (shown, _) = safe_options(format!("ro,{name}={secret},vers=3").as_bytes());
        prop_assert!(!format!("{shown:?}").contains("CANARY"), "{shown:?}");
    }
}
