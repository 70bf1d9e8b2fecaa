//! A *file* of the history: events that are alike, oldest first.
//!
//! Their text is kept in blocks, which grow with the file, so that a file with a single event wastes nothing. A
//! block is compressed once it is full. Its events are so alike that this saves most of its memory.

use std::{collections::VecDeque, ops::Range};

use foldhash::HashMap;
use mountscope_model::event::{CallFilter, Time};

const LARGEST_BLOCK: usize = 16 << 10;
/// A block has room for this share of its file's events.
const BLOCKS_IN_FILE: usize = 8;
/// What a block costs beyond its labels and its text. It has a slot in a list that may be half empty.
const BLOCK_BYTES: usize = 2 * size_of::<Block>() + 32;
/// A block counts as at least this share of its plain text. That bounds the memory which it takes to read them all.
pub const MAX_COMPRESSION: usize = 4;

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

enum Content {
    Plain(Vec<u8>),
    Compressed(Vec<u8>),
}

struct Block {
    /// Each label comes with the place at which its line ends in the plain text.
    labels: Vec<(Label, usize)>,
    content: Content,
}

impl Block {
    fn plain_bytes(&self) -> usize {
        self.labels.last().map_or(0, |(_, end)| *end)
    }

    fn bytes(&self) -> usize {
        let (Content::Plain(content) | Content::Compressed(content)) = &self.content;
        let labels = self.labels.capacity() * size_of::<(Label, usize)>();
        BLOCK_BYTES + labels + content.capacity().max(self.plain_bytes() / MAX_COMPRESSION)
    }

    /// Adds an event if there is room for it.
    fn try_push(&mut self, label: Label, json: &[u8]) -> bool {
        let Content::Plain(text) = &mut self.content else { return false };
        let fits = text.capacity() - text.len() >= json.len();
        if fits {
            text.extend_from_slice(json);
            self.labels.push((label, text.len()));
        }
        fits
    }

    fn compress(&mut self) {
        if let Content::Plain(text) = &self.content {
            // The copy has no spare capacity, and leaves none as a hole in the heap.
            self.content = Content::Compressed(lz4_flex::block::compress(text).as_slice().to_vec());
        }
    }
}

/// Where an event is. A [`Reader`] gives its JSON.
pub struct Line<'a> {
    pub label: &'a Label,
    file: &'a File,
    block: &'a Block,
    range: Range<usize>,
}

/// Keeps the latest block of each file in plain text, so that reading lines in order decompresses each block once.
#[derive(Default)]
pub struct Reader(HashMap<*const File, (*const Block, Vec<u8>)>);

impl Reader {
    pub fn json<'a>(&'a mut self, line: &Line<'a>) -> &'a [u8] {
        let text = match &line.block.content {
            Content::Plain(text) => text,
            Content::Compressed(compressed) => {
                let (block, text) = self.0.entry(line.file).or_default();
                if !std::ptr::eq(*block, line.block) {
                    *block = line.block;
                    *text = lz4_flex::block::decompress(compressed, line.block.plain_bytes())
                        .expect("the history has compressed this block itself");
                }
                text
            }
        };
        &text[line.range.clone()]
    }
}

#[derive(Default)]
pub struct File {
    blocks: VecDeque<Block>,
    pub count: usize,
    pub bytes: usize,
}

impl File {
    pub fn push(&mut self, label: Label, json: &[u8]) {
        self.count += 1;
        if let Some(block) = self.blocks.back_mut() {
            self.bytes -= block.bytes();
            let is_added = block.try_push(label, json);
            if !is_added {
                block.compress();
            }
            self.bytes += block.bytes();
            if is_added {
                return;
            }
        }
        let lines = (self.count / BLOCKS_IN_FILE).min(LARGEST_BLOCK / json.len().max(1)).max(1);
        let mut block = Block {
            labels: Vec::with_capacity(lines),
            content: Content::Plain(Vec::with_capacity(lines * json.len())),
        };
        block.try_push(label, json);
        self.bytes += block.bytes();
        self.blocks.push_back(block);
    }

    /// The label of the latest event in the oldest block.
    pub fn next_to_go(&self) -> Option<&Label> {
        Some(&self.blocks.front()?.labels.last()?.0)
    }

    /// Drops the oldest block, and gives the number of bytes that this frees.
    pub fn drop_oldest(&mut self) -> usize {
        let Some(block) = self.blocks.pop_front() else { return 0 };
        self.count -= block.labels.len();
        self.bytes -= block.bytes();
        if self.blocks.capacity() > 2 * self.blocks.len() {
            self.blocks.shrink_to(self.blocks.len() * 3 / 2);
        }
        block.bytes()
    }

    pub fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.blocks.iter().flat_map(move |block| {
            let mut start = 0;
            block.labels.iter().map(move |(label, end)| {
                let range = std::mem::replace(&mut start, *end)..*end;
                Line { label, file: self, block, range }
            })
        })
    }
}
