//! Statistics and unpublishing, with filesystems that any kernel has in the place of NFS.

use std::{fs, os::unix::fs::symlink, thread};

use mountscope_tests::{
    csi::{DEADLINE_EXCEEDED, INTERNAL, INVALID_ARGUMENT, NOT_FOUND},
    fuse::Fuse,
    mounts, processes,
};

use super::{Node, assert_gone};

#[test]
fn nothing_but_an_nfs_mount_and_its_empty_directory_is_removed() {
    let mut node = Node::start();
    let client = node.client();
    let target = node.target(1);
    client.unpublish(&target).ok();
    client.unpublish(&node.sandbox.dir(&target)).ok();
    assert_gone(&target);
    assert!(node.daemon.events().iter().all(|event| event["level"] == "info"));

    fs::write(node.sandbox.dir(&target) + "/beneath", "data").unwrap();
    mounts::tmpfs(&target);
    fs::write(format!("{target}/in-memory"), "data").unwrap();
    client.unpublish(&target).fails(INTERNAL, &["tmpfs", "only NFS"]);
    assert_eq!(fs::read(format!("{target}/in-memory")).unwrap(), b"data");
    mounts::unmount(&target);
    client.unpublish(&target).fails(INTERNAL, &["holds files"]);
    assert_eq!(fs::read(target + "/beneath").unwrap(), b"data");

    let file = node.target(2);
    fs::write(&file, "").unwrap();
    client.unpublish(&file).fails(INTERNAL, &["not a directory"]);
    let outside = node.sandbox.path("outside");
    let other = node.target(3);
    let link = node.target(4);
    [&outside, &other].into_iter().for_each(mounts::tmpfs);
    symlink(&other, &link).unwrap();
    for path in [&outside, &link, &node.sandbox.path("k/pods"), ""] {
        client.unpublish(path).fails(INVALID_ARGUMENT, &[]);
    }
    assert_eq!([&outside, &other].map(|path| mounts::lines_at(path).len()), [1, 1]);
    assert!(fs::exists(file).unwrap());
}

#[test]
fn statistics_are_the_kernels_and_never_those_of_the_disk_beneath() {
    let node = Node::start();
    let client = node.client();
    let target = node.sandbox.dir(&node.target(1));
    for path in [&*target, "some/path", "/"] {
        client.stats(path).fails(NOT_FOUND, &[]);
    }
    mounts::tmpfs_with(&target, "size=1m,nr_inodes=100");
    fs::write(format!("{target}/file"), [1; 8192]).unwrap();
    let usage = client.stats(&target).ok().messages(1);
    let usage =
        Vec::from_iter(usage.iter().map(|entry| [4, 2, 3, 1].map(|field| entry.number(field))));
    assert_eq!(usage, [[1, 1 << 20, 8192, (1 << 20) - 8192], [2, 100, 2, 98]]);
}

#[test]
fn a_hung_server_does_not_hold_up_statistics() {
    let node = Node::start();
    let client = node.client();
    let target = node.target(1);
    let fuse = Fuse::mount(&target);
    client.stats(&target).ok();
    fuse.withhold_answers();
    thread::scope(|scope| {
        for client in [(); 30].map(|()| node.client()) {
            let target = &target;
            scope.spawn(move || client.stats(target).fails(DEADLINE_EXCEEDED, &["not answered"]));
        }
    });
    assert_eq!(fuse.withheld(), 1, "each caller has left a worker waiting");
    assert!(processes::children(node.daemon.pid()).len() < 5);
}
