//! Random requests, with other programs' changes and restarts of the daemon between them. The kernel
//! judges every answer, and a restart must change none.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, symlink},
};

use mountscope_tests::{host, mounts};
use rustix::{
    fs::{
        AtFlags, CWD, RenameFlags, StatVfsMountFlags, StatxAttributes, StatxFlags, renameat_with,
        statvfs, statx,
    },
    mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount},
};
use serde_json::{Value, json};

use super::rig::{Rig, bind, count_at, remount, with};

const PODS: [&str; 3] = ["pod0", "pod1", "pod2"];
const STAGES: [&str; 2] = ["stage0", "stage1"];

struct World {
    rig: Rig,
    random: fastrand::Rng,
    /// Earlier requests, which are often repeated.
    history: Vec<Value>,
    /// How often each kind of answer was seen.
    seen: BTreeMap<String, usize>,
}

/// The kernel's line for the mount whose root `path` leads to.
fn top_line(path: &str) -> Option<String> {
    let status = statx(CWD, path, AtFlags::empty(), StatxFlags::empty()).ok()?;
    let start = format!("{} ", status.stx_mnt_id);
    let lines = String::from_utf8(mounts::mountinfo()).unwrap();
    let line = lines.lines().find(|line| line.starts_with(&start)).map(str::to_owned);
    line.filter(|_| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

fn is_read_only(path: &str) -> bool {
    statvfs(path).unwrap().f_flag.contains(StatVfsMountFlags::RDONLY)
}

/// A request that differs from this one in a way that mountinfo need not show.
fn near_miss(request: &Value) -> Value {
    let options = request["options"][0].as_str().unwrap();
    let options = match options.strip_prefix("rbind") {
        Some(rest) => format!("bind{rest}"),
        None if options.starts_with("bind") => format!("r{options}"),
        None => format!("{options},inode64"),
    };
    with(request, json!({"options": [options]}))
}

impl World {
    fn pick<'a>(&mut self, names: &[&'a str]) -> &'a str {
        names[self.random.usize(..names.len())]
    }

    fn target(&mut self) -> String {
        let pod = self.pick(&["pod0", "pod1", "pod2", "pod-link"]);
        let leaf = self.pick(&["a", "b", "a/inner"]);
        self.rig.path(&format!("{pod}/{leaf}"))
    }

    fn file_target(&mut self) -> String {
        let pod = self.pick(&PODS);
        self.rig.path(&format!("{pod}/file"))
    }

    fn source(&mut self) -> String {
        let name = self.pick(&["stage0/data", "stage1/data", "stage-link/data"]);
        self.rig.path(name)
    }

    /// What another program does. Much of it fails, which is as good as doing nothing.
    fn interfere(&mut self) -> String {
        let target = self.target();
        let source = self.source();
        let place = if self.random.bool() { &target } else { &source };
        let exchange = |first: String, second: String| {
            renameat_with(CWD, &first, CWD, &second, RenameFlags::EXCHANGE)
        };
        let replace = |path: String, make: &dyn Fn(&str)| {
            make(&format!("{path}.new"));
            fs::rename(format!("{path}.new"), path).unwrap();
        };
        let access = if self.random.bool() { MountFlags::RDONLY } else { MountFlags::empty() };
        let kind = self.random.u8(..10);
        let pod = self.pick(&PODS);
        let other_pod = self.pick(&PODS);
        let stage = self.pick(&STAGES);
        let path = |name: &str| self.rig.path(name);
        match kind {
            0 | 1 => _ = exchange(path(pod), path(other_pod)),
            2 => _ = exchange(path("stage0"), path("stage1")),
            3 => replace(path("file"), &|new| fs::write(new, "").unwrap()),
            4 => replace(path("pod-link"), &|new| symlink(pod, new).unwrap()),
            5 => replace(path("stage-link"), &|new| symlink(stage, new).unwrap()),
            // Never the superblock of the sandbox, which the binds share.
            6 if top_line(place).is_some_and(|line| line.contains(" volume ")) => {
                _ = mount_remount(place, access, "")
            }
            6 => _ = mount_remount(place, MountFlags::BIND | access, ""),
            7 => _ = mount("volume", place, "tmpfs", access, None),
            8 => _ = mount_bind(&source, &target),
            _ => _ = unmount(place, UnmountFlags::DETACH),
        }
        format!("interference {kind} on {place}")
    }

    fn mount_request(&mut self) -> Value {
        if let Some(earlier) =
            self.random.choice(self.history.iter().rev().take(6)).filter(|_| self.random.bool())
        {
            return earlier.clone();
        }
        let target = self.target();
        let access = self.pick(&["defaults", "defaults", "ro", "rw"]);
        let request = match self.random.u8(..6) {
            0 | 1 => {
                json!({"source": "volume", "fstype": "tmpfs", "target": target, "options": [access]})
            }
            5 => bind(&self.source(), &target, &format!("rbind,{access}")),
            2 => {
                let target = self.file_target();
                bind(&self.rig.path("file"), &target, &format!("bind,{access}"))
            }
            _ => bind(&self.source(), &target, &format!("bind,{access}")),
        };
        self.history.push(request.clone());
        request
    }

    /// Sends a request. Unless the answer is 200 with `changed`, nothing may have changed.
    fn ask(&mut self, verb: &str, request: &Value) -> Option<Value> {
        let before = mounts::mountinfo();
        let reply = self.rig.begin(verb, request).answer();
        let answer = reply.json();
        assert!([200, 403, 409, 422, 429].contains(&reply.status), "{answer}");
        assert!(answer["error"]["code"] != "refused", "{answer}");
        assert_eq!(answer["changed"] == true, mounts::mountinfo() != before, "{answer}");
        *self.seen.entry(format!("{verb} {} {}", reply.status, answer["changed"])).or_default() +=
            1;
        (reply.status == 200).then_some(answer)
    }

    fn check_mount(&mut self, request: &Value) {
        let text = |field: &str| request[field].as_str().unwrap();
        let target = text("target");
        let access = request["options"][0].as_str().unwrap();
        let was_mounted = top_line(target).is_some();
        let Some(answer) = self.ask("mount", request) else { return };
        let line = top_line(target).expect("nothing is mounted");
        assert_eq!(answer["changed"], !was_mounted);
        if access.contains("bind") {
            let id = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).unwrap();
            assert_eq!(id(target), id(text("source")), "{line}");
        } else {
            assert!(
                line.contains(" - tmpfs volume ") && line.split(' ').nth(3) == Some("/"),
                "{line}"
            );
        }
        let is_excused = access.ends_with("bind,defaults")
            && answer["warning"].is_string()
            && is_read_only(text("source"));
        assert_eq!(is_read_only(target), access.ends_with("ro") || is_excused, "{line}");
        assert_eq!(self.ask("mount", request).expect("the repeat was refused")["changed"], false);
    }

    fn check_unmount(&mut self, request: &Value) {
        let target = request["target"].as_str().unwrap();
        let before = top_line(target);
        let Some(answer) = self.ask("unmount", request) else { return };
        let real = answer["target"].as_str().unwrap();
        assert_eq!(answer["remaining"], count_at(real));
        if request["recursive"] == true {
            assert_eq!((top_line(target), top_line(&format!("{target}/inner"))), (None, None));
        } else {
            assert_eq!(answer["changed"], before.is_some());
            assert!(before.is_none() || top_line(target) != before);
        }
    }

    /// Repeats the latest requests whose targets hold a mount, and near misses of them, on both sides of a
    /// restart. Those change nothing.
    fn check_restart(&mut self) {
        let is_mounted = |request: &&Value| top_line(request["target"].as_str().unwrap()).is_some();
        let recent = self.history.iter().rev().filter(is_mounted).take(8);
        let requests: Vec<Value> =
            recent.flat_map(|request| [request.clone(), near_miss(request)]).collect();
        let answers = |rig: &Rig| {
            let answer = |request| {
                let reply = rig.after_backoff("mount", request);
                let body = reply.json();
                (reply.status, body["warning"].clone(), body["error"]["message"].clone())
            };
            Vec::from_iter(requests.iter().map(answer))
        };
        let before = answers(&self.rig);
        assert_eq!(self.rig.daemon.events_of("resync"), Vec::<Value>::new());
        self.rig.restart();
        for ((request, before), after) in requests.iter().zip(before).zip(answers(&self.rig)) {
            assert_eq!(after, before, "{request}");
            *self.seen.entry(format!("restart {}", after.0)).or_default() += 1;
        }
    }

    fn step(&mut self) {
        for _ in 0..self.random.usize(..3) {
            eprintln!("{}", self.interfere());
        }
        let target = self.target();
        match self.random.u8(..10) {
            0..6 => {
                let request = self.mount_request();
                eprintln!("mount {request}");
                self.check_mount(&request);
            }
            6 => {
                let access = self.pick(&["bind,ro", "bind,rw"]);
                eprintln!("remount {target} {access}");
                if self.ask("mount", &remount(&target, access)).is_some() {
                    assert!(top_line(&target).is_some());
                    assert_eq!(is_read_only(&target), access.ends_with("ro"));
                }
            }
            _ => {
                let how = self.random.choice([
                    json!({}),
                    json!({"lazy": true}),
                    json!({"recursive": true}),
                ]);
                let target = if self.random.u8(..6) == 0 { self.file_target() } else { target };
                let request = with(&json!({"target": target}), how.unwrap());
                eprintln!("unmount {request}");
                self.check_unmount(&request);
            }
        }
    }
}

fn every_answer_is_true(source: &'static str) {
    let rig = Rig::with_source(source);
    PODS.into_iter()
        .chain(["stage0/data", "stage1/data"])
        .for_each(|name| drop(rig.sandbox.dir(name)));
    fs::write(rig.path("file"), "").unwrap();
    symlink("pod0", rig.path("pod-link")).unwrap();
    symlink("stage0", rig.path("stage-link")).unwrap();
    let random = fastrand::Rng::with_seed(host::seed());
    let mut world = World { rig, random, history: Vec::new(), seen: BTreeMap::new() };
    for round in 1..=host::rounds(600, 100) {
        world.step();
        if round % 50 == 0 {
            world.check_restart();
        }
    }
    for kind in [
        "mount 200 true",
        "mount 200 false",
        "mount 409 null",
        "restart 200",
        "restart 409",
        "unmount 200 true",
        "unmount 200 false",
    ] {
        assert!(world.seen.contains_key(kind), "{:?}", world.seen);
    }
    world.rig.daemon.stop();
    assert_eq!(world.rig.daemon.events_of("resync"), Vec::<Value>::new());
}

#[scenario(Needs(Executor), Matrix)]
fn every_answer_is_true_under_the_event_source() {
    every_answer_is_true(host::event_source());
}

#[test]
fn every_answer_is_true_under_rescan() {
    every_answer_is_true("rescan");
}
