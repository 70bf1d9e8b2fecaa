//! `unresponsive` and `writes_unflushed`: a server does not answer, or has not taken a volume's writes.
//!
//! Each filesystem has a finding, and those of one NFS server share an alert. The kernel can go on holding requests
//! and writes for a server after the last mount has gone, and that is a finding too, with no targets.

use std::{net::SocketAddr, time::Duration};

use mountscope_bpf::kernel::Writes;
use mountscope_engine::{
    detect::SilentServer,
    findings::{Affected, AlertPlan, Draft, Id},
};
use mountscope_model::{
    event::{AlertKind, Facts, FindingKind, Text},
    fstype::{Driver, server_in},
    remedy::Remedy,
    table::Dev,
    units,
};

use super::{
    Evidence,
    filesystems::{self, Case},
};
use crate::health::{LostWrites, Part, Situation, WaitingWrites, is_same_server, revive_server};

const OVERWRITES: &str = "The kernel sends them when the server is back, over anything that was \
                          written elsewhere meanwhile";

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let cases = filesystems::cases(evidence)
        .into_iter()
        .filter(|case| case.fault.kind() == FindingKind::Unresponsive);
    let mut drafts: Vec<Draft> = cases.filter_map(|case| of_filesystem(&case, evidence)).collect();
    for waiting in evidence.checker.writes.waiting() {
        match drafts.iter_mut().find(|draft| draft.affected.filesystem == Some(waiting.dev)) {
            Some(draft) => draft.alerts.extend(alerts_for(&waiting)),
            None => drafts.push(of_writes(&waiting, evidence)),
        }
    }
    for server in evidence.filesystems.silent_servers.iter().filter(|server| server.is_asked) {
        if !drafts
            .iter()
            .flat_map(|draft| &draft.alerts)
            .any(|alert| alert.subject == Id::of(server.address))
        {
            drafts.push(of_server(server, evidence));
        }
    }
    drafts.extend(evidence.checker.writes.lately_lost().into_iter().map(of_lost_writes));
    drafts
}

fn of_filesystem(case: &Case<'_>, evidence: &Evidence<'_>) -> Option<Draft> {
    let mount = case.details.last_mount.as_deref();
    let nfs_server = mount.and_then(|mount| evidence.checker.nfs_server_of(mount));
    let named_server = mount
        .and_then(|mount| server_in(mount.source.as_ref()?))
        .map(|name| Text::copy(name).to_string());
    let (kind, server) = match case.verdict.driver {
        Driver::Nfs => {
            (AlertKind::NfsUnresponsive, nfs_server.map(name_of).or(named_server.clone()))
        }
        Driver::Smb => (AlertKind::SmbUnresponsive, named_server.clone()),
        Driver::Fuse => (AlertKind::FuseUnresponsive, None),
        _ => (FindingKind::Unresponsive.alert(), None),
    };
    let protocol = match case.verdict.driver {
        Driver::Nfs => "NFS ",
        Driver::Smb => "SMB ",
        Driver::Fuse => "FUSE ",
        _ => "",
    };
    let server = format!("its {protocol}server {}", server.unwrap_or_default());
    let writes = nfs_server
        .and_then(|_| evidence.checker.writes.writes_of(case.dev))
        .filter(|writes| writes.are_unflushed());
    let mut draft = case.draft(evidence, server.trim_end(), writes.is_some())?;
    if draft.affected.is_empty() {
        draft.problem.push_str(
            ". Nothing has it mounted any more, but requests still wait for that server and keep it alive",
        );
    }
    draft.problem.extend(writes.map(|writes| {
        format!(". That server has not taken its {}. {OVERWRITES}", describe(writes))
    }));
    // A FUSE server under load that has become slow looks silent until its first slow request is done.
    let was_steady = |began| evidence.checker.progress.was_steady_until(case.dev, began);
    let may_be_slow = case.verdict.driver == Driver::Fuse && draft.began.is_some_and(was_steady);
    let after = evidence.engine.stuck_after() * if may_be_slow { 3 } else { 1 };
    draft.alerts[0] = AlertPlan { kind, subject: draft.id, after: Some(after), target: None };
    match nfs_server {
        Some(address) => name_nfs_server(&mut draft, address, evidence),
        None => {
            draft.facts.waiting = Some(case.details.waiting_requests);
            draft.facts.server = named_server.filter(|_| kind != AlertKind::FuseUnresponsive);
        }
    }
    Some(draft)
}

/// Makes the first of a draft's alerts that of its NFS server.
fn name_nfs_server(draft: &mut Draft, address: SocketAddr, evidence: &Evidence<'_>) {
    let silent = evidence
        .filesystems
        .silent_servers
        .iter()
        .find(|server| is_same_server(address, server.address));
    let address = silent.map_or(address, |server| server.address);
    draft.alerts[0].kind = AlertKind::NfsUnresponsive;
    draft.alerts[0].subject = Id::of(address);
    draft.began = draft.began.or(silent.map(|server| server.since));
    draft.facts.server = Some(address.ip().to_string());
    draft.facts.port = Some(address.port()).filter(|port| *port != 0);
    draft.facts.waiters = Some(silent.map(|server| server.waiters.clone()).unwrap_or_default());
}

fn of_writes(waiting: &WaitingWrites, evidence: &Evidence<'_>) -> Draft {
    let WaitingWrites { dev, server, targets, is_server_back } = waiting;
    let writes = evidence
        .checker
        .writes
        .writes_of(*dev)
        .map_or_else(|| "unflushed writes".to_owned(), describe);
    let whom = server.map_or("its NFS server".to_owned(), |server| {
        format!("its NFS server {}", name_of(server))
    });
    let is_mounted = evidence.engine.last_table(|table| table.of_dev(*dev).next().is_some());
    let targets = Vec::from_iter(targets.iter().cloned());
    let is_in_scope = !evidence.is_home_only || !targets.is_empty();
    let affected = if is_mounted {
        Affected::at_home(targets)
    } else {
        Affected { former_targets: targets, ..Affected::default() }
    };
    let mut draft = if is_mounted || *is_server_back {
        let problem = format!("{whom} has not taken its {writes} yet. {OVERWRITES}");
        let facts = Facts {
            server: server.map(|at| at.ip().to_string()),
            port: server.map(|at| at.port()),
            ..Facts::default()
        };
        Draft {
            alerts: Vec::new(),
            facts,
            ..Draft::new(FindingKind::WritesUnflushed, dev, problem)
        }
    } else {
        // This has the id of the finding that the filesystem had while it was mounted.
        let problem = format!("{whom} does not answer, and it has {writes}. {OVERWRITES}");
        let mut draft = Draft::new(FindingKind::Unresponsive, (dev, None::<&Part>), problem);
        server.iter().for_each(|server| name_nfs_server(&mut draft, *server, evidence));
        draft.alerts[0].after = draft.began.map(|_| evidence.engine.stuck_after());
        draft
    };
    draft.alerts.extend(alerts_for(waiting));
    draft.remedies = revive_server(
        *dev,
        Driver::Nfs,
        &Situation { has_unflushed_writes: true, ..Situation::default() },
    );
    Draft { is_in_scope, ..draft.headed_by(Affected { filesystem: Some(*dev), ..affected }, None) }
}

/// Each volume that is held back has an alert of its own, which its claim gets as an Event.
fn alerts_for(
    WaitingWrites { dev, targets, .. }: &WaitingWrites,
) -> impl Iterator<Item = AlertPlan> {
    let unnamed = targets.is_empty().then_some(None);
    targets.iter().cloned().map(Some).chain(unnamed).map(move |target| AlertPlan {
        kind: FindingKind::WritesUnflushed.alert(),
        subject: Id::of((dev, &target)),
        after: Some(Duration::ZERO),
        target,
    })
}

fn of_server(server: &SilentServer, evidence: &Evidence<'_>) -> Draft {
    let problem = format!(
        "the NFS server {} does not answer. No path leads to it here, but the kernel has requests for it",
        name_of(server.address)
    );
    let mut draft = Draft::new(FindingKind::Unresponsive, server.address, problem);
    name_nfs_server(&mut draft, server.address, evidence);
    let departed = evidence.engine.departures_since(server.since);
    let its_own = departed
        .iter()
        .filter(|mount| mount.nfs_server().is_some_and(|own| is_same_server(own, server.address)));
    draft.affected.former_targets = its_own.map(|mount| mount.target.clone()).collect();
    draft.is_in_scope = !evidence.is_home_only || !draft.affected.former_targets.is_empty();
    draft.remedies = revive_server(Dev::default(), Driver::Nfs, &Situation::default());
    draft
}

fn of_lost_writes(LostWrites { target, warning, time }: LostWrites) -> Draft {
    let problem = format!("the pod's volume was detached so that the pod can go, and {warning}");
    Draft {
        remedies: vec![Remedy::advice("check the files that the pod wrote last")],
        affected: Affected::at_home(vec![target.clone()]),
        facts: Facts { target: Some(target.clone()), ..Facts::default() },
        began: Some(time),
        ..Draft::new(FindingKind::WritesUnflushed, target, problem)
    }
}

fn name_of(server: SocketAddr) -> String {
    if [0, 2049].contains(&server.port()) {
        server.ip().to_string()
    } else {
        format!("{} (port {})", server.ip(), server.port())
    }
}

fn describe(writes: Writes) -> String {
    match writes.files {
        0 => "unflushed writes".to_owned(),
        files => format!("unflushed writes to {}", units::counted(files as u64, "file")),
    }
}
