//! Writes the file that `doctor --bundle` makes. The agents have masked the secrets in all of it.

use std::{
    fs::File,
    io::{self, Seek},
    path::{Path, PathBuf},
    sync::Mutex,
    time::SystemTime,
};

use anyhow::{Context, Result, anyhow, ensure};
use flate2::{Compression, write::GzEncoder};
use mountscope_model::{
    answers::{self, doctor::Report},
    units::counted,
};
use mountscope_terminal::output::{self, Paint};
use tempfile::NamedTempFile;

use super::text;
use crate::{
    agents::Node,
    asking::{Answer, Answers, ask_all},
    cluster::Cluster,
};

/// The most nodes whose tables and events are fetched.
const MAX_NODES: usize = 20;
/// The files of a node, and the commands that print them.
const FILES: [(&str, &[&str]); 3] = [
    ("mountinfo", &["list", "--format=mountinfo"]),
    ("status.json", &["status", "--json"]),
    ("events.jsonl", &["trace", "--json", "--since=720h", "--for=0"]),
];

/// It is put together in a file without a name, so that Ctrl-C leaves nothing behind.
pub struct Bundle {
    path: PathBuf,
    directory: PathBuf,
    archive: Mutex<io::Result<tar::Builder<GzEncoder<File>>>>,
}

impl Bundle {
    /// This comes before the nodes are asked, so that a wrong path is refused at once.
    pub fn create(path: PathBuf) -> Result<Self> {
        let cannot = || format!("cannot write {}", path.display());
        ensure!(
            path.is_file() || !path.exists() && path != Path::new("-"),
            "{}: it is not a regular file",
            cannot()
        );
        let directory =
            std::path::absolute(&path)?.parent().map(Path::to_owned).with_context(cannot)?;
        ensure!(directory.is_dir(), "{}: {} is no directory", cannot(), directory.display());
        let file = tempfile::tempfile_in(&directory).with_context(cannot)?;
        let archive = tar::Builder::new(GzEncoder::new(file, Compression::default()));
        Ok(Self { path, directory, archive: Mutex::new(Ok(archive)) })
    }

    pub fn write(
        self,
        cluster: &Cluster,
        mut nodes: Vec<Node>,
        answers: &Answers<Report>,
    ) -> Result<()> {
        self.add("findings.txt", text::render(answers, cluster, Paint::default()).as_bytes());
        self.add("findings.json", &answers::json(answers));
        let chosen = choose(&answers.nodes);
        for Answer { node, report } in &chosen {
            self.add(&format!("nodes/{node}/findings.json"), &answers::json(report));
        }
        nodes.retain(|node| chosen.iter().any(|answer| answer.node == node.name));
        let fetched = ask_all(cluster, &nodes, |node, agent| {
            for (name, command) in FILES {
                let command = Vec::from_iter(command.iter().map(ToString::to_string));
                let bytes = cluster.kubectl.exec_bytes(agent, &command, cluster.timeout())?;
                self.add(&format!("nodes/{node}/{name}"), &bytes);
            }
            Ok(())
        })?;
        for silent in &fetched.silent {
            output::warn(format_args!(
                "the bundle lacks some files of {}: {}",
                silent.node, silent.reason
            ));
        }
        let archive = self.archive.into_inner().map_err(|_| anyhow!("a thread has panicked"))?;
        let finish = || {
            let mut whole = archive?.into_inner()?.finish()?;
            whole.rewind()?;
            // Only its owner can read this.
            let mut named = NamedTempFile::new_in(&self.directory)?;
            io::copy(&mut whole, &mut named)?;
            Ok::<_, io::Error>(named.persist(&self.path)?)
        };
        finish().with_context(|| format!("cannot write {}", self.path.display()))?;
        output::warn(format_args!(
            "wrote {}, with files of {}",
            self.path.display(),
            counted(chosen.len() as u64, "node")
        ));
        Ok(())
    }

    /// The first error is kept in place of the archive, and is reported at the end.
    fn add(&self, name: &str, bytes: &[u8]) {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
        if let Ok(mut archive) = self.archive.lock()
            && let Ok(builder) = &mut *archive
            && let Err(error) =
                builder.append_data(&mut header, format!("mountscope-bundle/{name}"), bytes)
        {
            *archive = Err(error);
        }
    }
}

/// All the nodes if they are few, and otherwise those with the worst findings.
fn choose(answers: &[Answer<Report>]) -> Vec<&Answer<Report>> {
    let worst =
        |answer: &&Answer<Report>| answer.report.findings.iter().map(|finding| finding.kind).min();
    let mut chosen = Vec::from_iter(
        answers.iter().filter(|answer| answers.len() <= MAX_NODES || worst(answer).is_some()),
    );
    chosen.sort_by_key(worst);
    chosen.truncate(MAX_NODES);
    chosen
}
