//! A *file* of the history: events that are alike, oldest first.
//!
//! Their text is kept in blocks, which grow with the file. A flood then takes one allocation for dozens of
//! events, and a file with a single event wastes nothing.

use std::{collections::VecDeque, ops::Range};

use mountscope_model::event::{CallFilter, Time};

const LARGEST_BLOCK: usize = 16 << 10;
/// A block has room for this share of its file's events.
const BLOCKS_IN_FILE: usize = 8;
/// What a label and a block cost beyond the text. Each has a slot in a list that may be half empty.
const LABEL_BYTES: usize = 2 * size_of::<(Label, Range<usize>)>();
const BLOCK_BYTES: usize = 2 * size_of::<Block>() + 32;

/// What is known of an event without parsing it.
#[derive(Clone, Copy)]
pub struct Label {
    pub seq: u64,
    pub time: Time,
    pub name: &'static str,
    pub needs: CallFilter,
    /// Hashes of the paths that the event is about. For a call, the last is of its id instead.
    pub keys: [u32; 3],
}

/// An event's label and its JSON.
pub type Line<'a> = (&'a Label, &'a [u8]);

struct Block {
    labels: Vec<(Label, Range<usize>)>,
    text: Vec<u8>,
}

#[derive(Default)]
pub struct File {
    blocks: VecDeque<Block>,
    pub count: usize,
}

impl File {
    /// Adds an event, and gives the number of bytes by which the file has grown.
    pub fn push(&mut self, label: Label, json: &[u8]) -> usize {
        let has_room = |block: &Block| block.text.capacity() - block.text.len() >= json.len();
        let mut grown = LABEL_BYTES;
        if !self.blocks.back().is_some_and(has_room) {
            let lines = (self.count / BLOCKS_IN_FILE).min(LARGEST_BLOCK / json.len().max(1)).max(1);
            let text = Vec::with_capacity(lines * json.len());
            grown += BLOCK_BYTES + text.capacity();
            self.blocks.push_back(Block { labels: Vec::with_capacity(lines), text });
        }
        if let Some(Block { labels, text }) = self.blocks.back_mut() {
            labels.push((label, text.len()..text.len() + json.len()));
            text.extend_from_slice(json);
        }
        self.count += 1;
        grown
    }

    /// The label of the latest event in the oldest block.
    pub fn next_to_go(&self) -> Option<&Label> {
        Some(&self.blocks.front()?.labels.last()?.0)
    }

    /// Drops the oldest block, and gives the number of bytes that this frees.
    pub fn drop_oldest(&mut self) -> usize {
        let Some(Block { labels, text }) = self.blocks.pop_front() else { return 0 };
        self.count -= labels.len();
        if self.blocks.capacity() > 2 * self.blocks.len() {
            self.blocks.shrink_to(self.blocks.len() * 3 / 2);
        }
        BLOCK_BYTES + text.capacity() + labels.len() * LABEL_BYTES
    }

    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.blocks.iter().flat_map(|Block { labels, text }| {
            labels.iter().map(|(label, range)| (label, &text[range.clone()]))
        })
    }
}
