//! `mountscope check`: says whether a path leads to a mount point, without a risk of hanging.

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, process::ExitCode, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use mountscope_diagnosis::why::locate;
use mountscope_model::{
    answers::{self, Check},
    event::Text,
    table::path,
};
use mountscope_sys::procfs::Procfs;
use mountscope_terminal::output::{self, Json};
use mountscope_worker::Pool;

use super::{Client, client, list, values};

/// The exit code for a path that is not a mount point. mountpoint(1) uses the same one.
const NOT_A_MOUNT_POINT: u8 = 32;

#[derive(clap::Args)]
#[command(
    after_help = "Symlinks are followed, as by mountpoint(1), but a hung mount cannot hang this \
                  command: what cannot be looked up in time is compared with the list of mounts \
                  alone, with a warning."
)]
pub struct Arguments {
    /// The path to check
    #[arg(value_parser = values::text())]
    path: Text,
    /// Have the kernel resolve PATH first, which allows `..` in it, and fail if that takes longer
    /// than --timeout
    #[arg(long)]
    resolve: bool,
    /// How long --resolve may take
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = values::positive_duration)]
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
                let locator = list::locator_for(list::read_live("self")?.into(), None)?;
                let located = locator.locate(&path, locate::DEFAULT_TIMEOUT).await;
                answers::json(&located.into_check(path)).into()
            }
        };
    let check: Check = output::parse(&body)?;
    ensure!(!check.position.stale, "the daemon is reloading its mount table: try again");
    if let Some(reason) = &check.unchecked {
        output::warn(format_args!("this answer is from the list of mounts alone: {reason}"));
    }
    let printed = arguments.json.print(&body, |Check { path, mount, .. }| match mount {
        Some(mount) => format!("{path} is a mount point ({})\n", mount.fstype),
        None => format!("{path} is not a mount point\n"),
    });
    // The exit code is the answer, even if nobody reads the text.
    printed.or_else(|error| error.downcast::<output::Closed>().map(drop))?;
    Ok(if check.mounted { ExitCode::SUCCESS } else { NOT_A_MOUNT_POINT.into() })
}

/// Follows the symlinks and `..` in a path. A worker process does that, because it can hang.
async fn resolve(written: Text, timeout: Duration) -> Result<Text> {
    let absolute =
        std::path::absolute(OsStr::from_bytes(&written))?.into_os_string().into_encoded_bytes();
    Pool::new(Procfs::open()?)
        .follow(absolute.into(), timeout)
        .await
        .with_context(|| format!("cannot resolve {written}"))
}
