//! Folds the findings of all the nodes into problems, so that one cause is one row.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use mountscope_model::{
    answers::{Finding, doctor::Report},
    event::{Claim, FindingKind, Layer, LayerKind, Pod, Time},
};
use mountscope_terminal::findings;

use crate::asking::Answer;

pub struct Problem<'a> {
    /// The first of its findings, whose words stand for all.
    pub finding: Finding,
    /// The node of that finding.
    pub node: &'a str,
    pub nodes: BTreeSet<&'a str>,
    pub pods: BTreeSet<Pod>,
    pub claims: BTreeSet<Claim>,
    /// When it began, and whether that may have been much earlier.
    pub since: Option<(Time, bool)>,
}

/// The worst comes first, and among equals the one with the most pods.
pub fn fold(answers: &[Answer<Report>]) -> Vec<Problem<'_>> {
    let mut problems = Vec::<Problem<'_>>::new();
    let mut places = HashMap::<(FindingKind, LayerKind, String), usize>::new();
    for Answer { node, report } in answers {
        for finding in findings::by_cause(&report.findings) {
            let shared = finding.cause.as_ref().filter(|cause| is_the_same_on_every_node(cause));
            let key = shared.map(|cause| (finding.kind, cause.kind, cause.name.clone()));
            let place =
                key.map_or(problems.len(), |key| *places.entry(key).or_insert(problems.len()));
            let pods = BTreeSet::from_iter(finding.pods.iter().cloned());
            // One node may know a claim's uid while another does not yet.
            let claims = BTreeSet::from_iter(
                finding.claims.iter().map(|claim| Claim { uid: None, ..claim.clone() }),
            );
            // Without a daemon, a fault is first seen when it is asked about.
            let since = finding.since.map(|since| (since, report.checked.watched_ns.is_some()));
            match problems.get_mut(place) {
                None => problems.push(Problem {
                    finding,
                    node,
                    nodes: [&**node].into(),
                    pods,
                    claims,
                    since,
                }),
                Some(problem) => {
                    problem.nodes.insert(node);
                    problem.pods.extend(pods);
                    problem.claims.extend(claims);
                    problem.since = problem.since.into_iter().chain(since).min();
                }
            }
        }
    }
    problems.sort_by_key(|problem| (problem.finding.kind, Reverse(problem.pods.len())));
    problems
}

/// `/dev/sdb` is another disk on each node, and so is a server on the loopback, such as the proxy of an EFS mount.
fn is_the_same_on_every_node(cause: &Layer) -> bool {
    let is_server = matches!(
        cause.kind,
        LayerKind::NfsServer
            | LayerKind::SmbServer
            | LayerKind::Ceph
            | LayerKind::Iscsi
            | LayerKind::Rbd
    );
    let is_local = cause.name.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    is_server && !is_local && !["localhost", Layer::UNKNOWN_NAME].contains(&&*cause.name)
}
