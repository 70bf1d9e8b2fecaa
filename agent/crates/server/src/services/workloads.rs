//! What `--pod` and `--pvc` do: finds the pod or the claim that a person has named, and narrows the answers of
//! `list`, `doctor` and `why` to it.

use std::{collections::BTreeSet, time::Duration};

use futures_util::future::try_join_all;
use mountscope_diagnosis::{Examination, why::WhyError};
use mountscope_engine::{
    Fields, View,
    findings::{FindingReport, Shown},
    workload::Owner,
};
use mountscope_model::{
    answers::{
        Position,
        doctor::Report,
        why::{Question, WorkloadWhy},
    },
    event::{Pod, Text},
    requests::{Selection, WorkloadName},
    table::Entry,
};

use super::{Services, report_of};

const MAX_VOLUMES: usize = 100;
/// How many of the candidates for an ambiguous name are listed.
const MAX_CANDIDATES: usize = 10;

#[derive(Debug, thiserror::Error)]
pub enum WorkloadError {
    #[error(
        "no pod {0} is known here: give its name, NAMESPACE/NAME or its uid, and check --pod-logs"
    )]
    NoPod(Text),
    #[error(
        "no pod on this node is known to use the claim {0}: claims are known only to a daemon that runs with \
         --kubernetes or as the CSI plugin"
    )]
    NoClaim(Text),
    #[error("{0} is in several namespaces, so give one of {candidates}", candidates = .1.join(", "))]
    Ambiguous(Text, Vec<String>),
    #[error(transparent)]
    Why(#[from] WhyError),
}

/// A pod or a claim that has been found. A pod that was made again under one name has several uids.
pub(super) struct Selected {
    name: WorkloadName,
    /// Each pod and volume that the name stands for. It is never empty.
    owners: BTreeSet<Owner>,
}

/// The owner's pod or claim as `NAMESPACE/NAME`, if that is the one that was written.
fn full_name(name: &WorkloadName, owner: &Owner) -> Option<String> {
    let (written, short, uid, full) = match name {
        WorkloadName::Pod(written) => {
            (written, owner.pod.name.as_ref(), Some(&owner.pod.uid), owner.pod.to_string())
        }
        WorkloadName::Claim(written) => {
            let claim = owner.claim.as_ref()?;
            (written, Some(&claim.name), None, claim.to_string())
        }
    };
    let is_named =
        [short, uid, Some(&full)].into_iter().flatten().any(|name| name.as_bytes() == &**written);
    is_named.then_some(full)
}

impl Selected {
    fn among(name: &WorkloadName, mut owners: BTreeSet<Owner>) -> Result<Self, WorkloadError> {
        owners.retain(|owner| full_name(name, owner).is_some());
        let candidates: BTreeSet<String> =
            owners.iter().filter_map(|owner| full_name(name, owner)).collect();
        match (name.clone(), candidates.len()) {
            (name, 1) => Ok(Self { name, owners }),
            (WorkloadName::Pod(written), 0) => Err(WorkloadError::NoPod(written)),
            (WorkloadName::Claim(written), 0) => Err(WorkloadError::NoClaim(written)),
            (WorkloadName::Pod(written) | WorkloadName::Claim(written), _) => {
                Err(WorkloadError::Ambiguous(
                    written,
                    candidates.into_iter().take(MAX_CANDIDATES).collect(),
                ))
            }
        }
    }

    pub fn includes(&self, owner: &Owner) -> bool {
        full_name(&self.name, owner).is_some()
    }

    fn is_concerned_by(&self, report: &FindingReport) -> bool {
        report.owners.iter().any(|owner| self.includes(owner))
    }
}

impl Services {
    pub(super) async fn select(&self, name: &WorkloadName) -> Result<Selected, WorkloadError> {
        let names = self.engine.names();
        names.await_pod_names().await;
        let mut owners = names.known_owners();
        let add_owners = |view: &View<'_>| {
            owners.extend(
                view.table.entries().flat_map(|entry| names.owners_of(&entry.mount.target)),
            );
        };
        self.engine.current_table(Fields::Known, add_owners).await;
        owners.extend(
            self.engine
                .findings()
                .list(Shown::Present)
                .into_iter()
                .flat_map(|report| report.owners),
        );
        owners.extend(self.diagnosis.owners_of_set_ups());
        Selected::among(name, owners)
    }

    pub(super) fn is_mount_of(&self, selected: &Selected, target: &Text) -> bool {
        self.engine.names().owners_of(target).iter().any(|owner| selected.includes(owner))
    }

    /// Those of the selected mounts on which the pod or the claim depends.
    pub async fn mounts_of(
        &self,
        name: &WorkloadName,
        selection: &Selection,
    ) -> Result<(Vec<Entry>, Position), WorkloadError> {
        let selected = self.select(name).await?;
        let (mut entries, position) = self.mounts(selection).await;
        entries.retain(|entry| self.is_mount_of(&selected, &entry.mount.target));
        Ok((entries, position))
    }

    /// Examines the node, and reports what concerns the pod or the claim.
    pub async fn doctor_of(
        &self,
        name: &WorkloadName,
        timeout: Duration,
    ) -> Result<Report, WorkloadError> {
        let selected = self.select(name).await?;
        Ok(report_of(self.narrow(self.diagnosis.examine(timeout).await, &selected)))
    }

    fn narrow(&self, mut examination: Examination, selected: &Selected) -> Examination {
        examination.findings.retain(|report| selected.is_concerned_by(report));
        // What went unchecked of other pods' mounts, or of the host's, does not concern this one.
        let may_concern =
            |target: &Text| target.starts_with(b"/proc/") || self.is_mount_of(selected, target);
        examination.unchecked.retain(|unchecked| {
            unchecked.targets.is_empty() || unchecked.targets.iter().any(may_concern)
        });
        examination
    }

    /// Explains each volume of a pod, or each pod's mount of a claim.
    pub async fn why_workload(
        &self,
        name: &WorkloadName,
        may_ask: bool,
        timeout: Duration,
    ) -> Result<WorkloadWhy, WorkloadError> {
        let selected = self.select(name).await?;
        let mut volumes = self
            .engine
            .last_table(|table| table.select(|mount| self.is_mount_of(&selected, &mount.target)));
        let pod_of = |entry: &Entry| self.engine.names().workload_of(&entry.mount.target, None).pod;
        // A staging mount names no pod, and is shown through the pods' binds of it.
        volumes.retain(|entry| !entry.covered && pod_of(entry).is_some());

        let question = |path: &Text| Question { path: path.clone(), pid: None, may_ask, timeout };
        let mut questions: Vec<Question> =
            volumes.iter().take(MAX_VOLUMES).map(|entry| question(&entry.mount.target)).collect();
        let answers =
            try_join_all(questions.iter().map(|question| self.inspector.why(question.clone())));
        // The host's mount can be healthy while the pod's containers still have a dead one.
        let examination = async {
            if may_ask {
                self.diagnosis.examine(timeout).await
            } else {
                self.diagnosis.examine_without_asking(timeout).await
            }
        };
        let (answers, examination) = tokio::join!(answers, examination);
        let mut answers = answers?;
        let bare = self
            .diagnosis
            .bare_mount_points()
            .into_iter()
            .filter(|path| self.is_mount_of(&selected, path));
        for path in bare.take(MAX_VOLUMES) {
            if self.diagnosis.count_entries(path.clone()).await.is_ok_and(|count| count > Some(0)) {
                let mut why = self.inspector.why(question(&path)).await?;
                self.diagnosis.look_into_mount_point(&mut why).await;
                answers.push(why);
                questions.push(question(&path));
            }
        }
        answers
            .iter_mut()
            .zip(&questions)
            .for_each(|(why, question)| self.diagnosis.add_findings(why, question));
        let Report { complete, unchecked, findings, .. } =
            report_of(self.narrow(examination, &selected));
        let complete = complete
            && may_ask
            && volumes.len() <= MAX_VOLUMES
            && answers.iter().all(|why| why.complete);

        let pods: BTreeSet<Pod> = selected.owners.iter().map(|owner| owner.pod.clone()).collect();
        let (pod, claim, pods) = match name {
            WorkloadName::Pod(_) => {
                (volumes.last().and_then(pod_of).or(pods.first().cloned()), None, Vec::new())
            }
            WorkloadName::Claim(_) => (
                None,
                selected.owners.iter().find_map(|owner| owner.claim.clone()),
                Vec::from_iter(pods),
            ),
        };
        let mut answer = WorkloadWhy {
            pod,
            claim,
            pods,
            volumes: answers,
            timeline: Vec::new(),
            waits_for: None,
            failed_mounts: Vec::new(),
            findings,
            unchecked,
            complete,
        };
        self.diagnosis.add_set_up_of(&mut answer, |path| self.is_mount_of(&selected, path));
        Ok(answer)
    }
}

#[cfg(test)]
mod tests {
    use mountscope_model::event::Claim;

    use super::*;

    fn owner(uid: &str, namespace: &str, name: &str, claim: &str) -> Owner {
        let pod =
            Pod { uid: uid.into(), name: Some(name.into()), namespace: Some(namespace.into()) };
        Owner {
            claim: Some(Claim { namespace: namespace.into(), name: claim.into(), uid: None }),
            ..Owner::only(pod)
        }
    }

    #[test]
    fn a_bare_name_works_unless_several_namespaces_have_it() {
        let owners = BTreeSet::from([
            owner("a", "shop", "db-0", "data"),
            owner("b", "shop", "db-0", "data"),
            owner("c", "shop", "web", "static"),
            owner("d", "blog", "web", "data"),
        ]);
        let pod = |name: &str| WorkloadName::Pod(name.into());
        let claim = |name: &str| WorkloadName::Claim(name.into());
        let cases = [
            (pod("db-0"), Ok("ab")),
            (pod("b"), Ok("b")),
            (pod("blog/web"), Ok("d")),
            (pod("web"), Err("give one of blog/web, shop/web")),
            (pod("blog/db-0"), Err("no pod blog/db-0")),
            (pod("data"), Err("no pod data")),
            (claim("static"), Ok("c")),
            (claim("shop/data"), Ok("ab")),
            (claim("data"), Err("give one of blog/data, shop/data")),
            (claim("a"), Err("the claim a:")),
        ];
        for (name, expected) in cases {
            match (Selected::among(&name, owners.clone()), expected) {
                (Ok(found), Ok(uids)) => {
                    assert_eq!(
                        found.owners.iter().map(|owner| &*owner.pod.uid).collect::<String>(),
                        uids
                    );
                }
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (found, _) => panic!("expected {expected:?}, got {:?}", found.err()),
            }
        }
    }
}
