//! `run --auto-fix`.

use std::time::Instant;

use mountscope_tests::{Daemon, Sandbox, container::alone, host, wait_until};

use super::{Reader, data, detach, rclone};
use crate::diagnosis::support::{assert_says, raised, show};

#[scenario(Needs(Executor), Matrix)]
fn a_container_works_again_once_the_host_has_a_fresh_mount_until_it_has_died_too_often() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let [source, volume] = [data(&sandbox), sandbox.dir("volume")];
        let mut daemon = Daemon::start(&sandbox, &["--auto-fix", "rebind,unmount"]);
        let mut server = rclone(&source, &volume);
        let reader = Reader::start(&sandbox, &volume);
        // The last of these is beyond what the daemon does for one mount.
        for round in 1..=if host::is_guest() { 2 } else { 6 } {
            drop(server);
            if round == 1 {
                raised(&mut daemon, "fuse_disconnected", |_| true);
            }
            detach(&volume);
            server = rclone(&source, &volume);
            let mounted = Instant::now();
            wait_until("its event", || daemon.events_of("fix").len() == round);
            show(&format!("until repair {round}"), mounted.elapsed());
            let event = daemon.events_of("fix").pop().unwrap();
            assert_eq!(event["requested_by"]["pid"], daemon.pid());
            assert_eq!(reader.container.can("cat /data/file"), round < 6, "{event}");
            assert_says(&event, if round < 6 { "rebind done" } else { "has given up" });
        }
        reader.assert_missed_nothing();
    });
}
