//! A pod whose volumes break in one way after another, while an operator looks on.

use std::{
    fs,
    sync::atomic::{AtomicUsize, Ordering},
};

use mountscope_tests::{
    Api, Sandbox,
    cluster::{pod, pod_uid},
    container::Container,
    disk::Disk,
    every_feature::EveryFeature,
    faults::{self, Frozen},
    fuse::Fuse,
    mounts, wait_until,
};

pub const KINDS_OF_FAULT: usize = 4;

/// Each pod has a number of its own, as whatever is kept by pod or by path would otherwise not grow.
static PODS: AtomicUsize = AtomicUsize::new(0);

pub fn live_and_suffer(sandbox: &Sandbox, features: &EveryFeature) {
    let number = PODS.fetch_add(1, Ordering::Relaxed);
    let claim = format!("claim-{number}");
    features.api_server.bind(&claim);
    features.api_server.put_pod(pod(number, &[&claim]));
    let directory = format!("kubelet/pods/{}", pod_uid(number));
    let [data, bucket, scratch] = ["csi/data/mount", "csi/bucket/mount", "empty-dir/scratch"]
        .map(|volume| sandbox.dir(&format!("{directory}/volumes/kubernetes.io~{volume}")));
    let disk = Disk::ext4(16);
    disk.mount(&data);
    mounts::tmpfs_with(&scratch, "size=1m");
    let mut server = Fuse::mount(&bucket);
    let volumes = [(&*data, "/data"), (&*bucket, "/bucket"), (&*scratch, "/scratch")];
    let container = Container::runc(sandbox, &volumes);

    let mut api = Api::connect(&sandbox.socket());
    let mut look_until_found = |target: &str| {
        wait_until(&format!("a finding on {target}"), || {
            api.get("/v1/findings").expect(200).to_string().contains(target)
        });
        for command in [&["doctor"][..], &["blocked"], &["volumes"], &["why", target]] {
            let output = sandbox.run(command);
            assert!(matches!(output.status.code(), Some(0 | 32)), "{command:?}: {output:?}");
        }
        features.connect_to_plugin().stats(target).ok();
    };
    match number % KINDS_OF_FAULT {
        0 => {
            faults::fill(&scratch);
            assert!(!container.can("echo >/scratch/more"));
            look_until_found(&scratch);
        }
        1 => {
            let frozen = Frozen::new(&data);
            let mut writer = faults::writer(&data).spawn().unwrap();
            look_until_found(&data);
            drop(frozen);
            assert!(writer.wait().unwrap().success());
        }
        2 => {
            faults::shut_down(&data);
            assert!(!container.can("echo >/data/more"));
            look_until_found(&data);
        }
        _ => {
            drop(server);
            server = Fuse::mount(&bucket);
            wait_until("--auto-fix to rebind the bucket", || container.can("cat /bucket/file"));
        }
    }

    drop(container);
    for target in [&data, &scratch] {
        mounts::unmount(target);
    }
    drop(server);
    fs::remove_dir_all(sandbox.path(&directory)).unwrap();
    features.api_server.delete_pod(number);
}
