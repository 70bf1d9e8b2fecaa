//! `mountscope check`: says whether a path is a mount point, without touching the path.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, process::ExitCode, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};

use super::{
    Client, client, list,
    output::{self, Json},
    values,
};
use crate::{
    answers::{self, Check, Position},
    event::Text,
    sys::procfs::Procfs,
    table::path,
    worker::Pool,
};

/// The exit code for a path that is not a mount point. mountpoint(1) uses the same one.
const NOT_A_MOUNT_POINT: u8 = 32;

#[derive(clap::Args)]
#[command(
    after_help = "Without --resolve, PATH is only compared with the list of mounts and is never \
                  opened, so a hung mount cannot hang this command."
)]
pub struct Arguments {
    /// The path to check
    #[arg(value_parser = values::text())]
    path: Text,
    /// Follow symlinks and `..` in PATH first, and give up after --timeout
    #[arg(long)]
    resolve: bool,
    /// How long --resolve may take
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::duration)]
    timeout: Duration,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    let path = if arguments.resolve {
        path::normalize(&resolve(arguments.path, arguments.timeout).await?)?
    } else {
        values::absolute(&arguments.path)
            .map_err(|error| anyhow!("{error} (pass --resolve to have the kernel resolve it)"))?
    };
    let body =
        match client.get_if_ours(&format!("/v1/check?path={}", client::encoded(&path))).await? {
            Some(body) => body,
            None => {
                answers::json(&Check::new(&list::read_live("self")?, path, Position::default()))
                    .into()
            }
        };
    let check: Check = output::parse(&body)?;
    ensure!(!check.position.stale, "the daemon is reloading its mount table: try again");
    let printed = arguments.json.print(&body, |Check { path, mount, .. }| match mount {
        Some(mount) => format!("{path} is a mount point ({})\n", mount.fstype),
        None => format!("{path} is not a mount point\n"),
    });
    // The exit code is the answer, even if nobody reads the text.
    printed.or_else(|error| error.downcast::<output::Closed>().map(drop))?;
    Ok(if check.mounted { ExitCode::SUCCESS } else { NOT_A_MOUNT_POINT.into() })
}

/// Follows the symlinks and `..` in a path. A worker process does that, because it can hang.
async fn resolve(written: Text, patience: Duration) -> Result<Text> {
    let absolute =
        std::path::absolute(OsStr::from_bytes(&written))?.into_os_string().into_encoded_bytes();
    Pool::new(Procfs::open()?)
        .follow(absolute.into(), patience)
        .await
        .with_context(|| format!("cannot resolve {written}"))
}
