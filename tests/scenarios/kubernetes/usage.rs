//! The metrics of what happens on each claim, and `--pvc` on `blocked` and `volumes`.

use std::{fs, process::Command};

use mountscope_tests::{
    Sandbox,
    cluster::{ApiServer, pod},
    faults,
    fuse::{self, Fuse},
    run, wait_until,
};

use super::{await_metric, metrics, published, start};
use crate::diagnosis::support::{Running, list};

fn series(name: &str, claim: &str) -> String {
    format!(r#"mountscope_volume_{name}{{namespace="shop",persistentvolumeclaim="{claim}"}}"#)
}

#[test]
fn each_claim_has_its_disk_its_operations_its_errors_and_its_blocked_tasks() {
    let sandbox = Sandbox::enter();
    let api = ApiServer::start(&sandbox);
    ["data", "bucket"].into_iter().for_each(|claim| api.bind(claim));
    api.put_pod(pod(1, &["data", "bucket"]));
    let [data, bucket] = ["data", "bucket"].map(|claim| published(&sandbox, 1, claim));
    let disk = faults::mounted("ext4", &data, "defaults");
    let _waiter;
    let server = Fuse::mount(&bucket);
    let daemon = start(&sandbox, &api, &[]);
    let value = |series: &str| {
        metrics(&daemon)
            .lines()
            .find_map(|line| line.strip_prefix(series)?.trim().parse::<f64>().ok())
    };
    let device = disk.device.strip_prefix("/dev/").unwrap();
    let labels =
        r#"fstype="ext4",namespace="shop",persistentvolume="pv-data",persistentvolumeclaim="data""#;
    await_metric(
        &daemon,
        &format!(r#"mountscope_volume_info{{device="{device}",driver="disk.example",{labels}}} 1"#),
    );

    wait_until("the counters", || value(&series("bytes_total", "data")).is_some());
    run(&["dd", "if=/dev/zero", &format!("of={data}/file"), "bs=64k", "count=64", "oflag=direct"]);
    wait_until("the writes", || value(&series("bytes_total", "data")) >= Some(f64::from(4 << 20)));
    assert!(value(&series("operations_total", "data")) >= Some(64.0));
    assert!(value(&series("operation_seconds_total", "data")).is_some());

    server.fail(fuse::READ, libc::EIO);
    (0..3).for_each(|_| assert!(fs::read(format!("{bucket}/file")).is_err()));
    await_metric(
        &daemon,
        &format!("{} 3", series("errors_total", "bucket").replace('{', r#"{error="EIO","#)),
    );
    server.stop_reading();
    _waiter = Running::start(Command::new("cat").arg(format!("{bucket}/file")));
    await_metric(&daemon, &format!("{} 1", series("blocked_tasks", "bucket")));
    assert!(value(&series("oldest_wait_seconds", "bucket")) >= Some(1.0));
    assert_eq!(value(&series("blocked_tasks", "data")), Some(0.0));
    assert_eq!(daemon.get("/v1/blocked?pvc=bucket")["tasks"][0]["volume"]["claim"], "bucket");
    assert_eq!(list(&daemon.get("/v1/blocked?pvc=shop/data")["tasks"]).len(), 0);
    let rows = daemon.get("/v1/volumes?pvc=data&for=10ms")["volumes"].clone();
    assert_eq!((list(&rows).len(), &rows[0]["claims"][0]["name"]), (1, &"data".into()));
}
