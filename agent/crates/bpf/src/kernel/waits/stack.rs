//! Finds the files, mounts and filesystems that the words on a sleeping thread's kernel stack point to.
//!
//! A word is taken for a struct if the pointers in that lead round to where they must. It may still be left over
//! from an earlier call, so the caller has to weigh what is found.

use mountscope_model::table::Dev;

use crate::kernel::{
    layout::{Core, FuseRequest, Sleeps},
    reading::{Address, Reading},
};

/// No thread that waits for a filesystem has more on its stack.
const MAX_WORDS: u64 = 1024;
const NULL: Address = Address(0);

/// The words from a thread's stack pointer up to its saved registers, the innermost first.
pub struct Stack {
    words: Vec<Address>,
    bounds: std::ops::Range<u64>,
}

/// Something of a filesystem that a stack points to. What is not known is null.
#[derive(Clone, Copy)]
pub struct Lead {
    pub superblock: Address,
    pub vfsmount: Address,
    pub dentry: Address,
    /// Whether it was found through a mapping of the thread's own.
    pub is_mapped: bool,
}

/// The FUSE request for whose answer a thread sleeps.
#[derive(Clone, Copy)]
pub struct AwaitedRequest {
    pub dev: Dev,
    /// Once the server has read a request, not even SIGKILL takes it back.
    pub can_be_withdrawn: bool,
}

/// Both architectures have the kernel at the top of the address space.
fn is_pointer(word: Address) -> bool {
    word.0 >> 56 == 0xff && word.0.is_multiple_of(8)
}

/// The pointer in this member of each struct. It is null wherever either is no pointer.
fn follow(structs: &[Address], member: u64, reading: &mut Reading<'_>) -> Vec<Address> {
    let valid: Vec<Address> = structs.iter().copied().filter(|start| is_pointer(*start)).collect();
    let mut values = reading.pointers(&valid, member).into_iter();
    let next = |start: &Address| is_pointer(*start).then(|| values.next()).flatten();
    structs
        .iter()
        .map(next)
        .map(|value| value.filter(|value| is_pointer(*value)).unwrap_or(NULL))
        .collect()
}

impl Stack {
    pub fn read(
        task: Address,
        registers: Address,
        layout: &Sleeps,
        reading: &mut Reading<'_>,
    ) -> Self {
        let top = reading.pointer(task.plus(layout.stack_pointer));
        let count = (registers.0.saturating_sub(top.0) / 8).min(MAX_WORDS);
        let words = reading.all((0..count).map(|index| top.plus(index * 8)));
        Self { words: words.into_iter().map(Address).collect(), bounds: top.0..registers.0 }
    }

    /// The kernel keeps flags in the low bits of a pointer to a descriptor's file.
    pub fn has_file(&self, file: Address) -> bool {
        self.words.iter().any(|word| word.0 & !7 == file.0)
    }

    fn pointers(&self) -> Vec<Address> {
        let is_elsewhere = |word: &Address| is_pointer(*word) && !self.bounds.contains(&word.0);
        self.words.iter().map(|word| if is_elsewhere(word) { *word } else { NULL }).collect()
    }

    /// The innermost comes first.
    pub fn leads(
        &self,
        task: Address,
        core: &Core,
        layout: &Sleeps,
        reading: &mut Reading<'_>,
    ) -> Vec<Lead> {
        let words = self.pointers();
        let memory = reading.pointer(task.plus(layout.memory));
        let mut along = |start: &[Address], members: &[u64]| {
            members
                .iter()
                .fold(start.to_vec(), |structs, member| follow(&structs, *member, reading))
        };
        let owners = along(&words, &[layout.area_memory]);
        let is_mapping = |index: usize| !memory.is_null() && owners[index] == memory;
        let mapped = along(&words, &[layout.area_file]);
        let files: Vec<Address> = (0..words.len())
            .map(|index| if is_mapping(index) { mapped[index] } else { words[index] })
            .collect();
        let file_inodes = along(&files, &[layout.file_inode]);
        let file_mounts = along(&files, &[layout.file_mount]);
        let file_dentries = along(&files, &[layout.file_dentry]);
        let dentry_inodes = along(&file_dentries, &[core.dentry_inode]);
        let is_file = |index: usize| {
            !file_inodes[index].is_null() && file_inodes[index] == dentry_inodes[index]
        };

        // A `struct path` is a mount that is followed by a dentry.
        let path = |index: usize| match is_file(index) {
            true => (file_mounts[index], file_dentries[index]),
            false => (words[index], words.get(index + 1).copied().unwrap_or(NULL)),
        };
        let (mounts, dentries): (Vec<Address>, Vec<Address>) = (0..words.len()).map(path).unzip();
        let of_mounts = along(&mounts, &[core.vfsmount_super]);
        let of_roots = along(&mounts, &[core.vfsmount_root, core.dentry_super]);
        let of_dentries = along(&dentries, &[core.dentry_super]);
        let hosts = along(&words, &[layout.inode_mapping, layout.mapping_inode]);
        let of_inodes = along(&words, &[layout.inode_super]);
        let lead = |index: usize| {
            let is_mount = !of_mounts[index].is_null() && of_mounts[index] == of_roots[index];
            let is_inode = !hosts[index].is_null() && hosts[index] == words[index];
            Lead {
                superblock: match (is_mount, is_inode) {
                    (true, _) => of_mounts[index],
                    (false, true) => of_inodes[index],
                    (false, false) => words[index],
                },
                vfsmount: if is_mount { mounts[index] } else { NULL },
                dentry: if is_mount && of_dentries[index] == of_mounts[index] {
                    dentries[index]
                } else {
                    NULL
                },
                is_mapped: is_mount && is_mapping(index),
            }
        };
        let mut leads: Vec<Lead> = (0..words.len()).map(lead).collect();
        let superblocks: Vec<Address> = leads.iter().map(|lead| lead.superblock).collect();
        let mut owners = along(&superblocks, &[core.super_root, core.dentry_super]).into_iter();
        leads.retain(|lead| owners.next() == Some(lead.superblock) && !lead.superblock.is_null());
        leads
    }

    /// A request's queue of waiters leads back into the stack of the thread that sleeps on it, so an old pointer
    /// cannot mislead this. Another kind of queue can, but gives the number of no FUSE filesystem.
    pub fn awaited_requests(
        &self,
        layout: &FuseRequest,
        reading: &mut Reading<'_>,
    ) -> Vec<AwaitedRequest> {
        let queues = self.pointers();
        let first_waiters = follow(&queues, 0, reading);
        let own = queues
            .into_iter()
            .zip(first_waiters)
            .filter(|(_, waiter)| self.bounds.contains(&waiter.0));
        let describe = |(queue, _): (Address, Address)| {
            let request = queue.container(layout.waiters);
            let connection = reading.follow(request, &[layout.owner, layout.owner_connection]);
            let flags = reading.long(request.plus(layout.flags));
            AwaitedRequest {
                dev: reading.dev(connection.plus(layout.connection_dev)),
                can_be_withdrawn: flags >> layout.pending_bit & 1 != 0
                    && flags >> layout.force_bit & 1 == 0,
            }
        };
        own.map(describe).collect()
    }
}
