//! Finds the mount calls that are stuck, also those that began before any daemon was there to see them.

use std::time::Duration;

use mountscope_engine::Handle;
use mountscope_model::{
    answers::{
        OpenAlert, Unchecked,
        doctor::{ContainerMount, Finding, Kind, Report},
    },
    event::{AlertKind, Workload},
    units,
};
use mountscope_worker::{Pool, WorkerError, findings::SleepingCall, protocol::FindSleepingCalls};
use tokio::time::{Instant, sleep};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const REMEDY: &str = "fix the filesystem, device or server that it waits for, which another finding may \
                      name; do not detach a disk whose unmount has not returned";

pub async fn examine(
    engine: &Handle,
    workers: &Pool,
    alerts: &[OpenAlert],
    deadline: Instant,
) -> Report {
    let mut report = Report::default();
    let alerts = || alerts.iter().filter(|open| open.alert.kind == AlertKind::CallStuck);
    let home_ns = engine.coverage().home_ns;
    let finding = |call: &SleepingCall, age: &str| {
        finding(call, age, home_ns, engine.names().workload_in(call.process.cgroup.as_ref()))
    };
    for open in alerts() {
        let age = units::duration(open.alert.facts.age_ns.unwrap_or(0));
        report.findings.extend(call_of(open).map(|call| finding(&call, &age)));
    }
    let has_alert = |call: &SleepingCall| {
        alerts()
            .any(|open| open.process.as_ref().and_then(|process| process.tid) == call.process.tid)
    };
    let stuck_after = engine.passive_checks().stuck_after();
    match watch(workers, has_alert, stuck_after, deadline).await {
        Ok(calls) => {
            let age = format!("at least {}", units::duration(stuck_after.as_nanos() as u64));
            report.findings.extend(calls.iter().map(|call| finding(call, &age)));
        }
        Err(WorkerError::Stopped) => {
            report.unchecked.push(Unchecked::because(
                "the time ran out before stuck mount calls could be ruled out",
            ));
        }
        Err(error) => report
            .unchecked
            .push(Unchecked::because(format!("cannot look for stuck mount calls: {error}"))),
    }
    report
}

/// Gives the calls that stay asleep from now until `stuck_after` has passed. It returns as soon as there
/// is none left.
async fn watch(
    workers: &Pool,
    is_known: impl Fn(&SleepingCall) -> bool,
    stuck_after: Duration,
    deadline: Instant,
) -> Result<Vec<SleepingCall>, WorkerError> {
    let mut calls = workers.run_until(FindSleepingCalls, deadline).await?;
    calls.retain(|call| !is_known(call));
    let began = Instant::now();
    while !calls.is_empty() && began.elapsed() < stuck_after {
        sleep(POLL_INTERVAL).await;
        let still = workers.run_until(FindSleepingCalls, deadline).await?;
        calls.retain(|call| still.contains(call));
    }
    Ok(calls)
}

/// The call that a `call_stuck` alert is about.
fn call_of(open: &OpenAlert) -> Option<SleepingCall> {
    let facts = &open.alert.facts;
    Some(SleepingCall {
        process: open.process.clone()?,
        syscall: facts.syscall?,
        target: facts.target.clone(),
        mnt_ns: facts.mnt_ns?,
        sleeps: 0,
    })
}

/// `workload` is that of the caller, and matters only outside the home namespace.
fn finding(call: &SleepingCall, age: &str, home_ns: u32, workload: Workload) -> Finding {
    let SleepingCall { process, syscall, target, mnt_ns, .. } = call;
    let place = target.as_ref().map(|target| format!(" on {target}")).unwrap_or_default();
    let message = format!("{syscall}{place} by {process} has not returned for {age}");
    let finding = Finding::new(Kind::CallStuck, message, REMEDY);
    if *mnt_ns == home_ns {
        return finding.on(Vec::from_iter(target.clone()), Vec::new());
    }
    let container = ContainerMount {
        mnt_ns: *mnt_ns,
        pid: process.pid.unwrap_or(0),
        name: process.comm.clone(),
        target: target.clone().unwrap_or_default(),
        pod: workload.pod,
        container: workload.container,
    };
    finding.on(Vec::new(), vec![container])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Workload, call_of, finding};
    use crate::fixtures::{alert, summary};

    #[test]
    fn a_stuck_call_is_placed_in_its_callers_namespace() {
        let home_ns = 1;
        #[rustfmt::skip]
        let cases = [
            (home_ns, Some("/data"), "call_stuck /data", "umount2 on /data by umount[7] has not returned for 5s"),
            (home_ns, None, "call_stuck", "umount2 by umount[7] has not returned for 5s"),
            (2, Some("/data"), "call_stuck 7:/data", "umount2 on /data by umount[7] has not returned for 5s"),
        ];
        for (mnt_ns, target, expected, message) in cases {
            let open = alert(json!({
                "kind": "call_stuck", "syscall": "umount2", "target": target, "mnt_ns": mnt_ns,
                "process": {"pid": 7, "comm": "umount"},
            }));
            let finding = finding(&call_of(&open).unwrap(), "5s", home_ns, Workload::default());
            assert_eq!(summary(&finding), expected);
            assert_eq!(finding.message, message);
        }
    }
}
