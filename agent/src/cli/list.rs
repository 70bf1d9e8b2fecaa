//! `mountscope list`: prints the mounts of a namespace or of a saved table.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use mountscope_diagnosis::why::locate::{Locator, Tables};
use mountscope_engine::sources;
use mountscope_model::{
    answers::{Mounts, Position},
    event::{Mount, Text},
    requests::{Encoding, Selection},
    table::{self, Table},
};
use mountscope_server::services::resolve_selection;
use mountscope_sys::procfs::Procfs;
use mountscope_terminal::output::{self, Json, columns, joined, or_dash};
use mountscope_worker::Pool;

use super::{
    Client,
    backend::{Needs, start_locally},
    client, input, saved, values,
    workload::{self, WorkloadFlags},
};

/// The depth at which the tree stops indenting. Thousands of mounts can be stacked on one path,
/// each the child of the last.
const MAX_INDENT: usize = 16;

#[derive(Clone, Copy, Eq, PartialEq, clap::ValueEnum)]
enum Format {
    Tree,
    Json,
    Mountinfo,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope list /var/lib/kubelet      The mounts at and under a path
  mountscope list --refs /mnt/data      Where else the same data is mounted
  mountscope list --pod db-0            The volumes of a pod
  mountscope list --from saved.txt      A mountinfo file from another machine")]
pub struct Arguments {
    /// List only the mounts at and under this path; its symlinks are followed, except with --from
    #[arg(value_parser = values::absolute_path())]
    path: Option<Text>,
    /// How to print the mounts
    #[arg(long, default_value = "tree", conflicts_with = "json")]
    format: Format,
    /// List the other mounts of the data at PATH
    #[arg(long, requires = "path")]
    refs: bool,
    /// List the mounts in the mount namespace of the process with this PID
    #[arg(long, conflicts_with_all = ["from", "workload"])]
    pid: Option<u32>,
    /// List the mounts in a saved copy of /proc/PID/mountinfo or /proc/mounts, plain or gzipped,
    /// or in a bundle; `-` is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "workload")]
    from: Option<PathBuf>,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    let encoding =
        if arguments.format == Format::Mountinfo { Encoding::Mountinfo } else { Encoding::Json };
    let selection = match arguments.path {
        None => Selection::All,
        Some(path) if arguments.refs => Selection::Refs(path),
        Some(path) => Selection::Under(path),
    };
    let encode = |table: &Table, selection: Selection| {
        encoding.encode(&selection.apply(table), Position::default()).into()
    };
    let encode_live = async |table: Table, selection: Selection| {
        let table = Arc::new(table);
        let locator = locator_for(table.clone(), arguments.pid)?;
        let selection = resolve_selection(selection, &locator).await;
        anyhow::Ok(encode(&table, selection))
    };
    let name = arguments.workload.name();
    let route = route(&selection, encoding) + &workload::parameter(name.as_ref());
    let body = match (&arguments.from, arguments.pid) {
        (Some(file), _) => encode(&read_saved(file, &selection, arguments.format)?, selection),
        (None, Some(pid)) => {
            let table = read_live(pid)
                .with_context(|| format!("cannot list the mounts of process {pid}"))?;
            encode_live(table, selection).await?
        }
        (None, None) => match (client.get_if_ours(&route).await?, name) {
            (Some(body), _) => body,
            (None, Some(name)) => {
                let services = start_locally(Needs::Names).await?;
                let (entries, position) =
                    services.mounts_of(&name, &services.resolve(selection).await).await?;
                encoding.encode(&entries, position).into()
            }
            (None, None) => encode_live(read_live("self")?, selection).await?,
        },
    };
    Json { json: arguments.json.json || arguments.format != Format::Tree }.print(&body, render)?;
    Ok(ExitCode::SUCCESS)
}

fn route(selection: &Selection, encoding: Encoding) -> String {
    let format = if encoding == Encoding::Json { "json" } else { "mountinfo" };
    match selection {
        Selection::All => format!("/v1/mounts?format={format}"),
        Selection::Under(path) => {
            format!("/v1/mounts?format={format}&under={}", client::encoded(path))
        }
        Selection::Refs(path) => {
            format!("/v1/mounts?format={format}&refs={}", client::encoded(path))
        }
    }
}

/// Reads the mounts of a process from `/proc`, without a daemon. `process` is a PID or `self`.
pub fn read_live(process: impl std::fmt::Display) -> Result<Table> {
    Ok(sources::read_table(&Procfs::open().context("cannot open /proc")?, process)?)
}

/// Locates paths in a table from [`read_live`], which is that of `pid` or else our own.
pub fn locator_for(table: Arc<Table>, pid: Option<u32>) -> Result<Locator> {
    let workers = Pool::new(Procfs::open().context("cannot open /proc")?);
    Ok(Locator::new(Tables::JustRead(table, pid), workers))
}

fn read_saved(file: &Path, selection: &Selection, format: Format) -> Result<Table> {
    let (table, saved_as) = saved::read_table(file)?;
    if saved_as == table::saved::Format::Mounts {
        let lack = format!(
            "{} is in the format of /proc/mounts, which has no ids, devices or roots",
            input::name(file)
        );
        let advice = "needs a copy of /proc/PID/mountinfo";
        ensure!(!matches!(selection, Selection::Refs(_)), "{lack}: --refs {advice}");
        ensure!(format != Format::Mountinfo, "{lack}: --format mountinfo {advice}");
        output::warn(format_args!(
            "{lack}: the tree is inferred from the paths, and propagation is unknown"
        ));
    }
    Ok(table)
}

fn render(Mounts { mounts, position }: Mounts) -> String {
    if position.stale {
        output::warn("the daemon is reloading its mount table, so this may be out of date");
    }
    if mounts.is_empty() {
        return String::new();
    }
    let row = |(branches, mount): (String, &Mount)| {
        let root = mount
            .root
            .as_ref()
            .filter(|root| ***root != *b"/")
            .map(|root| format!("[{root}]"))
            .unwrap_or_default();
        let covered = if mount.covered { " (covered)" } else { "" };
        [
            format!("{branches}{}{covered}", mount.target),
            format!("{}{root}", or_dash(mount.source.as_ref())),
            mount.fstype.to_string(),
            joined(&mount.options, ","),
            joined(&mount.propagation, " "),
        ]
    };
    columns(
        ["TARGET", "SOURCE", "TYPE", "OPTIONS", "PROPAGATION"],
        as_tree(&mounts).into_iter().map(row),
    )
}

/// Orders the mounts so that each comes after its parent, and pairs each with the tree lines to
/// draw in front of it.
fn as_tree(mounts: &[Mount]) -> Vec<(String, &Mount)> {
    let by_id: HashMap<u32, usize> =
        mounts.iter().enumerate().map(|(index, mount)| (mount.id, index)).collect();
    let parent =
        |index: usize| by_id.get(&mounts[index].parent).copied().filter(|parent| *parent != index);
    let mut children = vec![Vec::new(); mounts.len()];
    for index in 0..mounts.len() {
        if let Some(parent) = parent(index) {
            children[parent].push(index);
        }
    }

    let mut rows = Vec::new();
    let mut shown = vec![false; mounts.len()];
    // The first pass starts from the mounts that have no parent. The second picks up any whose
    // parent ids form a cycle, as they can in a damaged file.
    for top in (0..mounts.len()).filter(|index| parent(*index).is_none()).chain(0..mounts.len()) {
        let mut pending = vec![(top, String::new(), "", "")];
        while let Some((index, indent, branch, trunk)) = pending.pop() {
            if std::mem::replace(&mut shown[index], true) {
                continue;
            }
            rows.push((format!("{indent}{branch}"), &mounts[index]));
            let indent =
                if indent.chars().count() < MAX_INDENT * 2 { indent + trunk } else { indent };
            for (from_last, child) in children[index].iter().rev().enumerate() {
                let (branch, trunk) =
                    if from_last == 0 { ("└─", "  ") } else { ("├─", "│ ") };
                pending.push((*child, indent.clone(), branch, trunk));
            }
        }
    }
    rows
}
