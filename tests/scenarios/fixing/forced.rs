//! What is merely hung, or only seems to have gone, takes `--force` and a name.

use std::{fs, process::Command, time::Duration};

use mountscope_tests::{
    Daemon, Running, Sandbox,
    container::{alone, impersonate},
    fuse::{Fuse, LOG},
    mounts, wait_until,
};

use super::assert_fix;
use crate::diagnosis::support::{POD, assert_says, doctor, list, raised};

#[test]
fn a_hung_fuse_connection_is_aborted_only_by_name_and_a_slow_one_never() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [hung, bind, slow] = ["hung", "bind", "slow"].map(|name| sandbox.dir(name));
        let mut waiter;
        let _writer;
        let [hung_server, slow_server] = [&hung, &slow].map(Fuse::mount);
        mounts::bind(&hung, &bind);
        let mut daemon = Daemon::start(&sandbox, &["--slow-after=2s"]);
        slow_server.take_for_each_request(Duration::from_millis(1100));
        _writer = Running::start(Command::new("dd").args([
            "if=/dev/zero",
            &format!("of={slow}/{LOG}"),
            "bs=1",
            "conv=notrunc",
        ]));
        hung_server.withhold_answers();
        waiter = Running::statfs(&hung);
        ["fuse_unresponsive", "slow"]
            .iter()
            .for_each(|kind| drop(raised(&mut daemon, kind, |_| true)));

        let plan = assert_fix(&sandbox, &[], 32, &["abort planned"]);
        let action = &plan["actions"][0];
        assert!(
            action["needs_force"] == true
                && action["loses"].is_string()
                && list(&action["targets"]).len() == 2,
            "{plan}"
        );
        for unnamed in
            [&["--yes", &hung][..], &["--yes", "--force"], &["--yes", "--force", &sandbox.path("")]]
        {
            assert_says(
                &assert_fix(&sandbox, unnamed, 32, &["abort refused"])["actions"][0],
                "--force",
            );
        }
        assert_fix(&sandbox, &["--yes", "--force", &slow], 0, &[]);
        assert_eq!(waiter.0.try_wait().unwrap(), None);

        let command =
            doctor(&sandbox, &[]).1["findings"][0]["fix"]["command"].as_str().unwrap().to_owned();
        let arguments = Vec::from_iter(command.split(' ').skip(2).chain(["--yes"]));
        assert_fix(&sandbox, &arguments, 0, &["abort done"]);
        assert!(!waiter.succeeds());
        let written = slow_server.logged().len();
        wait_until("the slow server to go on", || slow_server.logged().len() > written);
    });
}

#[test]
fn a_pods_leftovers_are_unmounted_unless_they_are_busy_and_no_file_is_deleted() {
    alone(|| {
        let sandbox = Sandbox::enter();
        // Other scenarios make a cgroup for `POD`, so that it would seem to run.
        let uid = POD.replace('0', "e");
        fs::create_dir_all(sandbox.own(&format!("pods/shop_db-0_{uid}"))).unwrap();
        let directory = sandbox.path(&format!("kubelet/pods/{uid}"));
        sandbox.dir(&format!("kubelet/pods/{uid}/containers/app"));
        let source = super::data(&sandbox);
        let volume = sandbox.dir(&format!("kubelet/pods/{uid}/volumes/kubernetes.io~csi/pv/mount"));
        let token = format!("{directory}/volumes/kubernetes.io~projected/token");
        fs::write(format!("{volume}/bare"), "kept").unwrap();
        mounts::bind(&source, &volume);
        mounts::bind(&source, &volume);
        mounts::tmpfs(format!("{volume}/sub"));
        mounts::tmpfs(&token);
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));

        let plan = assert_fix(&sandbox, &["--yes", "--pod", "db-0"], 32, &["unmount refused"]);
        assert!(plan["actions"][0]["loses"].as_str().unwrap().contains("in memory"), "{plan}");
        assert_eq!(mounts::lines_at(&volume).len(), 2);
        let holder = fs::File::open(&token).unwrap();
        assert_says(
            &assert_fix(&sandbox, &["--yes", "--force", &directory], 32, &["unmount failed"])["actions"]
                [0],
            "EBUSY",
        );
        assert_eq!([&volume, &token].map(|target| mounts::lines_at(target).len()), [0, 1]);
        drop(holder);
        assert_fix(&sandbox, &["--yes", "--force", "--pod", "db-0"], 0, &["unmount done"]);
        assert_fix(&sandbox, &["--yes", "--force", &directory], 0, &[]);
        for (path, content) in
            [(format!("{volume}/bare"), "kept"), (format!("{source}/sub/file"), "sub/file")]
        {
            assert_eq!(fs::read_to_string(path).unwrap(), content);
        }
    });
}
