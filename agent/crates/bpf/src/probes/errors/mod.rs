//! The probes that count the file calls and the writebacks which fail with a storage error.

mod decode;

use std::{collections::BTreeMap, sync::Arc};

use aya::{
    maps::{HashMap as KernelMap, MapData, RingBuf},
    programs::raw_trace_point::RawTracePointLink,
};
use foldhash::HashMap;
use mountscope_abi::{ErrorKey, Family, error_state};
use mountscope_sys::{
    bpf::Plain,
    clock::{self, Monotonic},
    mapped_memory::Words,
};

pub use self::decode::{FailedCall, FailedOn};
use super::{
    Functions, ProbeError, Probes,
    shared::{
        arch::Architecture, attachment::Attachment, file_calls, object::Object, tasks::Tasks,
    },
};

pub struct ErrorCounter {
    counts: KernelMap<MapData, Plain<ErrorKey>, u64>,
    records: RingBuf<MapData>,
    state: Words,
    tasks: Tasks,
    known: HashMap<ErrorKey, Known>,
    /// How many keys have been described.
    described: u64,
    lost: u64,
    _links: Vec<Arc<RawTracePointLink>>,
}

/// A key that has a count in the kernel.
struct Known {
    call: Arc<FailedCall>,
    /// Its place among the descriptions, which come in the order of the errors.
    order: u64,
    /// The count when it was last read.
    taken: Option<u64>,
    /// None of the errors that have not been taken is older than this.
    since: Monotonic,
}

/// Some equal errors.
pub struct Counted {
    pub call: Arc<FailedCall>,
    pub count: u64,
    /// None of them is older than this.
    pub since: Monotonic,
}

/// What has failed since the errors were last taken.
#[derive(Default)]
pub struct NewErrors {
    /// In the order in which each first failed.
    pub counted: Vec<Counted>,
    /// How many more there was no room to count.
    pub lost: u64,
}

impl Probes {
    /// With `fentry`, the probes go on the file syscalls' own functions, and cost other syscalls nothing. Otherwise
    /// they go on the tracepoints of all syscalls, which cost a read or a write far less than a kprobe would.
    pub fn count_errors(&mut self, fentry: Option<&Functions>) -> Result<ErrorCounter, ProbeError> {
        let object = &mut self.object;
        object.require(Family::Errors)?;
        let mut links = vec![object.link_raw("error_in_writeback", "filemap_set_wb_err")?.into()];
        if let Some(functions) = fentry {
            // The kernel detaches in the background. Those that are left after a failure then have no handler to call.
            let attachments = attach_to_file_syscalls(object, functions)
                .inspect_err(|_| object.close_maps(&["ERROR_HANDLER"]))?;
            self.attachments.extend(attachments);
        } else {
            links.push(self.link_to_sys_enter()?);
            links.push(self.object.link_raw("error_at_sys_exit", "sys_exit")?.into());
        }
        let object = &mut self.object;
        Ok(ErrorCounter {
            state: object.shared_array("ERROR_STATE")?,
            counts: object.take_map("ERROR_COUNTS")?,
            records: object.take_map("ERROR_RECORDS")?,
            tasks: object.tasks()?,
            known: HashMap::default(),
            described: 0,
            lost: 0,
            _links: links,
        })
    }
}

fn attach_to_file_syscalls(
    object: &mut Object,
    functions: &Functions,
) -> Result<Vec<Attachment>, ProbeError> {
    let prefix = Architecture::current()?.prefixes[0];
    let close = format!("{prefix}close");
    object.set_tail_call("ERROR_HANDLER", "handle_error_fexit", &close, functions)?;
    let mut attachments = object.attach_to_function("close_begins", &close, functions)?;
    for (_, syscall) in file_calls::all().filter(|(_, syscall)| syscall.names_a_file()) {
        let function = format!("{prefix}{}", syscall.function());
        if functions.parameters(&function).is_some() {
            // The BTF gives a few optional syscalls another prototype, and the kernel then refuses the tail call.
            let attached = object
                .attach_to_function("error_in_call", &function, functions)
                .or_else(|_| object.attach_to_function("handle_error", &function, functions));
            attachments.extend(attached?);
        }
    }
    Ok(attachments)
}

impl ErrorCounter {
    /// This makes no syscall while nothing fails.
    pub fn take(&mut self) -> NewErrors {
        if self.known.is_empty() && self.state.get(error_state::HAS_NEWS as usize) == 0 {
            return NewErrors::default();
        }
        self.state.set(error_state::HAS_NEWS as usize, 0);
        while let Some(bytes) = self.records.next() {
            if let Some((key, since, call)) = decode::decode(&bytes, &mut self.tasks) {
                self.described += 1;
                self.known.entry(key).or_insert(Known {
                    call: call.into(),
                    order: self.described,
                    taken: None,
                    since,
                });
            }
        }
        let mut counted = BTreeMap::new();
        let now = clock::monotonic();
        self.known.retain(|key, Known { call, order, taken, since }| {
            let count = self.counts.get(&Plain(*key), 0).unwrap_or(0);
            let before = taken.replace(count);
            let more = count.saturating_sub(before.unwrap_or(0));
            if more > 0 {
                let since = std::mem::replace(since, now);
                counted.insert(*order, Counted { call: call.clone(), count: more, since });
            }
            // A record is written a moment before its count begins, so a new key is given another chance.
            let is_over = more == 0 && before.is_some();
            if is_over {
                let _ = self.counts.remove(&Plain(*key));
            }
            !is_over
        });
        (error_state::FIRST_SHARE..error_state::SLOTS)
            .for_each(|slot| self.state.set(slot as usize, 0));
        let lost = self.state.get(error_state::LOST as usize);
        let lost = lost - std::mem::replace(&mut self.lost, lost);
        NewErrors { counted: counted.into_values().collect(), lost }
    }
}
