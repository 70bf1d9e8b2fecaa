use proptest::{
    collection::vec,
    prelude::{any, prop_assert_eq, proptest},
};

use super::{Cause, Change, Mount, Table, Uid, mountinfo, path};

fn mount(id: u32, parent: u32, root: &str, target: &str) -> Mount {
    let line = format!("{id} {parent} 0:1 {root} {target} rw - tmpfs x rw");
    Mount { uid: Uid(id.into()), ..mountinfo::parse_line(line.as_bytes()).unwrap() }
}

fn visible(table: &Table, target: &str) -> Option<u32> {
    table.visible_at(target.as_bytes()).map(|entry| entry.mount.id)
}

fn changes(table: &mut Table) -> impl Iterator<Item = Change> {
    std::iter::from_fn(|| Some(table.take_change()?.0))
}

#[test]
fn a_mount_above_hides_those_below_until_it_goes() {
    let mut table = Table::from_mounts(vec![
        mount(1, 0, "/", "/"),
        mount(2, 1, "/", "/a/b"),
        mount(3, 2, "/", "/a/b/c"),
        mount(4, 1, "/", "/ab"),
    ]);
    table.put(mount(5, 1, "/", "/a"), &Cause::default());
    assert_eq!(
        ["/a", "/a/b", "/a/b/c", "/ab"].map(|target| visible(&table, target)),
        [Some(5), None, None, Some(4)]
    );
    assert_eq!(
        changes(&mut table).filter(|change| matches!(change, Change::Changed { .. })).count(),
        2
    );

    table.remove(Uid(5), &Cause::default());
    assert_eq!(
        ["/a", "/a/b", "/a/b/c"].map(|target| visible(&table, target)),
        [None, Some(2), Some(3)]
    );
}

#[test]
fn a_mount_on_the_root_hides_nothing() {
    let table = Table::from_mounts(vec![
        mount(1, 1, "/", "/"),
        mount(2, 1, "/", "/a"),
        mount(3, 1, "/", "/"),
    ]);
    assert_eq!([visible(&table, "/"), visible(&table, "/a")], [Some(1), Some(2)]);
}

#[test]
fn each_mount_on_a_deep_stack_makes_two_changes() {
    let mut table = Table::from_mounts(vec![mount(1, 0, "/", "/"), mount(2, 1, "/", "/a")]);
    for id in 3..=16_384 {
        table.put(mount(id, id - 1, "/", "/a"), &Cause::default());
        assert_eq!(changes(&mut table).count(), 2);
    }
    assert_eq!((visible(&table, "/a"), table.count_at(b"/a")), (Some(16_384), 16_383));
}

#[test]
fn refs_are_the_other_mounts_of_the_same_directory() {
    let table = Table::from_mounts(vec![
        mount(1, 0, "/", "/"),
        mount(2, 1, "/data", "/a"),
        mount(3, 1, "/data", "/b"),
        mount(4, 1, "/data/sub", "/c"),
    ]);
    let refs = |path: &str| {
        table.refs(path.as_bytes()).iter().map(|entry| entry.mount.id).collect::<Vec<_>>()
    };
    assert_eq!((refs("/a"), refs("/data"), refs("/b/sub")), (vec![3], vec![2, 3], vec![4]));
}

#[test]
fn parent_ids_in_a_circle_end_no_walk() {
    let mut table = Table::from_mounts(vec![mount(1, 2, "/", "/a"), mount(2, 1, "/", "/a/b")]);
    table.put(mount(3, 2, "/", "/a"), &Cause::default());
    assert_eq!(table.subtree(Uid(1)), [Uid(1), Uid(2), Uid(3)]);
}

/// Resolves `target` as the kernel does, and gives the id of the mount that it ends in. It steps
/// down from the root, and onto whatever is mounted on the way.
fn walk(table: &Table, target: &[u8]) -> u32 {
    let mut steps: Vec<&[u8]> = path::ancestors(target).collect();
    steps.pop();
    let all = table.select(|_| true);
    steps.iter().rev().fold(1, |mut id, step| {
        while let Some(top) =
            all.iter().find(|entry| entry.mount.parent == id && *entry.mount.target == **step)
        {
            id = top.mount.id;
        }
        id
    })
}

proptest! {
    #![proptest_config(mountscope_testing::seeded())]

    #[test]
    fn cover_agrees_with_a_path_walk(steps in vec((any::<bool>(), "(/[ab]){1,3}"), 1..40)) {
        let mut table = Table::from_mounts(vec![mount(1, 0, "/", "/")]);
        for ((add, target), id) in steps.iter().zip(2..) {
            let reached = walk(&table, target.as_bytes());
            if *add {
                table.put(mount(id, reached, "/", target), &Cause::default());
            } else if reached != 1 {
                for uid in table.subtree(Uid(reached.into())) {
                    table.remove(uid, &Cause::default());
                }
            }
            let entries = table.select(|_| true);
            let rebuilt = Table::from_mounts(entries.iter().rev().map(|entry| Mount::clone(&entry.mount)).collect());
            for entry in entries {
                prop_assert_eq!(entry.covered, walk(&table, &entry.mount.target) != entry.mount.id);
                prop_assert_eq!(entry.covered, rebuilt.entries[&entry.mount.uid].covered);
            }
        }
    }
}
