//! `rebind`: gives a running container the host's healthy mount of the same volume, in place of its dead one.

use std::{collections::BTreeSet, sync::Arc};

use mountscope_diagnosis::why::locate;
use mountscope_engine::{
    sources::table_from,
    workload::{pod_directory_of, volume_path},
};
use mountscope_model::{
    answers::Finding,
    event::{ContainerMount, DeadFile, FindingKind, FixAction, FixKind, FixResult, Process, Text},
    options::Flags,
    table::{Dev, Mount, Table, path},
    units,
};
use mountscope_sys::{mount_api, procfs::Procfs};
use mountscope_worker::{
    findings::{Bind, HolderQuery},
    protocol::{
        FindMappedFiles, FindOpenFiles, ProgressMessage, ReadBundle, ReadMountinfo, Rebind,
    },
};
use tokio::time::Instant;

use crate::{
    Fixer, Planned, Scope,
    plan::{LOOK_TIMEOUT, Outcome, TURN_TIMEOUT, WORK_TIMEOUT, Work, fault_of},
    same_volume::{self, Origin},
};

const NO_PROOF: &str = "neither its configuration nor kubelet's paths prove which mount of the host it was given. \
    Restart it";

pub struct Swap {
    job: Rebind,
    /// kubelet's bind for the container's subPath, which has died with it and is replaced too.
    sub_path: Option<Rebind>,
}

impl Fixer {
    pub(crate) async fn plan_rebinds(
        &self,
        finding: &Finding,
        dev: Dev,
        findings: &[Finding],
        scope: &Scope,
    ) -> Vec<Planned> {
        let mut actions = Vec::new();
        for mount in &finding.containers {
            actions.extend(self.plan_for_container(mount, finding, dev, findings, scope).await);
        }
        // That of a container which has exited, or has been repaired by another way.
        let is_planned =
            |target: &Text| actions.iter().any(|planned| planned.action.targets.contains(target));
        let is_wanted = |target: &&Text| {
            volume_path(target).is_some_and(|volume| volume.is_sub_path)
                && !is_planned(target)
                && self.engine.last_table(|home| scope.includes(target, finding, home))
        };
        for target in Vec::from_iter(finding.targets.iter().filter(is_wanted)) {
            let Some(job) =
                self.engine.last_table(|home| job_for_sub_path(target, dev, findings, home))
            else {
                continue;
            };
            let message =
                format!("bind the working volume on {target}, in place of kubelet's dead bind");
            let action =
                self.describe(FixKind::Rebind, finding, vec![target.clone()], Vec::new(), message);
            actions.push(Planned::new(
                action,
                true,
                job.map(|job| Work::Rebind(Swap { job, sub_path: None }.into())),
            ));
        }
        actions
    }

    /// This is `None` if the container is outside the scope, or no longer has the dead mount.
    async fn plan_for_container(
        &self,
        mount: &ContainerMount,
        finding: &Finding,
        dev: Dev,
        findings: &[Finding],
        scope: &Scope,
    ) -> Option<Planned> {
        let is_named = matches!(scope, Scope::Node) || scope.names_in_container(mount);
        let refusal = |targets: Vec<Text>, reason: &str| {
            let action = self.describe(
                FixKind::Rebind,
                finding,
                targets,
                vec![mount.clone()],
                String::new(),
            );
            Planned::new(action, true, Err(reason.to_owned()))
        };
        let text = self
            .workers
            .run_for(ReadMountinfo(vec![mount.pid]), LOOK_TIMEOUT)
            .await
            .ok()
            .and_then(|mut texts| texts.pop()?);
        let Some(inside) = text.and_then(|text| table_from(&text).ok()) else {
            return is_named.then(|| refusal(Vec::new(), "its mounts cannot be read"));
        };
        let dead = &*inside.visible_at(&mount.target)?.mount;
        if dead.dev != dev {
            return (is_named && dead.is_overlay()).then(|| {
                refusal(Vec::new(), "it is an overlay with a dead layer. Restart the container")
            });
        }
        let binds = self.binds_of(mount, &inside).await;
        let Some(origin) = self.origin_of(mount, dead, &inside, binds.as_deref()).await else {
            return is_named.then(|| refusal(Vec::new(), NO_PROOF));
        };
        let source = &origin.source;
        self.engine
            .last_table(|home| is_named || scope.includes(source, finding, home))
            .then_some(())?;
        let swap = self.engine.last_table(|home| {
            let job = job_for(dead, &origin, findings, home)?;
            require_contained(dead, &inside, binds.as_deref().unwrap_or_default(), home)?;
            // A lookup through a dead mount would make the kernel detach this one.
            let is_above = |other: &&ContainerMount| {
                other.mnt_ns == mount.mnt_ns
                    && path::below(&mount.target, &other.target)
                        .is_some_and(|rest| !rest.is_empty())
            };
            let sick = findings.iter().filter(|finding| finding.kind <= FindingKind::Denied);
            if let Some(above) = sick.flat_map(|finding| &finding.containers).find(is_above) {
                return Err(format!(
                    "it lies inside {}, which does not work either. Restart the container",
                    above.target
                ));
            }
            let sub_path = job_for_sub_path(source, dev, findings, home).and_then(Result::ok);
            Ok(Swap { job: Rebind { container: Some((mount.pid, mount.mnt_ns)), ..job }, sub_path })
        });
        let message = swap.as_ref().map_or(String::new(), |swap: &Swap| plan_in_words(&swap.job));
        let action = self.describe(
            FixKind::Rebind,
            finding,
            vec![source.clone()],
            vec![mount.clone()],
            message,
        );
        Some(Planned::new(action, true, swap.map(|swap| Work::Rebind(swap.into()))))
    }

    async fn binds_of(&self, mount: &ContainerMount, inside: &Table) -> Option<Vec<Bind>> {
        let roots = self.engine.last_table(|home| {
            let root = &inside.visible_at(b"/")?.mount;
            Some(Vec::from_iter(home.paths_to(root.dev, root.root.as_ref()?).map(|(_, path)| path)))
        });
        let job = ReadBundle { pid: mount.pid, roots: roots.unwrap_or_default() };
        self.workers.run_for(job, LOOK_TIMEOUT).await.ok()?
    }

    async fn origin_of(
        &self,
        mount: &ContainerMount,
        dead: &Mount,
        inside: &Table,
        binds: Option<&[Bind]>,
    ) -> Option<Origin> {
        let pod = mount.pod.as_ref().map(|pod| &*pod.uid);
        let origin = self
            .engine
            .last_table(|home| same_volume::origin_of(dead, inside, binds, pod, home))?;
        // A symlink in the volume is its user's, and is never followed.
        let source = self.locator.as_far_as_is_local(&origin.source, locate::DEFAULT_TIMEOUT).await;
        Some(Origin { source, ..origin })
    }

    pub(crate) async fn rebind(
        &self,
        Swap { job, sub_path }: Swap,
        action: &mut FixAction,
        requester: &Arc<Process>,
    ) -> Outcome {
        let volume = &job.fresh.target;
        let locked = pod_directory_of(volume)
            .filter(|_| sub_path.is_some())
            .map_or(volume.clone(), |(directory, _)| Text::copy(directory));
        let turn = match self.executor.take_turn(locked, requester.clone(), TURN_TIMEOUT).await {
            Ok(turn) => turn,
            Err(denial) => return Outcome::new(FixResult::Refused, denial.failure.error.message),
        };
        let dead = job.dead.clone();
        let done = format!("the new mount is in place, and works{}", note_on_writing(&job));
        let mut outcome = Outcome::of(turn.workers.run_for(job, WORK_TIMEOUT).await, &done);
        if outcome.result != FixResult::Done {
            return outcome;
        }
        if let Some(job) = sub_path {
            let on_host = Outcome::of(turn.workers.run_for(job, WORK_TIMEOUT).await, "");
            if on_host.result != FixResult::Done {
                outcome = Outcome::new(
                    FixResult::Failed,
                    format!(
                        "{}, but kubelet's bind for its subPath is still dead: {}",
                        outcome.message, on_host.message
                    ),
                );
            }
        }
        if !outcome.is_needless {
            turn.end_with_change();
        }
        let query = HolderQuery {
            ids: [dead.id].into(),
            targets: [dead.target].into(),
            filesystems: vec![dead.dev],
            devices: Vec::new(),
        };
        action.holders = self.holders(query, action.containers.first()).await;
        if let count @ 1.. = BTreeSet::from_iter(action.holders.iter().map(|file| file.pid)).len() {
            let processes = if count == 1 {
                "1 process".to_owned()
            } else {
                format!("{} processes", units::count(count as u64))
            };
            outcome.message +=
                &format!(". What {processes} had open stays dead until it is opened again");
        }
        outcome
    }

    async fn holders(
        &self,
        query: HolderQuery,
        container: Option<&ContainerMount>,
    ) -> Vec<DeadFile> {
        let deadline = Instant::now() + LOOK_TIMEOUT;
        let [mut open, mut mapped] = [Vec::new(), Vec::new()];
        let _ = tokio::join!(
            self.workers.gather(FindOpenFiles(query.clone()), deadline, &mut open),
            self.workers.gather(FindMappedFiles(query), deadline, &mut mapped)
        );
        let procfs = Procfs::open().ok();
        let mnt_ns = container.map_or(self.engine.coverage().home_ns, |mount| mount.mnt_ns);
        let file = |message| {
            let ProgressMessage::Holder(holder) = message else { return None };
            // If nobody holds the dead mount, its id may be that of another by now.
            let pid = holder.pid.filter(|pid| {
                procfs
                    .as_ref()
                    .is_some_and(|procfs| procfs.namespace(pid, "mnt").ok() == Some(mnt_ns))
            })?;
            // The kernel gives the path from the root of the detached mount, and takes a dead file for deleted.
            let names =
                path::components(holder.path.strip_suffix(b" (deleted)").unwrap_or(&holder.path));
            let path = path::join(container.map_or(b"/", |mount| &*mount.target), names);
            Some(DeadFile { pid, name: holder.name, path })
        };
        Vec::from_iter(BTreeSet::from_iter(open.into_iter().chain(mapped).filter_map(file)))
    }
}

fn plan_in_words(job: &Rebind) -> String {
    let part =
        if job.sub_path.is_empty() { String::new() } else { format!("{} of ", job.sub_path) };
    let restrictions = (job.flags | job.fresh.flags) & Flags::RESTRICTIONS;
    let flags = String::from_iter(restrictions.names().map(|name| format!(", {name}")));
    format!(
        "bind {part}the host's {} on {} in the container{flags}, in place of the dead mount{}",
        job.fresh.target,
        job.dead.target,
        note_on_writing(job)
    )
}

fn note_on_writing(job: &Rebind) -> &'static str {
    let loses_writing =
        job.fresh.flags.contains(Flags::READ_ONLY) && !job.flags.contains(Flags::READ_ONLY);
    if loses_writing { ". It becomes read-only, because the host's mount is" } else { "" }
}

fn job_for(
    dead: &Mount,
    origin: &Origin,
    findings: &[Finding],
    home: &Table,
) -> Result<Rebind, String> {
    if *mount_api::TRIAL == Err(rustix::io::Errno::NOSYS) {
        return Err(
            "before Linux 5.12, a new mount cannot be given the flags of the old. Restart the \
            container"
                .to_owned(),
        );
    }
    let source = &origin.source;
    let fresh = same_volume::fresh_mount(source, home)
        .ok_or_else(|| format!("the host has nothing mounted for {source}"))?;
    let target = [fresh.target.clone()];
    let fault =
        fault_of(&target, findings, |kind| kind <= FindingKind::Denied).map(|finding| finding.kind);
    if let Some(kind) =
        fault.or((fresh.dev == dead.dev && dead.is_fuse()).then_some(FindingKind::Disconnected))
    {
        return Err(format!(
            "the host's own mount on {} is {kind} too. Mount it afresh, as by restarting its driver, and then run \
             this again",
            fresh.target
        ));
    }
    same_volume::job_for(dead, origin, fresh)
}

/// This is `None` unless the path is kubelet's bind for a subPath, and is dead.
fn job_for_sub_path(
    target: &Text,
    dev: Dev,
    findings: &[Finding],
    home: &Table,
) -> Option<Result<Rebind, String>> {
    same_volume::volume_of_sub_path(target, home)?;
    fault_of(std::slice::from_ref(target), findings, |kind| kind <= FindingKind::Stale)?;
    let dead = &*home.visible_at(target).filter(|entry| entry.mount.dev == dev)?.mount;
    let origin = Origin { source: target.clone(), restrictions: Flags::empty(), is_shared: true };
    Some(require_empty(dead, home).and_then(|()| job_for(dead, &origin, findings, home)))
}

fn require_empty(dead: &Mount, table: &Table) -> Result<(), String> {
    match table
        .children_of(dead.id)
        .filter_map(|uid| table.get(uid))
        .find(|child| child.id != dead.id)
    {
        Some(child) => Err(format!(
            "{} is mounted inside it, and would be lost. Restart the container",
            child.target
        )),
        None => Ok(()),
    }
}

/// Checks that replacing the mount changes nothing else.
fn require_contained(
    dead: &Mount,
    inside: &Table,
    binds: &[Bind],
    home: &Table,
) -> Result<(), String> {
    require_empty(dead, inside)?;
    if let Some(target) = same_volume::configured_inside(dead, binds) {
        return Err(format!(
            "{target} is meant to be mounted inside it, and would be missing. Restart the container"
        ));
    }
    let group = inside.parent_of(dead).and_then(Mount::peer_group);
    if group
        .is_some_and(|group| home.has_peers_in(group) || home.followers_of(group).next().is_some())
    {
        return Err(
            "a change of this mount would propagate to the host. Restart the container".to_owned()
        );
    }
    if *dead.target == *b"/" {
        return Err("it is the container's root. Restart the container".to_owned());
    }
    Ok(())
}
