//! Puts items in order with little memory, however many there are.
//!
//! Each item belongs to a *series*, within which its number decides. The series are merged by time. No single key gives
//! that order, because the times of one daemon's events do not always rise with their numbers. So this is a merge sort
//! of two levels: sorted *runs* go to a temporary file, the runs of each series are merged, and then the series are.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    io::{self, BufWriter, Read, Seek, SeekFrom, Write},
    ops::Range,
};

use anyhow::{Context, Result};
use mountscope_model::event::Time;
use tempfile::SpooledTempFile;

/// How much is sorted at a time.
const BATCH_BYTES: usize = 8 << 20;
/// Up to this size the temporary file stays in memory, so most inputs need no writable directory.
const MEMORY_BYTES: usize = 16 << 20;
/// In the file, an item follows its number, its time and its length.
type Header = [[u8; 8]; 3];
const HEADER_BYTES: u64 = size_of::<Header>() as u64;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Place {
    pub series: u64,
    pub number: u64,
    pub time: Time,
}

impl Place {
    /// The place of an item that is sorted by its time alone.
    pub fn at(time: Time) -> Self {
        Self { series: 0, number: time.0.abs_diff(i64::MIN), time }
    }
}

pub struct Sorter {
    max_batch_bytes: usize,
    batch: Vec<(Place, Range<usize>)>,
    bytes: Vec<u8>,
    /// It has no name, so nothing is left of it when the process ends.
    file: SpooledTempFile,
    /// Where the runs of each series are in the file.
    runs: BTreeMap<u64, Vec<Range<u64>>>,
}

/// The first item of a run that has not been given out. Of two with one number, the earlier in the file comes first.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct Head {
    number: u64,
    start: u64,
    time: Time,
    length: u64,
    end_of_run: u64,
}

impl Default for Sorter {
    fn default() -> Self {
        Self {
            max_batch_bytes: BATCH_BYTES,
            batch: Vec::new(),
            bytes: Vec::new(),
            file: SpooledTempFile::new(MEMORY_BYTES),
            runs: BTreeMap::new(),
        }
    }
}

impl Sorter {
    pub fn push(&mut self, place: Place, item: &[u8]) -> Result<()> {
        self.batch.push((place, self.bytes.len()..self.bytes.len() + item.len()));
        self.bytes.extend_from_slice(item);
        if self.bytes.len() >= self.max_batch_bytes {
            self.write_batch().with_context(problem)?;
        }
        Ok(())
    }

    /// Gives each item to `take`. Those with the same series and number keep their order.
    pub fn for_each(mut self, mut take: impl FnMut(Place, &[u8]) -> Result<()>) -> Result<()> {
        self.write_batch().with_context(problem)?;
        let Self { mut file, runs, .. } = self;
        let mut all_series = Vec::new();
        let mut by_time = BinaryHeap::new();
        for (index, (series, runs)) in runs.into_iter().enumerate() {
            let heads = runs.into_iter().map(|run| head_of(&mut file, run).map(Reverse));
            let heads = heads.collect::<io::Result<BinaryHeap<_>>>().with_context(problem)?;
            by_time.extend(heads.peek().map(|Reverse(head)| Reverse((head.time, index))));
            all_series.push((series, heads));
        }
        let mut item = Vec::new();
        while let Some(Reverse((time, index))) = by_time.pop() {
            let (series, heads) = &mut all_series[index];
            let Some(Reverse(head)) = heads.pop() else { continue };
            item.resize(head.length as usize, 0);
            read_at(&mut file, head.start, &mut item).with_context(problem)?;
            take(Place { series: *series, number: head.number, time }, &item)?;
            let rest = head.start + head.length..head.end_of_run;
            if !rest.is_empty() {
                heads.push(Reverse(head_of(&mut file, rest).with_context(problem)?));
            }
            by_time.extend(heads.peek().map(|Reverse(head)| Reverse((head.time, index))));
        }
        Ok(())
    }

    fn write_batch(&mut self) -> io::Result<()> {
        self.batch.sort_by_key(|(place, _)| (place.series, place.number));
        let mut end = self.file.stream_position()?;
        let mut file = BufWriter::new(&mut self.file);
        for run in self.batch.chunk_by(|(one, _), (other, _)| one.series == other.series) {
            let start = end;
            for (place, range) in run {
                let length = range.len() as u64;
                let header: Header =
                    [place.number, place.time.0.cast_unsigned(), length].map(u64::to_ne_bytes);
                file.write_all(header.as_flattened())?;
                file.write_all(&self.bytes[range.clone()])?;
                end += HEADER_BYTES + length;
            }
            self.runs.entry(run[0].0.series).or_default().push(start..end);
        }
        self.batch.clear();
        self.bytes.clear();
        file.flush()
    }
}

fn head_of(file: &mut SpooledTempFile, run: Range<u64>) -> io::Result<Head> {
    let mut header = Header::default();
    read_at(file, run.start, header.as_flattened_mut())?;
    let [number, time, length] = header.map(u64::from_ne_bytes);
    let start = run.start + HEADER_BYTES;
    Ok(Head { number, start, time: Time(time.cast_signed()), length, end_of_run: run.end })
}

fn read_at(file: &mut SpooledTempFile, start: u64, bytes: &mut [u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(start))?;
    file.read_exact(bytes)
}

fn problem() -> String {
    format!(
        "cannot put the events in order in {} (set TMPDIR to a directory that has room for them)",
        std::env::temp_dir().display()
    )
}

#[cfg(test)]
mod tests {
    use super::{Place, Sorter, Time};

    #[test]
    fn a_series_keeps_to_its_numbers_and_several_are_merged_by_time() {
        // The time of `c` is before that of `b`, and `d` has the number of `e`.
        let items = [
            (1, 1, 10, "a"),
            (1, 2, 30, "b"),
            (1, 3, 20, "c"),
            (2, 7, 15, "d"),
            (2, 7, 15, "e"),
            (2, 8, 40, "f"),
        ];
        for max_batch_bytes in 1..=items.len() {
            let mut sorter = Sorter { max_batch_bytes, ..Sorter::default() };
            for (series, number, time, item) in [5, 2, 3, 1, 4, 0].map(|index| items[index]) {
                sorter.push(Place { series, number, time: Time(time) }, item.as_bytes()).unwrap();
            }
            let mut order = Vec::new();
            let take = |_, item: &[u8]| {
                order.extend_from_slice(item);
                Ok(())
            };
            sorter.for_each(take).unwrap();
            assert_eq!(order, b"adebcf");
        }
    }
}
