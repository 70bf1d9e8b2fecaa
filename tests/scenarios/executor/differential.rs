//! Mounts once with mount(8) and once with the executor, and compares the kernel's lines.
//!
//! The options are those of the manual pages of mount(8) and tmpfs(5), and of overlayfs.

use std::{collections::BTreeSet, fs, process::Command};

use mountscope_tests::{disk::Disk, host, mounts, run};
use serde_json::{Value, json};

use super::rig::{Rig, bind, count_at, from, refusal, remount, tmpfs, with};

/// Those that mount(8) lists as independent of the filesystem, alone and where they interact.
const GENERIC: &str = "\
    async atime noatime auto noauto defaults dev nodev diratime nodiratime dirsync exec noexec group \
    iversion noiversion mand nomand _netdev nofail relatime norelatime strictatime nostrictatime \
    lazytime nolazytime suid nosuid silent loud owner ro rw sync user nouser users nosymfollow \
    comment=x x-systemd.automount x-systemd.requires=a.service X-custom X-mount.mkdir \
    X-mount.mkdir=0700 nousers noowner nogroup user=someone helper=x uhelper=x \
    private shared unbindable rprivate rshared runbindable \
    noatime,atime atime,noatime noatime,relatime relatime,noatime strictatime,noatime \
    noatime,strictatime strictatime,nostrictatime noatime,norelatime relatime,norelatime \
    user,exec exec,user user,nouser users,suid,dev owner,dev group,suid ro,defaults ro,rw rw,ro \
    sync,async lazytime,nolazytime nosymfollow,symfollow ,,ro,, \
    context=\"system_u:object_r:tmp_t:s0:c1,c2\" fscontext=a:b:c defcontext=a:b:c rootcontext=a:b:c \
    nonsense nonsense=1";

const TMPFS: &str = "\
    size=1m size=10% size=0 size=4097 size=1G size=big nr_blocks=100 nr_inodes=1k mode=750 mode=1777 \
    mode=9 uid=1 gid=2 uid=nobody gid=nogroup uid=nobody,gid=nogroup,mode=0700 uid=useruid \
    huge=never huge=always huge=within_size huge=advise huge=deny mpol=default mpol=prefer:0 \
    mpol=bind:0 mpol=bind:0,0 mpol=interleave mpol=interleave:0-0,0,size=1m mpol=local inode32 \
    inode64 noswap size=1m,size=2m \
    size=0x100000 size=010000 size=1m,nr_blocks=10 nr_blocks=10,size=1m size=50%";

const OVERLAY: &str = "\
    defaults ro userxattr redirect_dir=on redirect_dir=off redirect_dir=follow redirect_dir=nofollow \
    index=on index=off uuid=off nfs_export=on nfs_export=off xino=on xino=off xino=auto metacopy=on \
    metacopy=off volatile default_permissions nosuid,noatime index=maybe";

/// Starting mount(8) takes a good part of a second under emulation, so a guest takes a sample.
fn cases(list: &str) -> impl Iterator<Item = &str> {
    list.split(' ').step_by(if host::is_guest() { 6 } else { 1 })
}

/// A mount's line without what differs between any two mounts: its numbers and its target.
pub fn line_at(target: &str) -> Option<String> {
    let line = mounts::lines_at(target).pop()?;
    let fields = line.split(' ').enumerate().filter(|(index, _)| !matches!(index, 0..=2 | 4));
    let fields =
        fields.map(|(_, field)| if field.starts_with("shared:") { "shared" } else { field });
    let line = fields.collect::<Vec<_>>().join(" ");
    if !line.contains(" - overlay ") {
        return Some(line);
    }
    // The executor passes layers by handle, so that they cannot be swapped, and the kernel prints
    // those in another form. The files that the overlay shows stand in for them.
    let is_layer = |option: &&str| {
        ["lowerdir", "datadir", "upperdir", "workdir"].iter().any(|key| option.starts_with(key))
    };
    let files: BTreeSet<_> =
        fs::read_dir(target).unwrap().map(|file| file.unwrap().file_name()).collect();
    Some(format!(
        "{} {files:?}",
        line.split(',').filter(|option| !is_layer(option)).collect::<Vec<_>>().join(",")
    ))
}

/// The line that mount(8) gives for a request, or none if it fails. The mount is removed again.
pub fn by_mount8(request: &Value) -> Option<String> {
    let text = |field: &str| request[field].as_str();
    let target = text("target").unwrap();
    fs::create_dir_all(target).unwrap();
    let mut command = Command::new("mount");
    command.args(["-n", "-o", request["options"][0].as_str().unwrap()]);
    command.args(text("fstype").into_iter().flat_map(|fstype| ["-t", fstype]));
    let output = command.args([text("source").unwrap(), target]).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let line = line_at(target)?;
    mounts::unmount(target);
    Some(line)
}

/// The line that the executor gives, or none if it refuses. Repeating the request must change nothing.
#[track_caller]
pub fn by_executor(rig: &Rig, request: &Value) -> Option<String> {
    let reply = rig.mount(request);
    let target = request["target"].as_str().unwrap();
    let line = line_at(target);
    assert!(
        matches!((reply.status, &line), (200, Some(_)) | (400 | 422, None)),
        "{request}: {}",
        reply.json()
    );
    if line.is_some() {
        let again = rig.mount(request).json();
        assert_eq!(again["changed"], false, "{request}: {again}");
        rig.unmount(&json!({"target": target})).expect(200);
    }
    line
}

/// Fails with all the requests for which the two differ, or if nearly none of them could be mounted.
#[track_caller]
pub fn assert_all_same(results: impl Iterator<Item = (Value, Option<String>, Option<String>)>) {
    let results: Vec<_> = results.collect();
    let differences = results.iter().filter(|(_, theirs, ours)| theirs != ours);
    let differences: Vec<String> = differences
        .map(|(request, theirs, ours)| {
            format!("{request}\n  mount(8): {theirs:?}\n  executor: {ours:?}")
        })
        .collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    let mounted = results.iter().filter(|(_, theirs, _)| theirs.is_some()).count();
    assert!(2 * mounted > results.len(), "only {mounted} of {} could be mounted", results.len());
}

#[track_caller]
fn compare(rig: &Rig, requests: impl Iterator<Item = Value>) {
    assert_all_same(
        requests.map(|request| (request.clone(), by_mount8(&request), by_executor(rig, &request))),
    );
}

#[test]
fn a_tmpfs_is_the_same() {
    let rig = Rig::start();
    let request = |options: &str| with(&tmpfs(&rig.path("target")), json!({"options": [options]}));
    let long_source = with(&request("nosuid,sync,size=1m"), json!({"source": "s".repeat(300)}));
    let long_value = request(&format!("ro,noatime,size={}4096", "0".repeat(300)));
    compare(&rig, cases(GENERIC).chain(cases(TMPFS)).map(request).chain([long_source, long_value]));
}

#[test]
fn a_disk_is_the_same() {
    let rig = Rig::start();
    let disk = Disk::ext4(16);
    let own = "discard data=journal errors=remount-ro commit=7 nobarrier noload,ro acl,user_xattr usrquota";
    compare(
        &rig,
        cases(GENERIC)
            .chain(cases(own))
            .map(|options| from(&disk.device, &rig.path("target"), options)),
    );
    // mount(8) joins a superblock that is read-only, and says so.
    run(&["mount", "-n", "-r", &disk.device, &rig.sandbox.dir("first")]);
    compare(
        &rig,
        ["defaults", "ro"]
            .into_iter()
            .map(|options| from(&disk.device, &rig.path("target"), options)),
    );
}

#[test]
fn a_bind_is_the_same_and_ignores_a_type_and_the_options_of_a_filesystem() {
    let rig = Rig::start();
    let source = rig.sandbox.dir("source");
    let target = rig.path("target");
    // The mount(8) of Debian 12 forgets `strictatime` on a bind unless another flag comes with it.
    // It also ignores an option that no filesystem has, which the executor refuses.
    let generic =
        cases(GENERIC).filter(|options| *options != "strictatime" && !options.contains("nonsense"));
    let options = generic.chain(["discard,noatime", "vers=4.1,hard,ro", "nodev,strictatime"]);
    let request = |options| {
        with(&bind(&source, &target, &format!("bind,{options}")), json!({"fstype": "ext4"}))
    };
    compare(&rig, options.map(request));
}

#[test]
fn a_remount_is_the_same() {
    let rig = Rig::start();
    let target = rig.path("target");
    let after = |remount: &dyn Fn()| {
        fs::create_dir_all(&target).unwrap();
        let flags = rustix::mount::MountFlags::NOSUID | rustix::mount::MountFlags::NODIRATIME;
        rustix::mount::mount("volume", &target, "tmpfs", flags, c"size=1m").unwrap();
        remount();
        let line = line_at(&target);
        mounts::unmount(&target);
        line
    };
    let changes = "ro rw atime nostrictatime dirsync suid noexec,nodev diratime noatime \
        strictatime sync lazytime nosymfollow user size=2m nr_inodes=99,ro \
        bind,ro bind,noexec bind,suid bind,noatime bind,size=9m,ro shared";
    assert_all_same(cases(changes).map(|options| {
        let theirs =
            after(&|| drop(run(&["mount", "-n", "-o", &format!("remount,{options}"), &target])));
        let request = remount(&target, options);
        (request.clone(), theirs, after(&|| _ = rig.changes(&request)))
    }));
}

#[scenario(Needs(RecentKernel))]
fn an_overlay_with_data_layers_is_the_same() {
    overlays_are_the_same(&["lowerdir=LAYERS/a:LAYERS/b::LAYERS/0,metacopy=on"]);
}

#[test]
fn an_overlay_is_the_same() {
    overlays_are_the_same(&[]);
}

fn overlays_are_the_same(more: &[&str]) {
    let rig = Rig::start();
    let target = rig.path("target");
    let layers = rig.path("layers");
    let long = "l".repeat(250);
    let numbered: Vec<String> = (0..40).map(|index| index.to_string()).collect();
    for name in numbered.iter().map(String::as_str).chain(["a", "b", "c:d", "e,f", &long]) {
        fs::write(
            format!(
                "{}/in-{}",
                rig.sandbox.dir(&format!("layers/{name}")),
                &name[..name.len().min(3)]
            ),
            "",
        )
        .unwrap();
    }
    let many = numbered.iter().map(|name| format!("LAYERS/{name}")).collect::<Vec<_>>().join(":");
    let lower_only = [
        r"lowerdir=LAYERS/c\:d:LAYERS/e\,f".to_owned(),
        format!("lowerdir=LAYERS/{long}:LAYERS/a"),
        format!("lowerdir={many}"),
        "lowerdir=LAYERS/a:LAYERS/absent".to_owned(),
    ];
    let writable = cases(OVERLAY).map(|extra| {
        format!("lowerdir=LAYERS/a:LAYERS/b,upperdir=NEW/upper,workdir=NEW/work,{extra}")
    });
    let all = lower_only
        .into_iter()
        .chain(more.iter().map(|options| options.to_string()))
        .chain(writable.filter(|_| more.is_empty()));
    assert_all_same(all.enumerate().map(|(index, options)| {
        // An upper layer remembers the options that it was used with.
        let request = |side: &str| {
            let [new, _] = ["upper", "work"].map(|name| rig.sandbox.dir(&format!("{side}{index}/{name}")));
            let options = options.replace("NEW", new.trim_end_matches("/upper")).replace("LAYERS", &layers);
            json!({"source": "overlay", "target": target, "fstype": "overlay", "options": [options]})
        };
        let theirs = request("theirs");
        let ours = request("ours");
        (ours.clone(), by_mount8(&theirs), by_executor(&rig, &ours))
    }));
}

#[test]
fn an_option_that_cannot_be_parsed_or_honoured_is_400_and_is_named() {
    let rig = Rig::start();
    let target = rig.path("new/target");
    for option in [
        "X-mount.mkdir=rwx",
        "context=\"open",
        "uid=no-such-user",
        "X-mount.idmap=b:0:1:1",
        "verity.roothash=1",
        "X-mount.subdir=a,bind",
        "-f",
    ] {
        let reply = rig.mount(&with(&tmpfs(&target), json!({"options": [format!("ro,{option}")]})));
        let message = refusal(reply, 400, "malformed");
        assert!(message.contains(option.split('=').next().unwrap()), "{message}");
    }
    assert!(count_at(&target) == 0 && !std::path::Path::new(&rig.path("new")).exists());
}

#[test]
fn the_flags_of_mount8_work_as_they_do_there() {
    let rig = Rig::start();
    let source = rig.sandbox.dir("source");
    let target = rig.sandbox.dir("target");
    mounts::tmpfs(rig.path("source/child"));
    for flags in [
        &["--bind"][..],
        &["-B", "-r"],
        &["--rbind"],
        &["-R", "-r", "-w"],
        &["--bind", "-w", "--read-only"],
    ] {
        let outcome = |mount: &dyn Fn(&[&str])| {
            mount(&[&["mount"], flags, &[&source, &target]].concat());
            let lines = [line_at(&target), line_at(&rig.path("target/child"))];
            run(&["umount", "-n", "-R", &target]);
            lines
        };
        let theirs = outcome(&|words| drop(run(words)));
        assert_eq!(outcome(&|words| drop(rig.sandbox.stdout(words))), theirs, "{flags:?}");
    }
}
