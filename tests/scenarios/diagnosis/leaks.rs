//! `mount_leak`, and the finding of the same name.

use std::{
    process,
    sync::atomic::{AtomicU32, Ordering},
};

use mountscope_tests::{Daemon, Sandbox, container::alone, eventually, mounts, while_repeating};
use serde_json::json;

use super::support::{all_alerts, cleared, doctor, list, raised};

#[test]
fn mounts_that_mostly_stay_are_a_leak_and_those_that_come_and_go_are_not() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let mut daemon = Daemon::start(&sandbox, &[]);
        let made = AtomicU32::new(0);
        let leaked = |number| sandbox.path(&format!("jobs/job-{number}/scratch"));
        let work = || {
            let number = made.fetch_add(1, Ordering::Relaxed);
            let tidy = |number| sandbox.path(&format!("tidy/{number}"));
            [leaked(number), tidy(2 * number), tidy(2 * number + 1)]
                .into_iter()
                .for_each(mounts::tmpfs);
            [tidy(2 * number), tidy(2 * number + 1)].into_iter().for_each(mounts::unmount);
            if number.is_multiple_of(10) {
                mounts::unmount(leaked(number));
            }
            // This keeps the pace down to what the daemon can follow.
            daemon.check("/");
            std::thread::sleep(std::time::Duration::from_millis(20));
        };
        let elsewhere = sandbox.own("no.sock");
        while_repeating(&[&work], || {
            eventually("the alert", || list(&daemon.status()["alerts"]).first().cloned());
            for socket in [sandbox.socket(), elsewhere] {
                let (_, report) = doctor(&sandbox, &["--socket", socket.to_str().unwrap()]);
                let kinds: Vec<_> =
                    list(&report["findings"]).iter().map(|finding| &finding["kind"]).collect();
                assert_eq!(kinds, ["leak"], "{report}");
                assert!(
                    report["findings"][0]["targets"][0].as_str().unwrap().ends_with("/scratch")
                );
            }
        });
        let alert = raised(&mut daemon, "mount_leak", |_| true);
        assert_eq!(alert["process"]["pid"], process::id());
        assert!(alert["alert"]["pattern"].as_str().unwrap().ends_with("/work/jobs/*/*"), "{alert}");
        let made = made.into_inner();
        assert_eq!(daemon.status()["alerts"][0]["count"], json!(made - made.div_ceil(10)));
        mounts::unmount(leaked(1));
        assert_eq!(doctor(&sandbox, &[]).1["findings"][0]["kind"], "leak");
        (2..made)
            .filter(|number| number % 10 != 0)
            .for_each(|number| mounts::unmount(leaked(number)));
        cleared(&mut daemon, &alert);
        assert_eq!(all_alerts(&mut daemon).len(), 1);
    });
}
