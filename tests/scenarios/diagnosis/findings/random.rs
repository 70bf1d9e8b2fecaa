//! Causes and mends random faults on the host and in containers. After each step, every view must name exactly the
//! paths on which a process really fails. `SCENARIO_SEED` repeats a run.

use std::{collections::BTreeSet, fs, process::Command};

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Container, alone},
    disk::Disk,
    eventually, faults,
    fuse::Fuse,
    host, mounts, run,
};
use serde_json::Value;

use super::{all_alerts, assert_all_agree, cleared_alerts, own, start, summary};
use crate::diagnosis::support::list;

/// What is mounted on a volume's path. Those that were there before are kept, since containers may still use them.
enum Backing {
    Server(Vec<Fuse>),
    Disk(Vec<Disk>),
    Memory,
    File,
}

struct Volume {
    path: String,
    backing: Backing,
    /// Goes up with each fresh mount. A file in the volume has this name, so a container with an old mount lacks it.
    generation: u32,
    is_broken: bool,
}

impl Volume {
    fn mount(&mut self) {
        self.generation += 1;
        match &mut self.backing {
            Backing::Server(servers) => servers.push(Fuse::mount(&self.path)),
            Backing::Disk(disks) => {
                disks.push(faults::mounted("ext4", &self.path, "errors=remount-ro"))
            }
            Backing::Memory => mounts::tmpfs_with(&self.path, "size=64k"),
            Backing::File => {
                [&self.source(), &self.path]
                    .into_iter()
                    .for_each(|file| fs::write(file, self.generation.to_string()).unwrap());
                mounts::bind(self.source(), &self.path);
            }
        }
        if matches!(self.backing, Backing::Disk(_) | Backing::Memory) {
            fs::write(format!("{}/{}", self.path, self.generation), "").unwrap();
        }
    }

    fn source(&self) -> String {
        format!("{}.source", self.path)
    }

    fn break_it(&mut self, random: &mut fastrand::Rng) {
        match &mut self.backing {
            Backing::Server(servers) => servers.last_mut().unwrap().die(),
            Backing::Disk(_) if random.bool() => faults::shut_down(&self.path),
            Backing::Disk(disks) => faults::ext4_error(disks.last().unwrap()),
            Backing::Memory => faults::fill(&self.path),
            Backing::File => fs::remove_file(self.source()).unwrap(),
        }
        self.is_broken = true;
    }

    fn mend(&mut self) {
        if let Backing::Memory = self.backing {
            fs::remove_file(format!("{}/filler", self.path)).unwrap();
        } else {
            self.mount_afresh();
        }
        self.is_broken = false;
    }

    fn mount_afresh(&mut self) {
        run(&["umount", "--no-canonicalize", &self.path]);
        self.mount();
    }

    /// A script that succeeds if a process gets the volume's present data at `path`, and can add to it.
    fn use_at(&self, path: &str) -> String {
        match self.backing {
            Backing::Server(_) => format!("cat {path}/file"),
            Backing::File => format!("test $(stat -c %h {path}) = 1"),
            _ => format!(
                "test -e {path}/{} && echo data >{path}/probe && rm {path}/probe",
                self.generation
            ),
        }
    }
}

/// The paths on which a process fails, each with the pid of its container, or zero on the host.
fn really_failing(
    volumes: &[Volume],
    containers: &[(Container, Vec<usize>)],
) -> BTreeSet<(u64, String)> {
    let works_on_host = |volume: &&Volume| {
        Command::new("sh")
            .args(["-ec", &volume.use_at(&volume.path)])
            .output()
            .unwrap()
            .status
            .success()
    };
    let mut failing: BTreeSet<_> = volumes
        .iter()
        .filter(|volume| !works_on_host(volume))
        .map(|volume| (0, volume.path.clone()))
        .collect();
    for (container, given) in containers {
        let paths = given.iter().map(|index| (&volumes[*index], format!("/volume{index}")));
        failing.extend(
            paths
                .filter(|(volume, path)| !container.can(&volume.use_at(path)))
                .map(|(_, path)| (container.pid.into(), path)),
        );
    }
    failing
}

/// The same, as the findings have it. The target of `replaced` is the host's new mount, which works.
fn named(open: &Value) -> BTreeSet<(u64, String)> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut named = BTreeSet::new();
    for finding in own(list(&open["findings"])) {
        named.extend(
            list(&finding["targets"])
                .iter()
                .filter(|_| finding["kind"] != "replaced")
                .map(|target| (0, text(target))),
        );
        named.extend(
            list(&finding["containers"])
                .iter()
                .map(|mount| (mount["pid"].as_u64().unwrap(), text(&mount["target"]))),
        );
    }
    named
}

fn assert_tells_the_truth(sandbox: &Sandbox, daemon: &Daemon, failing: &BTreeSet<(u64, String)>) {
    println!("  failing: {failing:?}");
    let mut latest = Value::Null;
    let open = eventually("the findings to name what fails", || {
        let open = daemon.get("/v1/findings");
        if summary(&open) != latest {
            latest = summary(&open);
            println!("  found: {latest}");
        }
        let is_current = || summary(&daemon.get("/v1/doctor?timeout=60s")) == latest;
        (named(&open) == *failing && is_current()).then_some(open)
    });
    assert_all_agree(sandbox, daemon, &summary(&open));
}

#[scenario(Matrix)]
fn every_view_agrees_with_what_processes_get_as_random_faults_come_and_go() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut daemon = start(&sandbox);
        let mut random = fastrand::Rng::with_seed(host::seed());
        let backings = [
            Backing::Server(Vec::new()),
            Backing::Disk(Vec::new()),
            Backing::Memory,
            Backing::File,
        ];
        let new = |(index, backing)| Volume {
            path: sandbox.path(&format!("volume{index}")),
            backing,
            generation: 0,
            is_broken: false,
        };
        let mut volumes: Vec<Volume> = backings.into_iter().enumerate().map(new).collect();
        volumes.iter_mut().for_each(Volume::mount);
        let mut containers = Vec::new();
        for _ in 0..host::rounds(25, 5) {
            let index = random.usize(..volumes.len());
            match random.u8(..10) {
                0..3 if containers.len() < 3 => {
                    let given: Vec<usize> = (0..volumes.len())
                        .filter(|index| !volumes[*index].is_broken && random.u8(..4) > 0)
                        .collect();
                    let paths: Vec<String> =
                        given.iter().map(|index| format!("/volume{index}")).collect();
                    let binds: Vec<(&str, &str)> = given
                        .iter()
                        .zip(&paths)
                        .map(|(index, path)| (&*volumes[*index].path, &**path))
                        .collect();
                    println!("start a container with {given:?}");
                    containers.push((Container::runc(&sandbox, &binds), given));
                }
                3 if !containers.is_empty() => {
                    println!("stop a container");
                    containers.remove(random.usize(..containers.len()));
                }
                _ if volumes[index].is_broken => {
                    println!("mend volume {index}");
                    volumes[index].mend();
                }
                4 | 5 if matches!(volumes[index].backing, Backing::Disk(_) | Backing::Memory) => {
                    println!("replace volume {index}");
                    volumes[index].mount_afresh();
                }
                _ => {
                    println!("break volume {index}");
                    volumes[index].break_it(&mut random);
                }
            }
            assert_tells_the_truth(&sandbox, &daemon, &really_failing(&volumes, &containers));
        }
        containers.clear();
        volumes.iter_mut().filter(|volume| volume.is_broken).for_each(Volume::mend);
        assert_tells_the_truth(&sandbox, &daemon, &BTreeSet::new());
        assert_eq!(all_alerts(&mut daemon).len(), cleared_alerts(&mut daemon).len());
    });
}
