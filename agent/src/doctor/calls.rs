//! Finds the mount calls that are stuck, also those that began before any daemon was there to see them.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::report::{ContainerMount, Finding, Kind, Report};
use crate::{
    answers::{OpenAlert, Unchecked},
    engine::Handle,
    event::{AlertKind, Process, Text, Workload},
    units,
    worker::{Pool, WorkerError, findings::SleepingCall, protocol::FindSleepingCalls},
};

const LOOK_PERIOD: Duration = Duration::from_millis(100);
const REMEDY: &str = "mend the filesystem, device or server that it waits for, which another finding may \
                      name; do not detach a disk whose unmount has not returned";

pub async fn examine(
    engine: &Handle,
    workers: &Pool,
    alerts: &[OpenAlert],
    deadline: Instant,
) -> Report {
    let mut report = Report::default();
    let alerts = || alerts.iter().filter(|open| open.alert.kind == AlertKind::CallStuck);
    for OpenAlert { alert, process, .. } in alerts() {
        let facts = &alert.facts;
        if let (Some(process), Some(syscall), Some(mnt_ns)) = (process, facts.syscall, facts.mnt_ns)
        {
            let call = SleepingCall {
                process: process.clone(),
                syscall,
                target: facts.target.clone(),
                mnt_ns,
                sleeps: 0,
            };
            report.findings.push(finding(
                &call,
                &units::duration(facts.age_ns.unwrap_or(0)),
                engine,
            ));
        }
    }
    let has_alert = |call: &SleepingCall| {
        alerts().any(|it| it.process.as_ref().and_then(|it| it.tid) == call.process.tid)
    };
    let stuck_after = engine.vitals.stuck_after();
    match watch(workers, has_alert, stuck_after, deadline).await {
        Ok(calls) => {
            let age = format!("at least {}", units::duration(stuck_after.as_nanos() as u64));
            report.findings.extend(calls.iter().map(|call| finding(call, &age, engine)));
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
        sleep(LOOK_PERIOD).await;
        let still = workers.run_until(FindSleepingCalls, deadline).await?;
        calls.retain(|call| still.contains(call));
    }
    Ok(calls)
}

fn finding(call: &SleepingCall, age: &str, engine: &Handle) -> Finding {
    let SleepingCall { process, syscall, target, mnt_ns, .. } = call;
    let place = target.as_ref().map(|target| format!(" on {target}")).unwrap_or_default();
    let message = format!("{syscall}{place} by {process} has not returned for {age}");
    let finding = Finding::new(Kind::CallStuck, message, REMEDY);
    if *mnt_ns == engine.coverage.home_ns {
        return finding.on(Vec::from_iter(target.clone()), Vec::new());
    }
    let (Process { pid, comm, cgroup, .. }, target) =
        (process, target.clone().unwrap_or_else(Text::default));
    let Workload { pod, container, .. } = engine.workload_in(cgroup.as_ref());
    let container = ContainerMount {
        mnt_ns: *mnt_ns,
        pid: pid.unwrap_or(0),
        name: comm.clone(),
        target,
        pod,
        container,
    };
    finding.on(Vec::new(), vec![container])
}
