//! Reads saved events for `profile --from` and `trace --from`.

use std::{
    io::{self, Read},
    path::PathBuf,
};

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use mountscope_model::units::{count, counted};
use mountscope_profile::{
    Record,
    saved::{Reader, Tally},
};
use mountscope_terminal::output::{self, joined};

use super::{
    Place, Sorter,
    kind::{Contents, SAMPLE_BYTES, Wanted},
    unpack::{Damaged, Source, Unpacker},
};
use crate::cli::input;

/// How many runs of daemons the files may have between them.
const MAX_INSTANCES: usize = 100_000;
/// How many files get a note of their own.
const MAX_NOTES: usize = 20;

/// What the files held besides their events.
#[derive(Default)]
pub struct Input {
    pub tally: Tally,
    /// On the files that were damaged, or had no events.
    pub notes: Vec<String>,
}

/// The events of some files, ready to be gone through in order.
pub struct Events {
    sorter: Sorter,
    input: Input,
    /// The longest name of a node, if there are several.
    pub longest_node: Option<String>,
}

/// Reads the files to their ends. `command` is named in advice.
pub fn read_in_order(command: &str, files: &[PathBuf]) -> Result<Events> {
    let mut sorter = Sorter::default();
    // For each run of a daemon, how many events it has that have no number.
    let mut unnumbered = HashMap::<u64, u64>::default();
    let mut longest_node: Option<String> = None;
    let mut has_several_nodes = false;
    let input = read_as_they_come(command, files, |json, record| {
        let longest = longest_node.get_or_insert_with(|| record.node.clone());
        has_several_nodes |= *longest != record.node;
        if record.node.len() > longest.len() {
            longest.clone_from(&record.node);
        }
        let origin = record.origin();
        let earlier = unnumbered.entry(origin).or_default();
        // Events that have lost their `instance` or their `seq` on the way are a series of their own, as they come.
        let (series, number) = match record.seq.filter(|_| !record.instance.is_empty()) {
            Some(seq) => (origin, seq),
            None => (!origin, std::mem::replace(earlier, *earlier + 1)),
        };
        ensure!(
            unnumbered.len() <= MAX_INSTANCES,
            "the events are of more than {} runs of daemons, which is the limit: give fewer files",
            count(MAX_INSTANCES as u64)
        );
        sorter.push(Place { series, number, time: record.time }, json)
    })?;
    Ok(Events { sorter, input, longest_node: longest_node.filter(|_| has_several_nodes) })
}

impl Events {
    /// Calls `take` once with each event and its JSON. Those of one daemon come in the order in which it wrote them,
    /// and those of several are merged by their times.
    pub fn for_each(mut self, mut take: impl FnMut(&[u8], Record) -> Result<()>) -> Result<Input> {
        let mut latest = HashMap::default();
        let mut repeats = 0;
        self.sorter.for_each(|place, json| {
            if latest.insert(place.series, place.number) == Some(place.number) {
                repeats += 1;
                return Ok(());
            }
            take(
                json,
                Record::parse(json).context("the temporary file of events has been altered")?,
            )
        })?;
        self.input.tally.events -= repeats;
        if repeats > 0 {
            output::warn(format_args!(
                "left out {} that the input repeats",
                counted(repeats, "event")
            ));
        }
        Ok(self.input)
    }
}

/// Calls `take` with each event and its JSON as soon as it has been read, until that fails.
pub fn read_as_they_come(
    command: &str,
    files: &[PathBuf],
    mut take: impl FnMut(&[u8], Record) -> Result<()>,
) -> Result<Input> {
    let mut reader = Reader::default();
    let mut notes = Notes::default();
    for file in files {
        let mut read = |source: &Source, text: &mut dyn Read| {
            let before = reader.tally.events;
            match read_text(&mut reader, source, text, &mut take) {
                // The other files of an archive may be sound.
                Err(error) if error.is::<Damaged>() => notes.add(Note::Cause(format!("{error:#}"))),
                Err(error) => return Err(error),
                Ok(_) if reader.tally.events > before => {}
                Ok(sample) => notes.add(match Contents::of(&sample).in_place_of(Wanted::Events) {
                    Some(other) => Note::Cause(format!("{} {other}", source.name)),
                    None => Note::NoEvents(source.name.clone()),
                }),
            }
            Ok(())
        };
        match (Unpacker { command, wanted: Wanted::Events, read: &mut read }).open(file) {
            Err(error) if error.is::<Damaged>() => notes.add(Note::Cause(format!("{error:#}"))),
            result => result?,
        }
    }
    let tally = reader.tally;
    if tally.events == 0 {
        let names = joined(&Vec::from_iter(files.iter().map(|file| input::name(file))), ", ");
        if !notes.causes.is_empty() && notes.others.is_empty() {
            bail!("no events, since {}", joined(&notes.causes, "; "));
        }
        bail!("no events in {names}: {}", why_none(&tally));
    }
    Ok(Input { tally, notes: notes.into_sentences() })
}

/// Gives the start of the text, by which one without events can be told.
fn read_text(
    reader: &mut Reader,
    source: &Source,
    text: &mut dyn Read,
    take: &mut impl FnMut(&[u8], Record) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut sample = Vec::new();
    let mut block = vec![0; 64 * 1024];
    loop {
        let mut taken = Ok(());
        let mut found = |json: &[u8], record| {
            if taken.is_ok() {
                taken = take(json, record);
            }
        };
        match text.read(&mut block) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(length @ 1..) => {
                sample.extend_from_slice(&block[..length.min(SAMPLE_BYTES - sample.len())]);
                reader.feed(&block[..length], &mut found);
                taken?;
            }
            end => {
                reader.finish(&mut found);
                taken?;
                return end.map(|_| sample).with_context(|| Damaged(source.name.clone()));
            }
        }
    }
}

enum Note {
    /// Says why a file has no events, or only some.
    Cause(String),
    /// Names a file that has none, for no known cause.
    NoEvents(String),
}

/// What there is to say of single files.
#[derive(Default)]
struct Notes {
    causes: Vec<String>,
    others: Vec<String>,
    unnamed: u64,
}

impl Notes {
    fn add(&mut self, note: Note) {
        match note {
            _ if self.causes.len() + self.others.len() >= MAX_NOTES => self.unnamed += 1,
            Note::Cause(cause) => self.causes.push(cause),
            Note::NoEvents(name) => self.others.push(format!("{name} has no events")),
        }
    }

    fn into_sentences(self) -> Vec<String> {
        let rest = (self.unnamed > 0).then(|| {
            format!("Events are also missing from {}", counted(self.unnamed, "other file"))
        });
        self.causes.into_iter().chain(self.others).chain(rest).map(|note| note + ".").collect()
    }
}

fn why_none(tally: &Tally) -> String {
    let advice = match &tally.first_problem {
        Some(problem) => &format!("the first cannot be read, since {problem}"),
        None if tally.unreadable > 0 => "its events are cut short, or are no longer JSON",
        None => {
            "it should hold what `mountscope run` prints on stdout, or be a bundle with an events.jsonl"
        }
    };
    let skipped = tally.note().map(|note| format!(". {note}")).unwrap_or_default();
    format!("{advice}{skipped}")
}
