//! Takes the compression and the archives off a saved file, and decodes the texts in it.

use std::{
    io::{Cursor, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;
use mountscope_model::table::saved::decoded;

use super::kind::{Packing, SIGNATURE_BYTES, Wanted};
use crate::cli::input;

/// How often a file may have been packed. A gzipped log in a .tar.gz has three layers.
const MAX_LAYERS: usize = 6;

/// The context of an error in reading a file, or in unpacking it. What came before that error is sound.
#[derive(Debug, thiserror::Error)]
#[error("{0} is cut short or damaged")]
pub struct Damaged(pub String);

/// A file, or a file in an archive.
#[derive(Clone)]
pub struct Source {
    /// For messages.
    pub name: String,
    /// Its path in the archive.
    pub member: Option<PathBuf>,
}

pub struct Unpacker<'a> {
    /// The command that advice names.
    pub command: &'a str,
    pub wanted: Wanted,
    /// Is given each text that may hold what is wanted.
    pub read: &'a mut dyn FnMut(&Source, &mut dyn Read) -> Result<()>,
}

impl Unpacker<'_> {
    pub fn open(&mut self, file: &Path) -> Result<()> {
        let name = input::name(file);
        ensure!(
            file == "-" || !file.is_dir(),
            "{name} is a directory: name a file in it, such as a bundle's {}",
            self.wanted.file_name()
        );
        self.unpack(&Source { name, member: None }, &mut input::open(file)?, 0)
    }

    fn unpack(&mut self, source: &Source, rest: &mut dyn Read, layers: usize) -> Result<()> {
        let name = &source.name;
        let damaged = || Damaged(name.clone());
        ensure!(layers <= MAX_LAYERS, "{name} is packed more than {MAX_LAYERS} times over");
        let mut head = Vec::new();
        let peeked = rest.take(SIGNATURE_BYTES).read_to_end(&mut head);
        let packing = Packing::of(&head);
        if let Err(error) = peeked {
            if matches!(packing, Packing::None) && !head.is_empty() {
                (self.read)(source, &mut decoded(&head[..]))?;
            }
            return Err(error).with_context(damaged);
        }
        let mut whole = Cursor::new(head).chain(rest);
        match packing {
            Packing::None => (self.read)(source, &mut decoded(whole)),
            Packing::Gzip => self.unpack(source, &mut MultiGzDecoder::new(whole), layers + 1),
            Packing::Tar => {
                let mut archive = tar::Archive::new(&mut whole);
                // Archives that were joined have the zeros of an end between them.
                archive.set_ignore_zeros(true);
                for entry in archive.entries().with_context(damaged)? {
                    let mut entry = entry.with_context(damaged)?;
                    let member = entry.path().with_context(damaged)?.into_owned();
                    if entry.header().entry_type().is_file() && self.wanted.may_be_in(&member) {
                        let name = format!("{} in {name}", member.display());
                        self.unpack(
                            &Source { name, member: Some(member) },
                            &mut entry,
                            layers + 1,
                        )?;
                    }
                }
                Ok(())
            }
            Packing::Foreign { what, program } => {
                bail!(
                    "{name} is {what}: use `{program} FILE | mountscope {} --from -`",
                    self.command
                )
            }
        }
    }
}
