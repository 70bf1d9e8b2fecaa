//! Decides whether one sleep is a wait for a filesystem, and for which.

use std::{hash::BuildHasher, sync::Arc, time::Duration};

use foldhash::HashMap;
use mountscope_abi::{FileCall, Sleeper, SleeperDetails, task_bits};
use mountscope_model::{
    event::Text,
    fstype::{Class, Driver, FsType},
    table::Dev,
};
use mountscope_sys::clock::{Monotonic, monotonic};

use super::{
    Activity, Basis, MIN_SEARCHED_AGE, Place, Sleep, Wait, activity, clock,
    frames::{Code, Frames},
    is_dying,
    paths::Paths,
    stack::{AwaitedRequest, Lead, Stack},
};
use crate::{
    kernel::{
        layout::{Layouts, Sleeps},
        reading::{Address, Reading},
        superblocks::Superblocks,
    },
    probes::{FileSyscall, blocked::TaskIterator},
};

/// `SB_KERNMOUNT` and `SB_NOUSER`, which mark the filesystems of pipes, sockets and the like.
const INTERNAL: u64 = 1 << 22 | 1 << 31;
/// How many of a thread's saved registers tell one of its calls from the next. They include all the arguments.
const REGISTERS: u64 = 20;
const MAX_PLACES: usize = 4;

/// A filesystem that a thread can wait for.
struct Filesystem {
    dev: Dev,
    fstype: Text,
    code: Code,
}

/// What the examinations of one scan share.
pub struct Look<'a, 'b> {
    layouts: &'a Layouts,
    layout: &'a Sleeps,
    superblocks: &'a mut Superblocks,
    reading: &'a mut Reading<'b>,
    iterator: &'a mut TaskIterator,
    filesystems: HashMap<Address, Option<Arc<Filesystem>>>,
    /// One moment, on our clock and on the scheduler's.
    now: (Monotonic, Option<u64>),
}

/// The sleep that is being examined.
struct Subject<'a> {
    sleeper: &'a Sleeper,
    details: &'a SleeperDetails,
    frames: Frames,
    activity: Activity,
    syscall: Option<FileSyscall>,
}

/// Where a thread waits.
struct Found {
    places: Vec<Place>,
    basis: Basis,
    request: Option<AwaitedRequest>,
}

impl Subject<'_> {
    fn task(&self) -> Address {
        Address(self.sleeper.task)
    }

    /// Any other sleep is as likely to be idle, and counts only in the code of its filesystem.
    fn is_uninterruptible(&self) -> bool {
        let kind = task_bits::UNINTERRUPTIBLE | task_bits::NO_LOAD;
        self.sleeper.state & kind == task_bits::UNINTERRUPTIBLE
    }

    /// Whether its lookup or its descriptor says where it waits.
    fn names_its_mount(&self) -> bool {
        self.details.mount != 0
            && self.activity == Activity::Call
            && !self.frames.wait_for_automounter()
    }

    /// Whether it is known to work on some file, although not on which.
    fn is_on_a_file(&self) -> bool {
        let is_in_file_call = self.activity == Activity::Call
            && self.syscall.is_some_and(|syscall| syscall.kind != FileCall::Incidental);
        self.is_uninterruptible() && (is_in_file_call || self.frames.are_on_a_file())
    }

    fn may_be_a_wait(&self) -> bool {
        let is_plain_call = self.activity == Activity::Call;
        let is_on_a_device =
            self.syscall.is_some_and(|syscall| syscall.kind == FileCall::Descriptor)
                && self.details.file == 0;
        let is_unlisted_call = self.syscall.is_none()
            && self.sleeper.syscall != u32::MAX
            && self.sleeper.flags & task_bits::IO_WORKER == 0;
        self.frames.may_wait_for_storage()
            && !(is_plain_call && (is_on_a_device || is_unlisted_call))
    }
}

impl<'a, 'b> Look<'a, 'b> {
    pub fn new(
        layouts: &'a Layouts,
        superblocks: &'a mut Superblocks,
        reading: &'a mut Reading<'b>,
        iterator: &'a mut TaskIterator,
    ) -> Option<Self> {
        let now = (monotonic(), clock::now(layouts, reading));
        let layout = layouts.sleeps.get()?;
        Some(Self {
            layouts,
            layout,
            superblocks,
            reading,
            iterator,
            filesystems: HashMap::default(),
            now,
        })
    }

    /// Takes a sleep's details once nothing more is to be learnt from them.
    pub fn examine(&mut self, sleep: &mut Sleep, confirm_from: Duration) {
        let Some(details) = sleep.details.take() else { return };
        let sleeper = sleep.sleeper;
        // A return address can lie just past the end of its function.
        let addresses = details.frames.iter().take_while(|address| **address != 0);
        let frames =
            Frames::new(addresses.map(|address| self.iterator.function_at(address - 1)).collect());
        let (activity, syscall) = activity(&sleeper, &frames);
        let subject = Subject { sleeper: &sleeper, details: &details, frames, activity, syscall };
        if !subject.may_be_a_wait() {
            return;
        }
        let since =
            *sleep.since.get_or_insert_with(|| self.start_of(&sleeper).max(sleep.not_before));
        let age = self.now.0 - since;
        let (found, is_final) = match subject.names_its_mount() {
            true if age < confirm_from => (self.named_place(&subject), false),
            false if age < MIN_SEARCHED_AGE.min(confirm_from) => (None, false),
            // If the thread has woken meanwhile, its stack may have shown anything.
            _ => (self.search(&subject).filter(|_| self.is_still_asleep(&sleeper)), true),
        };
        sleep.wait = found.map(|found| self.describe(&subject, since, found).into());
        sleep.details = (!is_final).then_some(details);
    }

    fn is_still_asleep(&mut self, sleeper: &Sleeper) -> bool {
        let task = Address(sleeper.task);
        let words = self
            .reading
            .all([task.plus(self.layouts.core.task_sleeps), task.plus(self.layout.state)]);
        words[0] == sleeper.sleeps && words[1] as u32 != 0
    }

    fn start_of(&mut self, sleeper: &Sleeper) -> Monotonic {
        let (now, scheduler) = self.now;
        let task = Address(sleeper.task);
        let age = scheduler
            .and_then(|now| clock::asleep_for(task, now, self.layouts, self.layout, self.reading));
        now - age.filter(|_| self.is_still_asleep(sleeper)).unwrap_or_default()
    }

    fn describe(&mut self, subject: &Subject<'_>, since: Monotonic, found: Found) -> Wait {
        let Subject { sleeper, details, .. } = subject;
        let layout = self.layout;
        let members = [layout.runtime, layout.stack_pointer]
            .into_iter()
            .chain(layout.reads)
            .chain(layout.writes);
        let registers = (0..REGISTERS).map(|index| Address(sleeper.registers).plus(index * 8));
        let words =
            self.reading.all(members.map(|member| subject.task().plus(member)).chain(registers));
        let wakes_for_kill = sleeper.state & (task_bits::INTERRUPTIBLE | task_bits::WAKE_KILL) != 0;
        Wait {
            thread: sleeper.global_tid,
            sleeps: sleeper.sleeps,
            call: foldhash::fast::FixedState::default().hash_one(&words[1..]),
            runtime: Duration::from_nanos(words[0]),
            since,
            process: self.iterator.process(&details.task),
            syscall: subject.syscall.map(|syscall| syscall.name),
            activity: subject.activity,
            // A thread that is exiting takes no more signals.
            is_killable: wakes_for_kill
                && subject.activity != Activity::Exit
                && found.request.is_none_or(|request| request.can_be_withdrawn),
            is_dying: is_dying(sleeper),
            places: found.places,
            basis: found.basis,
        }
    }

    fn named_lead(&mut self, details: &SleeperDetails) -> Lead {
        let vfsmount = Address(details.mount);
        let superblock = self.reading.pointer(vfsmount.plus(self.layouts.core.vfsmount_super));
        Lead { superblock, vfsmount, dentry: Address(details.dentry), is_mapped: false }
    }

    fn named_place(&mut self, subject: &Subject<'_>) -> Option<Found> {
        let lead = self.named_lead(subject.details);
        let place = self.place(Lead { dentry: Address(0), ..lead }, subject.task())?;
        Some(Found { places: vec![place], basis: Basis::Unconfirmed, request: None })
    }

    fn search(&mut self, subject: &Subject<'_>) -> Option<Found> {
        let task = subject.task();
        let stack =
            Stack::read(task, Address(subject.sleeper.registers), self.layout, self.reading);
        let request = self.awaited_request(subject, &stack);
        let lookup = self.reading.pointer(task.plus(self.layout.lookup));
        // Another thread may have closed the descriptor since, and opened something else in its place.
        if subject.names_its_mount()
            && (!lookup.is_null() || stack.has_file(Address(subject.details.file)))
        {
            let lead = self.named_lead(subject.details);
            let filesystem = self.filesystem(lead.superblock)?;
            let mut place = self.place(lead, task)?;
            if !lookup.is_null() {
                place.path = self.paths(task).of_lookup(lookup, lead.vfsmount, lead.dentry);
            }
            let is_waiting =
                subject.is_uninterruptible() || subject.frames.are_in(&filesystem.code);
            return is_waiting.then(|| Found {
                places: vec![place],
                basis: Basis::Certain,
                request,
            });
        }
        let mut leads = stack.leads(task, &self.layouts.core, self.layout, self.reading);
        leads.retain(|lead| self.filesystem(lead.superblock).is_some());
        let basis = self.narrow(&mut leads, subject, request)?;
        let mut superblocks = Vec::new();
        for lead in &leads {
            if !superblocks.contains(&lead.superblock) && superblocks.len() < MAX_PLACES {
                superblocks.push(lead.superblock);
            }
        }
        let fullest = |superblock: &Address| {
            let its_own = leads.iter().filter(|lead| lead.superblock == *superblock);
            its_own.min_by_key(|lead| (lead.vfsmount.is_null(), lead.dentry.is_null())).copied()
        };
        let chosen: Vec<Lead> = superblocks.iter().filter_map(fullest).collect();
        let places: Vec<Place> =
            chosen.into_iter().filter_map(|lead| self.place(lead, task)).collect();
        (!places.is_empty()).then_some(Found { places, basis, request })
    }

    /// Keeps the leads that the rest of the evidence speaks for, and says how good that is.
    fn narrow(
        &mut self,
        leads: &mut Vec<Lead>,
        subject: &Subject<'_>,
        request: Option<AwaitedRequest>,
    ) -> Option<Basis> {
        if let Some(request) = request {
            let superblock =
                self.superblocks.find(request.dev, &self.layouts.core, self.reading)?;
            leads.retain(|lead| lead.superblock == superblock);
            let mut mounts =
                leads.iter().map(|lead| lead.vfsmount).filter(|mount| !mount.is_null());
            let has_one_mount =
                mounts.next().is_some_and(|first| mounts.all(|other| other == first));
            leads.push(Lead {
                superblock,
                vfsmount: Address(0),
                dentry: Address(0),
                is_mapped: false,
            });
            return Some(if has_one_mount { Basis::Certain } else { Basis::Likely });
        }
        let mut is_in_its_code = |lead: &Lead| {
            self.filesystem(lead.superblock)
                .is_some_and(|filesystem| subject.frames.are_in(&filesystem.code))
        };
        let is_file_fault =
            subject.activity == Activity::PageFault && subject.frames.are_on_a_file();
        if is_file_fault && leads.iter().any(|lead| lead.is_mapped) {
            leads.retain(|lead| lead.is_mapped);
        } else if leads.iter().any(&mut is_in_its_code) {
            leads.retain(is_in_its_code);
        } else {
            return subject.is_on_a_file().then_some(Basis::Possible);
        }
        Some(Basis::Likely)
    }

    fn awaited_request(&mut self, subject: &Subject<'_>, stack: &Stack) -> Option<AwaitedRequest> {
        let layout = subject.frames.are_in_fuse().then(|| self.layouts.fuse_request.get())??;
        let mut requests = stack.awaited_requests(layout, self.reading).into_iter();
        requests.find(|request| {
            let superblock = (request.dev != Dev::default())
                .then(|| self.superblocks.find(request.dev, &self.layouts.core, self.reading));
            let filesystem =
                superblock.flatten().and_then(|superblock| self.filesystem(superblock));
            filesystem.is_some_and(|filesystem| subject.frames.are_in(&filesystem.code))
        })
    }

    fn paths(&mut self, task: Address) -> Paths<'_, 'b> {
        Paths { task, core: &self.layouts.core, layout: self.layout, reading: self.reading }
    }

    fn place(&mut self, lead: Lead, task: Address) -> Option<Place> {
        let filesystem = self.filesystem(lead.superblock)?;
        let id = lead.vfsmount.container(self.layout.mount_vfs).plus(self.layout.mount_id);
        Some(Place {
            dev: filesystem.dev,
            fstype: filesystem.fstype.clone(),
            mount: (!lead.vfsmount.is_null()).then(|| self.reading.int(id)),
            path: (!lead.dentry.is_null())
                .then(|| self.paths(task).of(lead.vfsmount, lead.dentry))
                .flatten(),
        })
    }

    /// This is `None` for the kernel's own filesystems, in which a reader may wait for news for ever.
    fn filesystem(&mut self, superblock: Address) -> Option<Arc<Filesystem>> {
        let Self { layouts, layout, reading, iterator, .. } = self;
        let read = || {
            let name = reading.follow(superblock, &[layout.super_type, layout.type_name]);
            let name =
                String::from_utf8(reading.string(name)).ok().filter(|name| !name.is_empty())?;
            let FsType { class, driver } = FsType::named(&name);
            if class == Class::Virtual
                || reading.long(superblock.plus(layouts.core.super_flags)) & INTERNAL != 0
            {
                return None;
            }
            let subtype = reading.pointer(superblock.plus(layout.super_subtype));
            let fstype = match driver {
                Driver::Fuse if !subtype.is_null() => {
                    [name.as_bytes(), b".", &reading.string(subtype)].concat()
                }
                _ => name.as_bytes().to_vec(),
            };
            let statfs = reading.follow(superblock, &[layout.super_operations, layout.statfs]);
            Some(Arc::new(Filesystem {
                dev: reading.dev(superblock.plus(layouts.core.super_dev)),
                fstype: fstype.into(),
                code: Code::of(&name, &iterator.function_at(statfs.0)),
            }))
        };
        self.filesystems.entry(superblock).or_insert_with(read).clone()
    }
}
