//! How `status`, `why`, `list` and `doctor` show findings, pods and containers.

use std::fs;

use mountscope_tests::{
    Daemon, Sandbox,
    container::{Container, alone},
    faults, mounts,
};
use serde_json::{Value, json};

use super::{await_findings, start};
use crate::diagnosis::support::{POD, doctor, list, name_the_pod, summary, why_alone};

#[test]
fn a_pod_is_found_by_its_bare_name_unless_that_is_ambiguous() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let logs = name_the_pod(&sandbox);
        let others = [("shop_web", POD.replace('0', "a")), ("blog_web", POD.replace('0', "b"))];
        others
            .iter()
            .for_each(|(name, uid)| fs::create_dir(format!("{logs}/{name}_{uid}")).unwrap());
        let [own, foreign] = [POD, &others[0].1].map(|uid| {
            let volume = sandbox.path(&format!("pods/{uid}/volumes/kubernetes.io~csi/data/mount"));
            mounts::tmpfs_with(&volume, "size=4k");
            faults::fill(&volume);
            volume
        });
        let run = |arguments: &[&str]| {
            sandbox.command(arguments).env("MOUNTSCOPE_POD_LOGS", &logs).output().unwrap()
        };
        let check = || {
            let why = why_alone(&sandbox, &["--pod", "db-0"]);
            assert_eq!(
                (&why["pod"]["uid"], summary(&why)),
                (&json!(POD), json!([["full", [own], []]]))
            );
            assert_eq!(
                summary(&doctor(&sandbox, &["--pod", "shop/web"]).1),
                json!([["full", [foreign], []]])
            );
            assert_eq!(doctor(&sandbox, &["--pod", "blog/web"]).0, 0);
            let listed: Value =
                serde_json::from_slice(&run(&["list", "--json", "--pod", "db-0"]).stdout).unwrap();
            assert_eq!(
                Vec::from_iter(list(&listed["mounts"]).iter().map(|mount| &mount["target"])),
                [&json!(own)]
            );
            for command in ["why", "doctor", "list"] {
                for (flag, words) in [
                    ("--pod=web", "one of blog/web, shop/web"),
                    ("--pod=db", "no pod db "),
                    ("--pvc=data", "--kubernetes"),
                ] {
                    let output = run(&[command, flag]);
                    assert!(
                        output.status.code() == Some(1)
                            && String::from_utf8_lossy(&output.stderr).contains(words),
                        "{output:?}"
                    );
                }
            }
        };
        check();
        let _daemon = start(&sandbox);
        check();
    });
}

#[test]
fn status_begins_with_the_findings_and_why_names_the_containers() {
    alone(|| {
        let sandbox = Sandbox::enter();
        let daemon = Daemon::start(&sandbox, &[]);
        let volume = sandbox.path("volume");
        mounts::tmpfs_with(&volume, "size=4k");
        let container = Container::runc(&sandbox, &[(&volume, "/data")]);
        assert!(sandbox.stdout(&["status"]).starts_with("No findings are open."));
        let text = sandbox.stdout(&["why", "--timeout=60s", &volume]);
        assert!(
            !text.contains("Nothing holds it") && text.contains(&container.pid.to_string()),
            "{text}"
        );

        faults::fill(&volume);
        await_findings(&daemon, &json!([["full", [volume], ["/data"]]]));
        assert!(sandbox.stdout(&["status"]).starts_with(&format!("full: {volume} ")));
        assert!(
            sandbox
                .stdout(&["why", &volume])
                .contains(&format!("/data in sleep[{}]", container.pid))
        );
        let view: Value = serde_json::from_str(
            sandbox.stdout(&["top", "--json", "--for=1ms"]).lines().last().unwrap(),
        )
        .unwrap();
        assert_eq!(summary(&view), json!([["full", [volume], ["/data"]]]));
    });
}
