//! One look at the kernel's memory, which lets the code that follows pointers be written plainly.

use mountscope_model::table::{Dev, path::PATH_MAX};

use crate::probes::memory::KernelMemory;

/// No list of superblocks, mounts or devices is longer than this.
const MAX_NODES: usize = 2_000_000;
/// How often a list is walked again because it changed under the walk.
const WALKS: usize = 4;
/// The most addresses that are noted for the next look.
const MAX_EXPECTED: usize = 128;

/// The address of something in the kernel. It may be garbage, so adding to it never overflows.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Address(pub u64);

impl Address {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn plus(self, offset: u64) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// The struct that has its member with this offset here.
    pub fn container(self, offset: u64) -> Self {
        Self(self.0.wrapping_sub(offset))
    }

    /// Only aligned words are read, since the bytes after a small member may be in no page.
    fn word(self) -> u64 {
        self.0 & !7
    }

    /// Moves the member at this address to the low end of the word that was read for it. Both
    /// architectures that the probes serve are little-endian.
    fn pick(self, word: u64) -> u64 {
        word >> (self.0 % 8 * 8)
    }
}

/// The words on which an answer rests and that can change, each with its address. While they keep their
/// values, the answer still holds. Comparing them costs far less than working the answer out again.
#[derive(Clone, Debug, Default)]
pub struct Watch(pub(super) Box<[(u64, u64)]>);

pub struct Reading<'a> {
    memory: &'a mut KernelMemory,
    /// The words that were fetched at the start, with their addresses.
    fetched: Vec<(u64, u64)>,
    used: Vec<u64>,
    watched: Vec<(u64, u64)>,
    has_failed: bool,
}

impl<'a> Reading<'a> {
    /// Fetches the words at `expected` with one syscall. Any other word costs a syscall of its own.
    pub fn expecting(memory: &'a mut KernelMemory, expected: Vec<u64>) -> Self {
        let values = memory.read(&expected).unwrap_or_default();
        let fetched = expected.into_iter().zip(values).collect();
        Self { memory, fetched, used: Vec::new(), watched: Vec::new(), has_failed: false }
    }

    /// Gives the addresses that were used, for the next look to expect. This is `None` if a syscall
    /// failed, and nothing that was read may then be believed.
    pub fn finish(self) -> Option<Vec<u64>> {
        (!self.has_failed).then_some(self.used)
    }

    pub fn long(&mut self, at: Address) -> u64 {
        at.pick(self.word_at(at.word()))
    }

    fn word_at(&mut self, address: u64) -> u64 {
        if self.used.len() < MAX_EXPECTED && !self.used.contains(&address) {
            self.used.push(address);
        }
        match self.fetched.iter().find(|(fetched, _)| *fetched == address) {
            Some((_, word)) => *word,
            None => self.all([Address(address)])[0],
        }
    }

    /// As [`Self::long`], and the word becomes part of the [`Watch`].
    pub fn watched(&mut self, at: Address) -> u64 {
        let word = self.word_at(at.word());
        self.watched.push((at.word(), word));
        at.pick(word)
    }

    /// As [`Self::all`], for members that fill their words, and those become part of the [`Watch`].
    pub fn all_watched(&mut self, members: Vec<Address>) -> Vec<u64> {
        let words = self.all(members.iter().copied());
        self.watched.extend(members.iter().map(|at| at.word()).zip(words.iter().copied()));
        words
    }

    pub fn take_watch(&mut self) -> Watch {
        let mut words = std::mem::take(&mut self.watched);
        words.sort_by_key(|(address, _)| *address);
        words.dedup_by_key(|(address, _)| *address);
        Watch(words.into())
    }

    pub fn int(&mut self, at: Address) -> u32 {
        self.long(at) as u32
    }

    pub fn short(&mut self, at: Address) -> u16 {
        self.long(at) as u16
    }

    pub fn pointer(&mut self, at: Address) -> Address {
        Address(self.long(at))
    }

    pub fn dev(&mut self, at: Address) -> Dev {
        Dev::from_kernel(self.int(at))
    }

    pub fn bytes<const LENGTH: usize>(&mut self, at: Address) -> [u8; LENGTH] {
        let bytes = self.all((0..LENGTH as u64).map(|offset| at.plus(offset)));
        std::array::from_fn(|index| bytes[index] as u8)
    }

    /// The C string at this address, or as much of it as a path can have.
    pub fn string(&mut self, at: Address) -> Vec<u8> {
        const WORDS: u64 = 6;
        let mut bytes = Vec::new();
        let skipped = (at.0 % 8) as usize;
        while bytes.len() < PATH_MAX && !bytes.iter().skip(skipped).any(|byte| *byte == 0) {
            let next = Address(at.word()).plus(bytes.len() as u64);
            let words = self.all((0..WORDS).map(|index| next.plus(index * 8)));
            bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
        }
        bytes.into_iter().skip(skipped).take_while(|byte| *byte != 0).collect()
    }

    /// Follows one pointer after another, each at its offset in the struct before.
    pub fn follow(&mut self, start: Address, offsets: &[u64]) -> Address {
        offsets.iter().fold(start, |at, offset| self.pointer(at.plus(*offset)))
    }

    /// Reads many members at once. The upper bits of a small member's value belong to its neighbours.
    pub fn all(&mut self, members: impl IntoIterator<Item = Address>) -> Vec<u64> {
        let members: Vec<Address> = members.into_iter().collect();
        let words = self.memory.read(&members.iter().map(|at| at.word()).collect::<Vec<u64>>());
        self.has_failed |= words.is_err();
        let words = words.unwrap_or_else(|_| vec![0; members.len()]);
        members.iter().zip(words).map(|(at, word)| at.pick(word)).collect()
    }

    /// Reads the member with this offset of each of the structs.
    pub fn each(&mut self, structs: &[Address], offset: u64) -> Vec<u64> {
        self.all(structs.iter().map(|start| start.plus(offset)))
    }

    /// As [`Self::each`], for a member that is a pointer.
    pub fn pointers(&mut self, structs: &[Address], offset: u64) -> Vec<Address> {
        self.each(structs, offset).into_iter().map(Address).collect()
    }

    /// The nodes after `start` in a list whose nodes have their link at the offset `link`.
    pub fn chain(&mut self, start: Address, link: u64) -> Option<Vec<Address>> {
        self.walk(start, link, MAX_NODES)
    }

    fn walk(&mut self, start: Address, link: u64, max_nodes: usize) -> Option<Vec<Address>> {
        let mut walks = (0..WALKS).map(|_| self.memory.follow_links(start.0, link, max_nodes));
        let nodes = walks.find_map(|walk| walk.ok().flatten())?;
        Some(nodes.into_iter().map(Address).collect())
    }

    /// The structs on a `list_head`, which each are linked by their member with the offset `member`.
    pub fn list(&mut self, head: Address, member: u64) -> Option<Vec<Address>> {
        self.short_list(head, member, MAX_NODES)
    }

    /// As [`Self::list`], for a list whose nodes often move to another. A walk that follows one of them
    /// never comes back, so it is given up after `max_nodes`.
    pub fn short_list(
        &mut self,
        head: Address,
        member: u64,
        max_nodes: usize,
    ) -> Option<Vec<Address>> {
        Some(
            self.walk(head, 0, max_nodes)?.into_iter().map(|node| node.container(member)).collect(),
        )
    }

    pub fn own_task(&mut self) -> Option<Address> {
        self.memory.own_task().ok().map(Address)
    }
}
