//! Reads the kernel's memory, through the programs in `ebpf/probes/src/memory/`.
//!
//! This takes no lock and no reference in the kernel, so it cannot hang and disturbs nobody. In turn,
//! what it reads may have been freed meanwhile. A bad address reads as zero.

use std::os::fd::{AsFd, OwnedFd};

use mountscope_abi::WORDS_AT_ONCE;
use mountscope_sys::{bpf, mapped_memory::Words};
use nix::errno::Errno;

use super::{ProbeError, Probes};

/// It needs nothing else of the probes, and goes on working after they have been dropped.
pub struct KernelMemory {
    words: Words,
    read_words: OwnedFd,
    follow_links: OwnedFd,
    find_anchors: OwnedFd,
    /// Kernels before 5.19 refuse this one.
    find_cpu_mark: Option<OwnedFd>,
}

impl Probes {
    pub fn kernel_memory(&mut self) -> Result<KernelMemory, ProbeError> {
        let object = &mut self.object;
        Ok(KernelMemory {
            words: object.shared_array("WORDS")?,
            read_words: object.program("read_words")?,
            follow_links: object.program("follow_links")?,
            find_anchors: object.program("find_anchors")?,
            find_cpu_mark: object.program("find_cpu_mark").ok(),
        })
    }
}

impl KernelMemory {
    /// The eight bytes at each of these addresses.
    pub fn read(&mut self, addresses: &[u64]) -> Result<Vec<u64>, Errno> {
        let mut values = Vec::with_capacity(addresses.len());
        for batch in addresses.chunks(WORDS_AT_ONCE) {
            batch.iter().enumerate().for_each(|(index, address)| self.words.set(index, *address));
            bpf::run(self.read_words.as_fd(), &[batch.len() as u64])?;
            values.extend((0..batch.len()).map(|index| self.words.get(index)));
        }
        Ok(values)
    }

    /// The nodes that come after `start` in a linked list, which ends with a null or leads back to
    /// `start`. `link` is the offset of the pointer within a node. This is `None` if there are more than
    /// `max_nodes`, as it seems when a node was taken out of the list while the walk stood on it.
    pub fn follow_links(
        &mut self,
        start: u64,
        link: u64,
        max_nodes: usize,
    ) -> Result<Option<Vec<u64>>, Errno> {
        let mut nodes: Vec<u64> = Vec::new();
        while nodes.len() <= max_nodes {
            let from = nodes.last().copied().unwrap_or(start);
            bpf::run(self.follow_links.as_fd(), &[from, link, start])?;
            for node in (0..WORDS_AT_ONCE).map(|index| self.words.get(index)) {
                if node == 0 || node == start {
                    return Ok(Some(nodes));
                }
                if nodes.last() == Some(&node) {
                    return Ok(None);
                }
                nodes.push(node);
            }
        }
        Ok(None)
    }

    /// The address of the calling thread's `task_struct`.
    pub fn own_task(&mut self) -> Result<u64, Errno> {
        bpf::run(self.find_anchors.as_fd(), &[])?;
        Ok(self.words.get(0))
    }

    /// What must be added to the address of a per-CPU variable to reach each CPU's copy of it. This is
    /// the kernel's `__per_cpu_offset`. `pointers` is the offset of `pptrs` in `struct bpf_array`.
    pub fn cpu_offsets(&mut self, pointers: u64) -> Result<Vec<u64>, Errno> {
        bpf::run(self.find_anchors.as_fd(), &[])?;
        let variable = self.read(&[self.words.get(1).wrapping_add(pointers)])?[0];
        let program = self.find_cpu_mark.as_ref().ok_or(Errno::ENOSYS)?;
        let mut offsets = Vec::new();
        loop {
            bpf::run(program.as_fd(), &[offsets.len() as u64])?;
            match self.words.get(0) {
                0 => return Ok(offsets),
                copy => offsets.push(copy.wrapping_sub(variable)),
            }
        }
    }
}
