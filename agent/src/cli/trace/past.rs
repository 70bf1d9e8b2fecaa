//! Traces saved events, for `trace --from`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use anyhow::Result;
use mountscope_profile::Record;
use mountscope_terminal::output::{self, Format, Paint};
use unicode_width::UnicodeWidthStr;

use super::{Arguments, headings::Headings, line::Layout, tracer::Tracer};
use crate::cli::saved::{self, Input, Place, Sorter};

/// How much is printed at a time.
const BLOCK_BYTES: usize = 64 * 1024;
/// The width of the column of nodes, while their names are not known.
const USUAL_NODE_WIDTH: usize = 12;
/// How long stdin may take before the user is told why nothing is printed.
const SILENT_WAIT: Duration = Duration::from_secs(3);

pub fn run(arguments: Arguments) -> Result<()> {
    let input = if arguments.follow { as_they_come(arguments) } else { in_order(arguments) }?;
    input.notes.into_iter().chain(input.tally.note()).for_each(output::warn);
    Ok(())
}

fn start(arguments: Arguments, node_width: Option<usize>) -> (Tracer, Layout) {
    let layout = Layout { paint: Paint::for_stdout(), is_of_the_past: true, node_width };
    let mut tracer = Tracer::new(arguments.filter, Format::from_json_flag(arguments.json), layout);
    tracer.may_lack_calls = true;
    (tracer, layout)
}

fn as_they_come(mut arguments: Arguments) -> Result<Input> {
    let files = std::mem::take(&mut arguments.from);
    let since = arguments.since;
    let (mut tracer, _) = start(arguments, Some(USUAL_NODE_WIDTH));
    let input = saved::read_as_they_come("trace", &files, |json, record| {
        if since.is_none_or(|since| record.time >= since) {
            add(&mut tracer, json, record)?;
        }
        output::print(tracer.take_finished_output())
    })?;
    tracer.show_rest();
    output::print(tracer.take_output())?;
    Ok(input)
}

fn in_order(arguments: Arguments) -> Result<Input> {
    let events =
        explaining_the_wait(&arguments.from, || saved::read_in_order("trace", &arguments.from))?;
    let since = arguments.since;
    let is_json = arguments.json;
    let (mut tracer, layout) =
        start(arguments, events.longest_node.as_ref().map(|node| node.width()));
    // Some lines are known only long after their time, such as that of an abandoned sequence. So the lines are sorted
    // in turn.
    let mut lines = Sorter::default();
    let mut pass_on = |tracer: &mut Tracer| {
        if is_json {
            return output::print(tracer.take_finished_output());
        }
        tracer.take_lines().iter().try_for_each(|(time, line)| lines.push(Place::at(*time), line))
    };
    let input = events.for_each(|json, record| {
        if since.is_none_or(|since| record.time >= since) {
            add(&mut tracer, json, record)?;
        }
        pass_on(&mut tracer)
    })?;
    tracer.show_rest();
    pass_on(&mut tracer)?;

    let mut headings = Headings::new(layout);
    let mut block = Vec::new();
    lines.for_each(|place, line| {
        block.extend(headings.before(place.time).bytes());
        block.extend_from_slice(line);
        if block.len() < BLOCK_BYTES { Ok(()) } else { output::print(std::mem::take(&mut block)) }
    })?;
    output::print(block)?;
    Ok(input)
}

/// Adds an event. For `--json` it is put on one line, however it was laid out.
fn add(tracer: &mut Tracer, json: &[u8], record: Record) -> Result<()> {
    let mut line = Vec::new();
    if tracer.format == Format::Json {
        serde_transcode::transcode(
            &mut serde_json::Deserializer::from_slice(json),
            &mut serde_json::Serializer::new(&mut line),
        )?;
        line.push(b'\n');
    }
    tracer.add_event(&line, record);
    Ok(())
}

/// A pipe from `journalctl -f` never ends, and nothing would say why the screen stays empty.
fn explaining_the_wait<T>(files: &[PathBuf], read: impl FnOnce() -> T) -> T {
    let (_reading, has_ended) = mpsc::channel::<()>();
    if files.iter().any(|file| file == "-") && io::stderr().is_terminal() {
        std::thread::spawn(move || {
            if has_ended.recv_timeout(SILENT_WAIT) == Err(RecvTimeoutError::Timeout) {
                output::warn(
                    "reading stdin to its end, to put its events in order; if it has no end, add --follow",
                );
            }
        });
    }
    read()
}
