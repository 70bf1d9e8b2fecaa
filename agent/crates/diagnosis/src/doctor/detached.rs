//! Finds what the kernel still holds for dead NFS servers: unflushed writes, which a reboot would lose,
//! and the other requests of filesystems whose mounts have gone, as after a lazy unmount.

use std::net::{IpAddr, SocketAddr};

use mountscope_bpf::kernel::Writes;
use mountscope_model::{
    answers::{
        OpenAlert, Unchecked,
        doctor::{Finding, Kind, Report},
    },
    event::AlertKind,
    table::{Dev, Entry},
    units,
};
use mountscope_sys::procfs::Procfs;
use tokio::time::Instant;

use crate::health::{SILENCE_TIMEOUT, UnflushedFilesystem, WriteWatch};

const REMEDY: &str = "bring the server back, and do not restart this node before that";

/// What is known of the NFS filesystems that have no mount in the home namespace.
#[derive(Default)]
pub struct Detached {
    unflushed: Vec<UnflushedFilesystem>,
    unchecked: Option<&'static str>,
}

/// `home` is the table.
pub async fn examine(
    watch: &WriteWatch,
    procfs: &Procfs,
    home: &[Entry],
    deadline: Instant,
) -> Detached {
    let unchecked = |reason| Detached { unflushed: Vec::new(), unchecked: Some(reason) };
    let unreadable = "whether a detached NFS mount has unflushed writes shows only to the probes, \
                      which need root and Linux 5.11 with BTF";
    let Some(filesystems) = watch.detached() else {
        let is_detached = |dev: &Dev| !home.iter().any(|entry| entry.mount.dev == *dev);
        let has_any = listed_in_procfs(procfs).iter().any(is_detached);
        return if has_any { unchecked(unreadable) } else { Detached::default() };
    };
    if deadline < Instant::now() + SILENCE_TIMEOUT
        && filesystems.iter().any(|dev| watch.has_unflushed(*dev))
    {
        return unchecked(
            "an NFS filesystem that is not mounted here has unflushed writes, and there was no time to \
             see whether its server takes them",
        );
    }
    let unflushed = watch.unflushed_among(&filesystems, SILENCE_TIMEOUT).await;
    let is_unreadable = |dev: &Dev| filesystems.contains(dev) && watch.writes_of(*dev).is_none();
    let unchecked = listed_in_procfs(procfs).iter().any(is_unreadable).then_some(unreadable);
    Detached { unflushed, unchecked }
}

/// The NFS filesystems that were mounted from our network namespace. Any user may read this list.
fn listed_in_procfs(procfs: &Procfs) -> Vec<Dev> {
    let text = procfs.read("self/net/nfsfs/volumes").unwrap_or_default();
    parse_volumes(&String::from_utf8_lossy(&text))
}

/// Reads the fourth column of `nfsfs/volumes`, which has the device numbers.
fn parse_volumes(text: &str) -> Vec<Dev> {
    let device = |line: &str| Dev::parse(line.split_whitespace().nth(3)?);
    text.lines().filter_map(device).collect()
}

impl Detached {
    /// `report` has the findings about the filesystems that are mounted, in any namespace.
    pub fn add_to(
        self,
        report: &mut Report,
        server_of: impl Fn(Dev) -> Option<SocketAddr>,
        writes_of: impl Fn(Dev) -> Option<Writes>,
        alerts: &[OpenAlert],
        home: &[Entry],
    ) {
        let mut named: Vec<IpAddr> = Vec::new();
        let mut mounted: Vec<Dev> = Vec::new();
        for finding in
            report.findings.iter_mut().filter(|finding| finding.kind == Kind::Unresponsive)
        {
            let Some(dev) = finding.filesystem else { continue };
            mounted.push(dev);
            named.extend(server_of(dev).map(|server| server.ip()));
            if let Some(writes) = writes_of(dev).filter(|writes| writes.are_unflushed()) {
                finding.message = format!("{}. It has {}", finding.message, describe(writes));
                finding.remedy = REMEDY.to_owned();
            }
        }
        for UnflushedFilesystem { dev, server, writes } in self.unflushed {
            named.push(server.ip());
            if !mounted.contains(&dev) {
                let message = format!(
                    "the NFS server {} does not answer, and a filesystem of it that is no longer mounted \
                     here has {}. They will overwrite what others write to those files meanwhile",
                    server.ip(),
                    describe(writes)
                );
                report.findings.push(Finding::new(Kind::Unresponsive, message, REMEDY));
            }
        }
        report.findings.extend(alerts.iter().filter_map(|alert| from_alert(alert, &named, home)));
        report.unchecked.extend(self.unchecked.map(Unchecked::because));
    }
}

fn describe(writes: Writes) -> String {
    match writes.files {
        0 => "unflushed writes".to_owned(),
        files => format!("unflushed writes to {}", units::counted(files as u64, "file")),
    }
}

/// The finding for a dead server that has no mount here, unless it is among those that are `named` already.
fn from_alert(
    OpenAlert { alert, .. }: &OpenAlert,
    named: &[IpAddr],
    home: &[Entry],
) -> Option<Finding> {
    let facts = Some(&alert.facts).filter(|_| alert.kind == AlertKind::NfsUnresponsive)?;
    let server = facts.server.as_ref()?;
    let is_named = server.parse().is_ok_and(|server| named.contains(&server));
    let message = format!(
        "the NFS server {server} does not answer. Nothing is mounted from it here, but the kernel still \
         has requests for it"
    );
    let remedy = "check the server and the network";
    let targets = facts.targets.as_ref()?;
    let is_mounted =
        home.iter().any(|entry| entry.mount.is_nfs() && targets.contains(&entry.mount.target));
    (!is_named && !is_mounted).then(|| Finding::new(Kind::Unresponsive, message, remedy))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        Detached, Finding, Kind, REMEDY, Report, SocketAddr, UnflushedFilesystem, Writes,
        parse_volumes,
    };
    use crate::fixtures::{alert, assert_says, dev, table};

    const UNFLUSHED: Writes = Writes { files: 2, are_in_flight: true, has_lost_some: false };

    fn server() -> SocketAddr {
        "192.0.2.1:2049".parse().unwrap()
    }

    /// A report with a finding about the filesystem 0:50.
    fn report_of(kind: Kind) -> Report {
        let finding = Finding {
            filesystem: Some(dev("0:50")),
            ..Finding::new(kind, "MESSAGE".to_owned(), "unmount it")
        };
        Report { findings: vec![finding], ..Report::default() }
    }

    fn detached(number: &str) -> Detached {
        let filesystem =
            UnflushedFilesystem { dev: dev(number), server: server(), writes: UNFLUSHED };
        Detached { unflushed: vec![filesystem], unchecked: None }
    }

    #[test]
    fn nobody_is_told_to_unmount_a_dead_server_that_has_unflushed_writes() {
        let direct = Writes { files: 0, ..UNFLUSHED };
        #[rustfmt::skip]
        let cases = [
            (Kind::Unresponsive, Some(UNFLUSHED), "MESSAGE. It has unflushed writes to 2 files", REMEDY),
            (Kind::Unresponsive, Some(direct), "MESSAGE. It has unflushed writes", REMEDY),
            (Kind::Unresponsive, Some(Writes::default()), "MESSAGE", "unmount it"),
            (Kind::Unresponsive, None, "MESSAGE", "unmount it"),
            (Kind::Stale, Some(UNFLUSHED), "MESSAGE", "unmount it"),
        ];
        for (kind, writes, message, remedy) in cases {
            let mut report = report_of(kind);
            Detached::default().add_to(&mut report, |_| Some(server()), |_| writes, &[], &[]);
            assert_eq!(report.findings[0].message, message);
            assert_eq!(report.findings[0].remedy, remedy);
        }
    }

    #[test]
    fn a_detached_filesystem_is_a_finding_unless_a_containers_mount_of_it_is_one() {
        for (number, findings, words) in
            [("0:51", 2, "no longer mounted here"), ("0:50", 1, "MESSAGE")]
        {
            let mut report = report_of(Kind::Unresponsive);
            detached(number).add_to(&mut report, |_| Some(server()), |_| None, &[], &[]);
            assert_eq!(report.findings.len(), findings, "{number}");
            assert_says(&report.findings[findings - 1].message, words);
        }
    }

    #[test]
    fn an_alert_adds_a_dead_server_only_if_no_finding_or_mount_shows_it() {
        let nfs = "2 1 0:50 / /data rw - nfs4 server:/export rw";
        let tmpfs = "2 1 0:60 / /data rw - tmpfs tmpfs rw";
        #[rustfmt::skip]
        let cases = [
            ("nfs_unresponsive", "192.0.2.2", tmpfs, true),
            ("nfs_unresponsive", "192.0.2.2", nfs, false),
            ("nfs_unresponsive", "192.0.2.1", tmpfs, false),
            ("smb_unresponsive", "192.0.2.2", tmpfs, false),
        ];
        for (kind, address, mount, is_added) in cases {
            let alerts = [alert(json!({"kind": kind, "server": address, "targets": ["/data"]}))];
            let home = table(&[mount]).select(|_| true);
            let mut report = Report::default();
            detached("0:51").add_to(&mut report, |_| None, |_| None, &alerts, &home);
            assert_eq!(
                report.findings.len(),
                1 + usize::from(is_added),
                "{kind} of {address}, with {mount}"
            );
        }
    }

    #[test]
    fn the_kernels_list_of_nfs_volumes_gives_their_device_numbers() {
        let text = "NV SERVER   PORT DEV          FSID                              FSC\n\
                    v4 c0000201  801 0:53         8f3a:0                            no\n\
                    v3 c0000202  801 0:1054       1:0                               no\n\
                    v4\n";
        assert_eq!(parse_volumes(text), [dev("0:53"), dev("0:1054")]);
    }
}
