//! The work on one question to `why`.

use std::sync::Arc;

use mountscope_engine::{Fields, Handle};
use mountscope_model::{
    answers::{
        Position, Reach, Unchecked,
        holders::{Holder, HolderKind, MountElsewhere},
        why::{InWorkload, MountedBy, Question, Step, Why},
    },
    event::{Text, Workload},
    fstype::Driver,
    remedy,
    remedy::Unmounts,
    table::{Dev, Entry, path},
};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::{
    Pool,
    findings::{MAX_FOUND, MountQuery},
};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{
    device::Device,
    error::WhyError,
    history, mount,
    namespace::MountNamespace,
    resolve::{Existence, Resolver},
    search::{Search, SearchResults},
};
use crate::health::{CheckOptions, FilesystemToCheck, HealthChecker, Situation, Verdict};

/// What every question works with.
#[derive(Clone)]
pub struct Context {
    pub engine: Handle,
    pub workers: Pool,
    pub checker: HealthChecker,
    pub procfs: Procfs,
    /// Limits how many searches run at once.
    pub searches: Arc<Semaphore>,
}

struct Explanation<'a> {
    context: &'a Context,
    namespace: MountNamespace,
    options: CheckOptions,
    search: Search<'a>,
}

/// What has been learnt about a mount or a device.
#[derive(Default)]
struct Outcome {
    /// The mount that the path is on, or all the mounts of the device.
    mounts: Vec<Entry>,
    verdict: Option<Verdict>,
    busy: Option<bool>,
    in_use: Option<bool>,
    found: SearchResults,
}

impl Context {
    pub(super) async fn explain(&self, question: &Question) -> Result<Why, WhyError> {
        let engine = &self.engine;
        let deadline = Instant::now() + question.timeout;
        let position =
            timeout_at(deadline, engine.current_table(Fields::Complete, |view| view.position))
                .await;
        let (pid, path) = through_procfs(question).unwrap_or((question.pid, question.path.clone()));
        let explanation = Explanation {
            context: self,
            namespace: match pid {
                Some(pid) => {
                    MountNamespace::of(pid, engine, &self.workers, &self.procfs, deadline).await?
                }
                None => MountNamespace::Home(engine.clone()),
            },
            options: CheckOptions::for_a_person(deadline, question.may_ask),
            search: Search { workers: &self.workers, slots: &self.searches, deadline },
        };
        let (resolved, mut existence) = explanation.resolve(&path).await;
        let mut outcome = match existence {
            Existence::Exists(Some(number)) => {
                explanation.explain_device(number, &resolved, &mut existence).await
            }
            _ => explanation.explain_path(&resolved, &existence).await,
        };
        outcome.found.note_denied_holders(outcome.busy.or(outcome.in_use));
        if let Existence::Unknown(reason) = &existence {
            outcome
                .found
                .unchecked
                .insert(format!("the path was not followed to its end: {reason}"));
        }
        engine.names().await_pod_names().await;
        let position = position.unwrap_or(Position { seq: 0, stale: true });
        Ok(explanation.answer(question, resolved, &existence, outcome, position))
    }
}

/// `/proc/PID/root/PATH` is another way to ask for that process's view. Its link cannot be followed by
/// its text, which is `/`.
pub(super) fn through_procfs(question: &Question) -> Option<(Option<u32>, Text)> {
    let mut names = path::components(question.path.strip_prefix(b"/proc/")?);
    let pid = str::from_utf8(names.next()?).ok()?.parse().ok()?;
    (question.pid.is_none() && names.next()? == b"root")
        .then(|| (Some(pid), path::join(b"/", names)))
}

impl Explanation<'_> {
    async fn resolve(&self, path: &Text) -> (Text, Existence) {
        // This names a device even where udev has made no such link.
        let number = path
            .strip_prefix(b"/dev/block/")
            .and_then(|number| Dev::parse(str::from_utf8(number).ok()?));
        if number.is_some() {
            return (path.clone(), Existence::Exists(number));
        }
        let Context { checker, workers, .. } = self.context;
        Resolver { namespace: &self.namespace, checker, workers, options: self.options }
            .resolve(path)
            .await
    }

    /// The worst verdict on the filesystems of these mounts.
    async fn health(&self, mounts: &[Entry]) -> Option<Verdict> {
        let groups = self.namespace.with_table(|table| {
            let mut groups: Vec<_> = mounts
                .iter()
                .map(|entry| {
                    FilesystemToCheck::with_those_above(entry, table, self.namespace.thread())
                })
                .collect();
            groups.sort_by_key(|group| {
                (group[0].mount.dev, !group[0].is_writable, group[0].difficulty())
            });
            groups.dedup_by_key(|group| group[0].mount.dev);
            groups
        });
        let examine = |group| self.context.checker.examine(group, self.options);
        let verdicts =
            futures_util::future::join_all(groups.iter().map(|group| examine(group))).await;
        verdicts
            .into_iter()
            .filter_map(|group| group.into_iter().next())
            .min_by_key(|verdict| verdict.health())
    }

    async fn find_copies(&self, wanted: MountQuery, found: &mut SearchResults) {
        self.search.copies(wanted.clone(), found).await;
        let Some(pid) = self.namespace.thread() else { return };
        // Seen from a container, its own namespace is not elsewhere, and ours is.
        let Context { engine, procfs, .. } = self.context;
        let own_ns = procfs.namespace(pid, "mnt").ok();
        let mnt_ns = engine.coverage().home_ns;
        found.copies.retain(|copy| Some(copy.mnt_ns) != own_ns);
        let is_like_init = procfs.namespace(1, "mnt").is_ok_and(|ns| ns == mnt_ns);
        let pid = if is_like_init { 1 } else { procfs.own_pid().unwrap_or(0) };
        let name = procfs.line(&format!("{pid}/comm")).ok().map(Text::from);
        let ours = engine.last_table(|table| {
            table.select(|mount| own_ns != Some(mnt_ns) && wanted.matches(mount))
        });
        found.copies.extend(ours.iter().take(MAX_FOUND).map(|entry| {
            let target = entry.mount.target.clone();
            let id = entry.mount.id;
            let name = name.clone();
            MountElsewhere { mnt_ns, pid, name, target, id, propagated: false, cgroup: None }
        }));
    }

    async fn explain_path(&self, path: &Text, existence: &Existence) -> Outcome {
        let (entry, wanted) = self.namespace.with_table(|table| match table.visible_at(path) {
            Some(entry) => (Some(entry.clone()), mount::same_data(&entry.mount, table)),
            None => (table.containing(path).cloned(), MountQuery::Target(path.clone())),
        });
        let mut outcome = Outcome { mounts: Vec::from_iter(entry), ..Outcome::default() };
        // What holds the mount around a path that does not exist is of no interest.
        let subject = outcome.mounts.first().filter(|_| !matches!(existence, Existence::Missing));
        let kernel = self.context.engine.kernel();
        let search = async {
            self.find_copies(wanted, &mut outcome.found).await;
            if let Some(entry) = subject {
                mount::find_holders(
                    &entry.mount,
                    &self.namespace,
                    kernel,
                    &self.search,
                    &mut outcome.found,
                )
                .await;
            }
        };
        (outcome.verdict, ()) = tokio::join!(self.health(&outcome.mounts), search);
        if let Some(entry) = subject {
            outcome.busy = mount::confirm(&entry.mount, kernel, &mut outcome.found).await;
        }
        outcome
    }

    async fn explain_device(&self, number: Dev, path: &Text, existence: &mut Existence) -> Outcome {
        let engine = &self.context.engine;
        let kernel = engine.kernel();
        let device = self.namespace.with_table(|table| Device::new(number, path, table, kernel));
        let (mounts, binds) = self.namespace.with_table(|table| device.mounts_in(table));
        let mut found = SearchResults::default();
        found.holders.extend(
            binds
                .iter()
                .map(|bind| Holder::without_process(HolderKind::DeviceBind, &bind.mount.target)),
        );
        let search = async {
            self.find_copies(device.wanted.clone(), &mut found).await;
            device.find_holders(&mounts, kernel, &self.search, &mut found).await;
            self.namespace
                .with_table(|table| device.add_loops_and_swaps(&mounts, table, &mut found));
        };
        let (verdict, ()) = tokio::join!(self.health(&mounts), search);
        if let Some(kernel) = kernel {
            let home_ns = engine.coverage().home_ns;
            engine
                .last_table(|table| device.find_hidden_mounts(kernel, home_ns, table, &mut found));
        }
        let verdict = verdict.or_else(|| self.context.checker.known_fault_on(number));
        let in_use = device.confirm(!mounts.is_empty(), kernel, &mut found);
        if !device.exists() && in_use != Some(true) {
            *existence = Existence::Missing;
        }
        Outcome { mounts, verdict, busy: None, in_use, found }
    }

    /// The history of a path, which lies in the mount `around`.
    fn history(&self, path: &Text, around: Option<&Entry>) -> (Vec<Step>, Option<Reach>) {
        let Context { engine, procfs, .. } = self.context;
        let theirs = self.namespace.thread().map(|pid| procfs.namespace(pid, "mnt"));
        let Ok(mnt_ns) = theirs.unwrap_or(Ok(engine.coverage().home_ns)) else {
            return (Vec::new(), None);
        };
        let (mut steps, reach) =
            history::of(engine, mnt_ns, path, around.map_or(path, |entry| &entry.mount.target));
        if mnt_ns != engine.coverage().home_ns {
            // An earlier namespace may have had the same number.
            let born = engine.calls().birth_of(mnt_ns);
            steps.retain(|step| born.is_none_or(|born| step.time >= born));
        }
        (steps, Some(reach).filter(|_| engine.coverage().includes(mnt_ns)))
    }

    /// What a remedy must allow for, as far as one mount shows it. The finding's own remedy knows all the others.
    fn situation(&self, entry: Option<&Entry>, verdict: &Verdict) -> Situation {
        let thread = self.namespace.thread();
        let own = entry.filter(|entry| entry.mount.dev == verdict.origin);
        let at_home = entry.filter(|_| thread.is_none()).map(|entry| entry.mount.target.clone());
        Situation {
            unmounts: at_home
                .map(|target| self.namespace.with_table(|table| Unmounts::of(&[target], table)))
                .unwrap_or_default(),
            is_own_path_root: own.is_some_and(|entry| entry.mount.root.as_deref() == Some(b"/")),
            has_containers: thread.is_some(),
            own_path: own.map(|entry| {
                self.namespace.with_table(|table| {
                    FilesystemToCheck::new(entry, table, thread).path_from_host()
                })
            }),
            has_unflushed_writes: verdict.driver == Driver::Nfs
                && self.context.checker.writes.has_unflushed(verdict.origin),
            ..Situation::default()
        }
    }

    fn answer(
        &self,
        question: &Question,
        resolved: Text,
        existence: &Existence,
        outcome: Outcome,
        position: Position,
    ) -> Why {
        let engine = &self.context.engine;
        let Outcome { mounts, verdict, busy, in_use, mut found } = outcome;
        let first = mounts.first();
        let origin = first
            .filter(|_| self.namespace.thread().is_none())
            .and_then(|entry| engine.origin_of(entry.mount.uid));
        let mounted_by = origin.map(|cause| MountedBy {
            time: cause.time,
            call_id: cause.call,
            process: cause.process.as_deref().cloned().unwrap_or_default(),
        });
        let covered = self
            .namespace
            .with_table(|table| table.entries_of(table.all_at(&resolved).take(MAX_FOUND)));
        if found.holders.len() > MAX_FOUND {
            found.holders.truncate(MAX_FOUND);
            found.unchecked.insert("there are too many holders to list them all".to_owned());
        }
        if position.stale {
            found
                .unchecked
                .insert("the mount table is being reloaded, and may be out of date".to_owned());
        }
        let workload = |cgroup: &Option<Text>, path: &Text| match cgroup {
            Some(_) => engine.names().workload_in(cgroup.as_ref()),
            None => Workload { volume: None, ..engine.names().workload_of(path, None) },
        };
        let holder_in_workload =
            |item: Holder| InWorkload { workload: workload(&item.cgroup, &item.path), item };
        let copy_in_workload = |item: MountElsewhere| InWorkload {
            workload: workload(&item.cgroup, &item.target),
            item,
        };
        let verdict = verdict.unwrap_or_else(|| Verdict::unknown(""));
        let remedies = verdict
            .faults
            .first()
            .map(|fault| fault.remedies(&verdict, &self.situation(first, &verdict)));
        let device = if let Existence::Exists(number) = existence { *number } else { None };
        let (history, reach) = self.history(&resolved, first.filter(|_| device.is_none()));
        Why {
            blocked: Vec::new(),
            stack: Vec::new(),
            timeline: Vec::new(),
            failed_mounts: Vec::new(),
            files_in_mount_point: None,
            history,
            history_reach: reach.filter(|reach| reach.events > 0),
            path: question.path.clone(),
            exists: match existence {
                Existence::Exists(_) => Some(true),
                Existence::Missing => Some(false),
                Existence::Unknown(_) => None,
            },
            device: device.map(|number| number.to_string()),
            mount: first.map(Entry::to_event),
            mounts: mounts
                .iter()
                .filter(|_| device.is_some())
                .take(MAX_FOUND)
                .map(Entry::to_event)
                .collect(),
            covered: covered.iter().filter(|entry| entry.covered).map(Entry::to_event).collect(),
            workload: engine.names().workload_of(
                first.map_or(&resolved, |entry| &entry.mount.target),
                mounted_by.as_ref().map(|origin| &origin.process),
            ),
            resolved: Some(resolved),
            mounted_by,
            health: verdict.health(),
            health_detail: verdict.detail().filter(|text| !text.is_empty()),
            remedy: remedies.map(|remedies| remedy::in_a_sentence(&remedies)),
            findings: Vec::new(),
            busy,
            in_use,
            holders: found.holders.into_iter().map(holder_in_workload).collect(),
            elsewhere: found.copies.into_iter().map(copy_in_workload).collect(),
            complete: found.unchecked.is_empty(),
            unchecked: found.unchecked.into_iter().map(Unchecked::because).collect(),
            position,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{Question, through_procfs};

    #[test]
    fn a_path_under_a_processs_root_asks_for_its_view() {
        #[rustfmt::skip]
        let cases = [
            ("/proc/42/root/data/file", None, Some("/data/file")),
            ("/proc/42/root", None, Some("/")),
            ("/proc/42/root/data", Some(7), None),
            ("/proc/42/cwd/data", None, None),
            ("/proc/42/rootfs", None, None),
            ("/proc/self/root/data", None, None),
            ("/proc/42", None, None),
            ("/data/42/root", None, None),
        ];
        for (path, pid, inside) in cases {
            let question =
                Question { path: path.into(), pid, may_ask: true, timeout: Duration::ZERO };
            assert_eq!(
                through_procfs(&question),
                inside.map(|inside| (Some(42), inside.into())),
                "{path}"
            );
        }
    }
}
