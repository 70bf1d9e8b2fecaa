//! Describes the server of a filesystem: an NFS or an SMB server, a Ceph cluster, or the processes that serve FUSE.

use mountscope_bpf::{
    kernel::CephState,
    probes::fuse_servers::{Ending, ServerExit},
};
use mountscope_model::{
    event::{FindingKind, Layer, LayerKind, Process, Text},
    fstype::{Driver, server_in},
    remedy::Remedy,
    table::{Dev, Mount},
    units,
};
use mountscope_sys::clock;

use super::{Assembler, Node};
use crate::health::Fault;

impl Assembler<'_> {
    /// `faults` are the kinds of the filesystem's findings.
    pub(super) fn servers(&self, dev: Dev, mount: &Mount, faults: &[FindingKind]) -> Vec<Node> {
        let named = || Some(Text::copy(server_in(mount.source.as_ref()?)?).to_string());
        match mount.fs_type().driver {
            Driver::Fuse => self.fuse_servers(dev, faults),
            Driver::Nfs => {
                let address = self
                    .evidence
                    .checker
                    .nfs_server_of(mount)
                    .map(|server| server.ip().to_string());
                vec![self.file_server(LayerKind::NfsServer, address.or_else(named), dev, faults)]
            }
            Driver::Smb => vec![self.file_server(LayerKind::SmbServer, named(), dev, faults)],
            _ => {
                let state =
                    self.evidence.engine.kernel().and_then(|kernel| kernel.ceph_of_filesystem(dev));
                Vec::from_iter(state.map(|state| self.ceph(&state, faults)))
            }
        }
    }

    /// The finding's own words say what is wrong with it, unless more is known.
    fn file_server(
        &self,
        kind: LayerKind,
        name: Option<String>,
        dev: Dev,
        faults: &[FindingKind],
    ) -> Node {
        let node = |state: &str| {
            Node::new(kind, name.clone().unwrap_or_else(|| Layer::UNKNOWN_NAME.to_owned()), state)
        };
        let is_known = self
            .evidence
            .filesystems
            .any_mount_of(dev)
            .is_some_and(|mount| self.evidence.filesystems.is_known(&mount));
        match faults.first() {
            Some(FindingKind::Unresponsive) => match self.abandoned_network_of(dev) {
                Some(network) => node("unreachable from a network namespace with no process").broken(
                    None,
                    format!(
                        "cannot be reached, because this was mounted from the network namespace {network}, \
                         which has no process left. That happens when a driver's pod is restarted"
                    ),
                    vec![Remedy::advice(
                        "delete the pods that use it or unmount it, so that it is mounted afresh, and run that \
                         driver with hostNetwork",
                    )],
                ),
                None => node("not answering").broken(None, "", Vec::new()),
            },
            Some(FindingKind::Denied) => node("refusing this node").broken(None, "", Vec::new()),
            Some(FindingKind::Stale) => node("without this directory").broken(None, "", Vec::new()),
            _ => node(if is_known { "answering" } else { "not asked" }),
        }
    }

    fn abandoned_network_of(&self, dev: Dev) -> Option<u32> {
        let kernel = self.evidence.engine.kernel()?;
        let in_use = self.networks_in_use.get_or_init(|| kernel.networks_in_use()).as_ref()?;
        kernel.network_of(dev).filter(|network| !in_use.contains(network))
    }

    pub(super) fn ceph(&self, state: &CephState, faults: &[FindingKind]) -> Node {
        let digits = format!("{:032x}", u128::from_be_bytes(state.cluster));
        let name = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]).join("-");
        let node = |state: &str| Node::new(LayerKind::Ceph, &name, state);
        if faults.first() == Some(&FindingKind::Denied) {
            return node("blocklisted").broken(None, "", Vec::new());
        }
        let long = |since| {
            Some(clock::monotonic() - since)
                .filter(|age| *age >= self.evidence.engine.stuck_after())
        };
        let of_mds =
            state.waits_for_mds.and_then(long).map(|age| (age, "its metadata server".to_owned()));
        let of_osd = state.waits_for_osd.and_then(|(since, osd)| {
            Some((
                long(since)?,
                osd.map_or("an OSD that is down".to_owned(), |osd| format!("osd.{osd}")),
            ))
        });
        let Some((age, daemon)) = of_mds.max(of_osd) else { return node("connected") };
        let predicate =
            format!("has left a request to {daemon} unanswered for {}", units::elapsed(age));
        let remedy = Remedy::command(
            "check the cluster, and the network to that daemon",
            "ceph health detail",
        );
        node(&format!("waiting for {daemon}")).broken(None, predicate, vec![remedy])
    }

    fn fuse_servers(&self, dev: Dev, faults: &[FindingKind]) -> Vec<Node> {
        let node = |process: &Process, state: &str| {
            let mut node = Node::new(LayerKind::FuseServer, process, state);
            node.layer.pod = self.evidence.engine.names().workload_in(process.cgroup.as_ref()).pod;
            node.layer.process = Some(process.clone());
            node
        };
        let (holders, exit) = self.evidence.fuse_servers.of(dev);
        let of_exit = |ServerExit { server, how, .. }: &ServerExit, more: &str| {
            let (verb, advice) = match how {
                Ending::Code(_) => ("has", "see in that server's log why it has exited"),
                Ending::Signal(_) => (
                    "was",
                    "see in that server's log whether it has crashed, or find out what has sent that signal",
                ),
                Ending::OutOfMemory => {
                    ("was", "give that server more memory, as by raising its container's limit")
                }
            };
            node(&server.process, &how.to_string()).broken(
                None,
                format!("{verb} {how}{more}"),
                vec![Remedy::advice(advice)],
            )
        };
        if self.evidence.filesystems.faults_of(dev).any(|fault| *fault == Fault::Disconnected) {
            let aborted = holders.first().map(|server| {
                node(&server.process, "disconnected").broken(
                    None,
                    "still runs, but its connection has been aborted or closed",
                    Vec::new(),
                )
            });
            let unseen = || {
                Node::new(LayerKind::FuseServer, "of unknown name", "exited").broken(
                    None,
                    "",
                    Vec::new(),
                )
            };
            return vec![exit.map(|exit| of_exit(exit, "")).or(aborted).unwrap_or_else(unseen)];
        }
        let is_hung = faults
            .iter()
            .any(|kind| matches!(kind, FindingKind::Unresponsive | FindingKind::Blocked));
        // A process that hands its connection on, or becomes a daemon, exits with 0.
        let crashed = exit.filter(|exit| is_hung && exit.how != Ending::Code(0));
        let crashed =
            crashed.map(|exit| of_exit(exit, ", but another process keeps its connection open"));
        let of_holder = |process: &Process| {
            let state = process.pid.and_then(|pid| self.evidence.procfs.stat_column(pid, 3));
            match (state.as_deref(), process.pid) {
                (Some("T"), Some(pid)) => {
                    let remedy = Remedy::command(
                        "unless it was stopped on purpose, let that server go on",
                        format!("kill -CONT {pid}"),
                    );
                    node(process, "stopped").broken(
                        None,
                        "has been stopped by a signal",
                        vec![remedy],
                    )
                }
                (Some("t"), _) => node(process, "stopped").broken(
                    None,
                    "has been stopped by a debugger",
                    Vec::new(),
                ),
                _ if is_hung && crashed.is_none() => {
                    node(process, "not answering").broken(None, "does not answer", Vec::new())
                }
                _ => node(process, "running"),
            }
        };
        let holders = Vec::from_iter(holders.iter().map(|server| of_holder(&server.process)));
        crashed.into_iter().chain(holders).collect()
    }
}
