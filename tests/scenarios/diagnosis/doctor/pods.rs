//! Volumes that disagree with kubelet's pods.

use std::{fs, process::Command};

use mountscope_tests::{
    Sandbox,
    cgroups::NodeCgroups,
    container::{Cgroup, alone, impersonate},
    mounts,
};
use serde_json::json;

use super::assert_finds;
use crate::diagnosis::support::{POD, Running};

#[test]
fn unbacked_and_orphaned_are_judged_only_under_a_running_kubelet() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let gone = POD.replace('0', "a");
        let starting = POD.replace('0', "b");
        let volume = |uid: &str, name: &str| {
            sandbox.dir(&format!("kubelet/pods/{uid}/volumes/kubernetes.io~csi/{name}/mount"))
        };
        let unbacked = volume(POD, "lost");
        let orphaned = volume(&gone, "left");
        [&volume(POD, "fine"), &orphaned, &volume(&starting, "new")]
            .into_iter()
            .for_each(mounts::tmpfs);
        sandbox.dir(&format!("kubelet/pods/{gone}/containers/app"));
        let pod = Running::start(Command::new("sleep").arg("600"));
        let cgroup = Cgroup::of_pod(POD);
        cgroup.add(pod.pid());
        assert_finds(&sandbox, json!([]));
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));
        assert_finds(&sandbox, json!([["unbacked", [unbacked], []], ["orphaned", [orphaned], []]]));
        let hurried = sandbox.run(&["doctor", "--json", "--timeout=1500ms"]);
        assert_eq!(hurried.status.code(), Some(33), "{hurried:?}");
    });
}

#[test]
fn a_pod_with_a_cgroup_and_no_process_is_alive_until_kubelet_takes_its_volumes_away() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let node = NodeCgroups::enter();
        if !mountscope_tests::host::can_run(node.is_some(), "a mounted cgroup filesystem") {
            return;
        }
        let node = node.unwrap();
        let make_pod = |uid: &str| {
            let pod = format!("kubelet/pods/{uid}");
            sandbox.dir(&format!("{pod}/containers/app"));
            sandbox.dir(&format!("{pod}/volumes/kubernetes.io~csi/unmounted/mount"));
            let token = sandbox.dir(&format!("{pod}/volumes/kubernetes.io~projected/token"));
            let volume = sandbox.dir(&format!("{pod}/volumes/kubernetes.io~csi/data/mount"));
            mounts::tmpfs(&volume);
            (volume, token)
        };
        let uid = |number: usize| format!("{number:08x}-1111-2222-3333-444455556666");
        let layouts = [
            "kubepods/podUID",
            "kubepods/burstable/podUID",
            "custom/root/kubepods/besteffort/podUID",
            "kubepods.slice/kubepods-podUID.slice",
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podUID.slice",
            "my.slice/my-kubepods.slice/my-kubepods-besteffort.slice/my-kubepods-besteffort-podUID.slice",
        ];
        for (number, layout) in layouts.into_iter().enumerate() {
            // The second is the uid of a static pod.
            for uid in [uid(number), uid(number).replace('-', "")] {
                make_pod(&uid);
                let dash = if layout.ends_with(".slice") { "_" } else { "-" };
                let directories = node.directories(&layout.replace("UID", &uid.replace('-', dash)));
                fs::create_dir_all(directories.iter().rev().cycle().nth(number).unwrap()).unwrap();
            }
        }
        let (gone, _) = make_pod(&uid(10));
        let (stuck, token) = make_pod(&uid(11));
        node.make(&format!("kubepods/pod{}", uid(11)));
        fs::remove_dir(token).unwrap();
        let _kubelet =
            Running(impersonate(&sandbox, "kubelet", &["--root-dir", &sandbox.path("kubelet")]));
        assert_finds(&sandbox, json!([["orphaned", [gone], []], ["orphaned", [stuck], []]]));
    });
}
