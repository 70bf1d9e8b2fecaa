//! The probes on the work that sets a volume up: tools such as fsck, `mount`, and walks that change every file. They
//! also remember who has frozen a filesystem.

mod tools;

use std::sync::Arc;

use aya::programs::raw_trace_point::RawTracePointLink;
use foldhash::HashMap;
use mountscope_abi::{ChangeCall, Family, RunningTool, Task, Walk, WalkKey};
use mountscope_model::{
    event::{Process, StepKind, Text},
    table::Dev,
};
use mountscope_sys::{clock::Monotonic, procfs::Procfs};

pub(super) use self::tools::decode;
pub use self::tools::{Device, Tool, ToolExit};
use super::{
    Functions, Measurement, Mechanism, OptionalKind, ProbeError, Probes,
    shared::{
        arch::Architecture, attachment::Attachment, bytes::until_nul, change_calls, object::Object,
        tasks::Processes,
    },
};

/// What is going on at one of the regular checks.
#[derive(Default)]
pub struct Work {
    pub tools: Vec<Tool>,
    pub changes: Vec<FileChanges>,
}

/// The owners, the modes or the labels that one process has changed in one place since the previous check.
#[derive(Clone)]
pub struct FileChanges {
    pub kind: StepKind,
    pub process: Arc<Process>,
    pub mnt_ns: u32,
    pub place: ChangedPlace,
    pub first: Monotonic,
    pub last: Monotonic,
    /// The calls that have set an owner or a label, and those that have set a mode.
    pub calls: [u64; 2],
    /// How many of those came after a write, as they do when an archive is unpacked.
    pub after_writes: u64,
}

#[derive(Clone)]
pub enum ChangedPlace {
    /// One of the files, as the process sees it.
    Path(Text),
    Mount {
        id: u32,
        dev: Dev,
    },
}

#[derive(Default)]
pub(super) struct Steps {
    is_attached: bool,
    /// Each count as the previous check has found it.
    walks: HashMap<WalkKey, Walk>,
    _link: Option<Arc<RawTracePointLink>>,
}

impl OptionalKind for Steps {
    fn feature(&self) -> &'static str {
        "steps"
    }

    fn attach(
        &mut self,
        probes: &mut Probes,
        functions: Option<&Functions>,
    ) -> Result<(), ProbeError> {
        for family in [Family::Helpers, Family::Errors, Family::Steps] {
            probes.object.require(family)?;
        }
        // A kprobe would cost each call of a walk more than the tracepoint, which `errors` is then on already.
        match functions.filter(|functions| functions.mechanism == Mechanism::Fentry) {
            Some(functions) => {
                let attachments = attach_to_functions(&mut probes.object, functions)?;
                probes.attachments.extend(attachments);
            }
            None => self._link = Some(probes.link_to_sys_enter()?),
        }
        probes.object.attach_raw("tool_exit", "sched_process_exit")?;
        probes.object.attach_raw("tool_exec", "sched_process_exec")?;
        self.is_attached = true;
        Ok(())
    }

    fn measure(&mut self, probes: &mut Probes, _: &Procfs, show: &mut dyn FnMut(&Measurement<'_>)) {
        if !self.is_attached {
            return;
        }
        let tasks = &mut probes.inbox.tasks;
        let running = probes.object.entries::<u32, RunningTool>("TOOLS");
        let mut work = Work {
            tools: running.iter().filter_map(|(_, tool)| Tool::decode(tool, tasks)).collect(),
            ..Work::default()
        };
        let before = std::mem::take(&mut self.walks);
        for (key, walk) in probes.object.entries::<WalkKey, Walk>("WALKS") {
            match before.get(&key).filter(|earlier| earlier.first == walk.first) {
                Some(earlier) if earlier.calls == walk.calls => {
                    probes.object.remove::<_, Walk>("WALKS", key)
                }
                earlier => {
                    work.changes.push(changes(key, &walk, earlier, tasks));
                    self.walks.insert(key, walk);
                }
            }
        }
        work.changes.sort_by_key(|changes| changes.first);
        show(&Measurement::Work(work));
    }
}

fn attach_to_functions(
    object: &mut Object,
    functions: &Functions,
) -> Result<Vec<Attachment>, ProbeError> {
    let prefix = Architecture::current()?.prefixes[0];
    object.set_tail_call(
        "CHANGE_HANDLER",
        "handle_change_fexit",
        &format!("{prefix}fchownat"),
        functions,
    )?;
    let mut attachments = object.attach_to_function("freeze_begins", "freeze_super", functions)?;
    for (name, ..) in change_calls::all().filter(|(_, kind, _)| *kind != ChangeCall::Ioctl) {
        let function = format!("{prefix}{name}");
        if functions.parameters(&function).is_some() {
            // The BTF gives a few optional syscalls another prototype, and the kernel then refuses the tail call.
            let attached = object
                .attach_to_function("change_in_call", &function, functions)
                .or_else(|_| object.attach_to_function("handle_change", &function, functions));
            attachments.extend(attached?);
        }
    }
    Ok(attachments)
}

fn changes(
    key: WalkKey,
    walk: &Walk,
    earlier: Option<&Walk>,
    tasks: &mut impl Processes,
) -> FileChanges {
    let since = |count: fn(&Walk) -> u64| count(walk).saturating_sub(earlier.map_or(0, count));
    FileChanges {
        kind: if key.is_relabel != 0 { StepKind::Relabel } else { StepKind::Ownership },
        process: tasks.process(&walk.task),
        mnt_ns: walk.mount_ns,
        place: match walk.mount {
            0 => ChangedPlace::Path(Text::copy(until_nul(&walk.path))),
            id => ChangedPlace::Mount { id, dev: Dev::from_kernel(walk.dev as u32) },
        },
        first: Monotonic::from_nanos(earlier.map_or(walk.first, |earlier| earlier.last)),
        last: Monotonic::from_nanos(walk.last.max(walk.first)),
        calls: [since(|walk| walk.calls[0]), since(|walk| walk.calls[1])],
        after_writes: since(|walk| walk.after_writes),
    }
}

impl Probes {
    /// Who has frozen a filesystem that is frozen now, if the probes saw that.
    pub fn freezer_of(&mut self, dev: Dev) -> Option<Arc<Process>> {
        let task: Task = self.object.get("FREEZERS", dev.to_kernel())?;
        Some(self.inbox.tasks.process(&task))
    }
}
