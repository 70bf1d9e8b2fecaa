//! Reads the files that `--from` names.
//!
//! `kind` alone tells what a file is, and `unpack` takes the packing off it. `events` and `table` then read the text
//! for the commands that want each. `sort` puts more events in order than fit in memory.

mod events;
mod kind;
mod sort;
mod table;
mod unpack;

pub use self::{
    events::{Input, read_as_they_come, read_in_order},
    sort::{Place, Sorter},
    table::read_table,
};
