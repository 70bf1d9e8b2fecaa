//! The work on one question to `why`.

use std::sync::Arc;

use tokio::{
    sync::Semaphore,
    time::{Instant, timeout_at},
};

use super::{
    answer::{InWorkload, MountedBy, Question, Why, WhyError},
    device::Device,
    mount, past,
    resolve::{Found, Resolver},
    search::{Findings, Search},
    vantage::Vantage,
};
use crate::{
    answers::{Position, Reach, Unchecked},
    engine::{Fields, Handle},
    event::{Text, Workload},
    health::{Patient, Prober, Terms, Verdict},
    sys::procfs::Procfs,
    table::{Dev, Entry, path},
    worker::{
        Pool,
        findings::{Holder, HolderKind, MOST_FOUND, MountElsewhere, Wanted},
    },
};

/// What every inquiry works with.
#[derive(Clone)]
pub struct Tools {
    pub engine: Handle,
    pub workers: Pool,
    pub prober: Prober,
    pub procfs: Procfs,
    /// Limits how many searches run at once.
    pub searches: Arc<Semaphore>,
}

struct Inquiry<'a> {
    tools: &'a Tools,
    vantage: Vantage,
    terms: Terms,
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
    found: Findings,
}

impl Tools {
    pub(super) async fn investigate(&self, question: &Question) -> Result<Why, WhyError> {
        let (engine, deadline) = (&self.engine, Instant::now() + question.timeout);
        let position =
            timeout_at(deadline, engine.current_table(Fields::Complete, |it| it.position)).await;
        let (pid, path) = through_procfs(question).unwrap_or((question.pid, question.path.clone()));
        let inquiry = Inquiry {
            tools: self,
            vantage: match pid {
                Some(pid) => {
                    Vantage::of(pid, engine, &self.workers, &self.procfs, deadline).await?
                }
                None => Vantage::Home(engine.clone()),
            },
            terms: Terms { deadline, may_probe: question.may_probe },
            search: Search { workers: &self.workers, slots: &self.searches, deadline },
        };
        let (resolved, mut there) = inquiry.resolve(&path).await;
        let mut outcome = match there {
            Found::Exists(Some(number)) => {
                inquiry.explain_device(number, &resolved, &mut there).await
            }
            _ => inquiry.explain_path(&resolved, &there).await,
        };
        outcome.found.note_denied_holders(outcome.busy.or(outcome.in_use));
        if let Found::Unknown(reason) = &there {
            outcome.found.gaps.insert(format!("the path was not followed to its end: {reason}"));
        }
        engine.await_pod_names().await;
        let position = position.unwrap_or(Position { seq: 0, stale: true });
        Ok(inquiry.answer(question, resolved, &there, outcome, position))
    }
}

/// `/proc/PID/root/PATH` is another way to ask for that process's view. Its link cannot be followed by
/// its text, which is `/`.
fn through_procfs(question: &Question) -> Option<(Option<u32>, Text)> {
    let mut names = path::components(question.path.strip_prefix(b"/proc/")?);
    let pid = str::from_utf8(names.next()?).ok()?.parse().ok()?;
    (question.pid.is_none() && names.next()? == b"root")
        .then(|| (Some(pid), path::join(b"/", names)))
}

impl Inquiry<'_> {
    async fn resolve(&self, path: &Text) -> (Text, Found) {
        // This names a device even where udev has made no such link.
        let number =
            path.strip_prefix(b"/dev/block/").and_then(|it| Dev::parse(str::from_utf8(it).ok()?));
        if number.is_some() {
            return (path.clone(), Found::Exists(number));
        }
        let Tools { prober, workers, .. } = self.tools;
        Resolver { vantage: &self.vantage, prober, workers, terms: self.terms }.resolve(path).await
    }

    /// The worst verdict on the filesystems of these mounts.
    async fn health(&self, mounts: &[Entry]) -> Option<Verdict> {
        let groups = self.vantage.look(|table| {
            let mut groups: Vec<_> = mounts
                .iter()
                .map(|it| Patient::with_those_above(it, table, self.vantage.thread()))
                .collect();
            groups.sort_by_key(|group| {
                (group[0].mount.dev, !group[0].is_writable, group[0].difficulty())
            });
            groups.dedup_by_key(|group| group[0].mount.dev);
            groups
        });
        let examine = |group| self.tools.prober.examine(group, self.terms);
        let verdicts =
            futures_util::future::join_all(groups.iter().map(|group| examine(group))).await;
        verdicts.into_iter().filter_map(|group| group.into_iter().next()).min_by_key(|it| it.health)
    }

    async fn find_copies(&self, wanted: Wanted, found: &mut Findings) {
        self.search.copies(wanted.clone(), found).await;
        let Some(pid) = self.vantage.thread() else { return };
        // Seen from a container, its own namespace is not elsewhere, and ours is.
        let Tools { engine, procfs, .. } = self.tools;
        let (own_ns, mnt_ns) = (procfs.namespace(pid, "mnt").ok(), engine.coverage.home_ns);
        found.copies.retain(|copy| Some(copy.mnt_ns) != own_ns);
        let is_inits = procfs.namespace(1, "mnt").is_ok_and(|ns| ns == mnt_ns);
        let pid = if is_inits { 1 } else { procfs.own_pid().unwrap_or(0) };
        let name = procfs.line(&format!("{pid}/comm")).ok().map(Text::from);
        let ours = engine
            .last_table(|table| table.select(|it| own_ns != Some(mnt_ns) && wanted.matches(it)));
        found.copies.extend(ours.iter().take(MOST_FOUND).map(|entry| {
            let (target, id, name) = (entry.mount.target.clone(), entry.mount.id, name.clone());
            MountElsewhere { mnt_ns, pid, name, target, id, propagated: false, cgroup: None }
        }));
    }

    async fn explain_path(&self, path: &Text, there: &Found) -> Outcome {
        let (entry, wanted) = self.vantage.look(|table| match table.visible_at(path) {
            Some(entry) => (Some(entry.clone()), mount::same_data(&entry.mount, table)),
            None => (table.containing(path).cloned(), Wanted::Target(path.clone())),
        });
        let mut outcome = Outcome { mounts: Vec::from_iter(entry), ..Outcome::default() };
        // What holds the mount around a path that does not exist is of no interest.
        let subject = outcome.mounts.first().filter(|_| !matches!(there, Found::Missing));
        let kernel = self.tools.engine.kernel.as_ref();
        let search = async {
            self.find_copies(wanted, &mut outcome.found).await;
            if let Some(entry) = subject {
                mount::find_holders(
                    &entry.mount,
                    &self.vantage,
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

    async fn explain_device(&self, number: Dev, path: &Text, there: &mut Found) -> Outcome {
        let engine = &self.tools.engine;
        let kernel = engine.kernel.as_ref();
        let device = self.vantage.look(|table| Device::new(number, path, table, kernel));
        let (mounts, binds) = self.vantage.look(|table| device.mounts_in(table));
        let mut found = Findings::default();
        found
            .holders
            .extend(binds.iter().map(|it| Holder::thing(HolderKind::DeviceBind, &it.mount.target)));
        let search = async {
            self.find_copies(device.wanted.clone(), &mut found).await;
            device.find_holders(&mounts, kernel, &self.search, &mut found).await;
        };
        let (verdict, ()) = tokio::join!(self.health(&mounts), search);
        if let Some(kernel) = kernel {
            let home_ns = engine.coverage.home_ns;
            engine.last_table(|table| {
                device.find_hidden_mounts(kernel, (home_ns, table), &mut found)
            });
        }
        let verdict = verdict.or_else(|| self.tools.prober.known_trouble_on(number));
        let in_use = device.confirm(!mounts.is_empty(), kernel, &mut found);
        if !device.exists() && in_use != Some(true) {
            *there = Found::Missing;
        }
        Outcome { mounts, verdict, busy: None, in_use, found }
    }

    /// The history of a path, which lies in the mount `around`.
    fn history(&self, path: &Text, around: Option<&Entry>) -> (Vec<past::Step>, Option<Reach>) {
        let Tools { engine, procfs, .. } = self.tools;
        let theirs = self.vantage.thread().map(|pid| procfs.namespace(pid, "mnt"));
        let Ok(mnt_ns) = theirs.unwrap_or(Ok(engine.coverage.home_ns)) else {
            return (Vec::new(), None);
        };
        let (mut steps, reach) =
            past::of(engine, mnt_ns, path, around.map_or(path, |entry| &entry.mount.target));
        if mnt_ns != engine.coverage.home_ns {
            // An earlier namespace may have had the same number.
            let born = engine.birth_of(mnt_ns);
            steps.retain(|step| born.is_none_or(|born| step.time >= born));
        }
        (steps, Some(reach).filter(|_| engine.coverage.includes(mnt_ns)))
    }

    fn answer(
        &self,
        question: &Question,
        resolved: Text,
        there: &Found,
        outcome: Outcome,
        position: Position,
    ) -> Why {
        let (engine, Outcome { mounts, verdict, busy, in_use, mut found }) =
            (&self.tools.engine, outcome);
        let first = mounts.first();
        let origin = first
            .filter(|_| self.vantage.thread().is_none())
            .and_then(|it| engine.origin_of(it.mount.uid));
        let mounted_by = origin.map(|cause| MountedBy {
            time: cause.time,
            call_id: cause.call,
            process: cause.process.as_deref().cloned().unwrap_or_default(),
        });
        let covered =
            self.vantage.look(|table| table.entries_of(table.all_at(&resolved).take(MOST_FOUND)));
        if found.holders.len() > MOST_FOUND {
            found.holders.truncate(MOST_FOUND);
            found.gaps.insert("there are too many holders to list them all".to_owned());
        }
        if position.stale {
            found
                .gaps
                .insert("the mount table is being reloaded, and may be out of date".to_owned());
        }
        let workload = |cgroup: &Option<Text>, path: &Text| match cgroup {
            Some(_) => engine.workload_in(cgroup.as_ref()),
            None => Workload { volume: None, ..engine.workload_of(path, None) },
        };
        let verdict = verdict.unwrap_or_else(|| Verdict::unknown(""));
        let device = if let Found::Exists(number) = there { *number } else { None };
        let (history, reach) = self.history(&resolved, first.filter(|_| device.is_none()));
        Why {
            history,
            history_reach: reach.filter(|reach| reach.events > 0),
            path: question.path.clone(),
            exists: (!matches!(there, Found::Unknown(_)))
                .then_some(!matches!(there, Found::Missing)),
            device: device.map(|number| number.to_string()),
            mount: first.map(Entry::to_event),
            mounts: mounts
                .iter()
                .filter(|_| device.is_some())
                .take(MOST_FOUND)
                .map(Entry::to_event)
                .collect(),
            covered: covered.iter().filter(|entry| entry.covered).map(Entry::to_event).collect(),
            workload: engine.workload_of(
                first.map_or(&resolved, |entry| &entry.mount.target),
                mounted_by.as_ref().map(|it| &it.process),
            ),
            resolved: Some(resolved),
            mounted_by,
            health: verdict.health,
            health_detail: Some(verdict.detail).filter(|text| !text.is_empty()),
            remedy: Some(verdict.remedy).filter(|text| !text.is_empty()),
            busy,
            in_use,
            holders: Vec::from_iter(
                found
                    .holders
                    .into_iter()
                    .map(|item| InWorkload { workload: workload(&item.cgroup, &item.path), item }),
            ),
            elsewhere: Vec::from_iter(
                found.copies.into_iter().map(|item| InWorkload {
                    workload: workload(&item.cgroup, &item.target),
                    item,
                }),
            ),
            complete: found.gaps.is_empty(),
            unchecked: found.gaps.into_iter().map(Unchecked::because).collect(),
            position,
        }
    }
}
