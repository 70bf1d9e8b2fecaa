//! `mountscope mount`, `umount` and `ops`: send requests to the daemon's executor, and list those
//! that have not finished.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use mountscope_model::{
    answers::{ErrorBody, NamedOperation, Operations},
    event::{Operation, OperationKind, Text},
    options::Options,
    requests::{MountBody, UnmountBody},
    secrets, units,
};
use mountscope_terminal::output::{self, Json, columns, harmless, or_dash};
use mountscope_worker::spec::tag_in;
use serde::Serialize;

use super::{Client, client, values};

const MAX_SECRET_BYTES: u64 = 32 * 1024;

#[derive(clap::Args)]
struct Common {
    /// Any name for the volume; a mount never runs at the same time as other work on that volume
    #[arg(long, value_name = "NAME", value_parser = values::text())]
    volume: Option<Text>,
    /// Give up after this long, counting the time spent in the queue and on retries
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = values::duration)]
    timeout: Duration,
    /// After a failure, keep trying for this long, with growing pauses
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    retry_for: Option<Duration>,
    /// --timeout in milliseconds
    #[arg(long, value_name = "MS", conflicts_with = "timeout")]
    timeout_ms: Option<u32>,
    /// --retry-for in milliseconds
    #[arg(long, value_name = "MS", conflicts_with = "retry_for")]
    retry_for_ms: Option<u32>,
    #[command(flatten)]
    json: Json,
}

#[derive(clap::Args)]
#[command(
    allow_missing_positional = true,
    after_help = "Examples:
  mountscope mount -t tmpfs -o size=64m scratch /srv/volumes/scratch
  mountscope mount LABEL=data /srv/volumes/data
  mountscope mount --bind -r /srv/volumes/data /srv/volumes/view
  mountscope mount -o remount,ro /srv/volumes/data
  mountscope mount -t nfs -o vers=4.2 nas:/export /srv/volumes/nas --retry-for 1m"
)]
pub struct MountArguments {
    /// A device, UUID=..., LABEL=..., PARTUUID=..., an image file, HOST:/PATH or a directory to bind.
    /// A remount needs none
    #[arg(value_parser = values::text())]
    source: Option<Text>,
    /// Where to mount it; this is created if it is missing
    #[arg(value_parser = values::absolute_path())]
    target: Text,
    /// The filesystem's type [default: read from the device]
    #[arg(short = 't', long, visible_alias = "type", alias = "types", value_name = "TYPE")]
    fstype: Option<String>,
    /// Mount options as in fstab, separated by commas (repeatable)
    #[arg(short, long, value_parser = values::text())]
    options: Vec<Text>,
    /// Bind the directory or file SOURCE onto TARGET, as `-o bind` does
    #[arg(short = 'B', long)]
    bind: bool,
    /// Bind SOURCE together with the mounts below it, as `-o rbind` does
    #[arg(short = 'R', long)]
    rbind: bool,
    /// Mount it read-only, as `-o ro` does
    #[arg(short, long, overrides_with = "read_write")]
    read_only: bool,
    /// Fail if it cannot be mounted read-write, as `-o rw` does
    #[arg(short = 'w', long, visible_alias = "rw", overrides_with = "read_only")]
    read_write: bool,
    /// Mount the device that has this UUID
    #[arg(short = 'U', long, conflicts_with_all = ["source", "label"])]
    uuid: Option<String>,
    /// Mount the device that has this label
    #[arg(short = 'L', long, conflicts_with = "source")]
    label: Option<String>,
    /// Read secret options, such as password=..., from this file, one on each line; `-` is stdin
    #[arg(long, value_name = "FILE")]
    secret_options_file: Option<PathBuf>,
    /// private, slave, shared or unbindable [default for a bind: private]
    #[arg(long, value_name = "TYPE")]
    propagation: Option<String>,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope umount --remove /srv/volumes/scratch
  mountscope umount -R /srv/volumes/tree
  mountscope umount --lazy /srv/volumes/nas        Get rid of a mount whose server is dead")]
pub struct UnmountArguments {
    /// The mount point to unmount
    #[arg(value_parser = values::absolute_path())]
    target: Text,
    /// Unmount only the mount with this uid (see `check --json`), so that a retry cannot remove the
    /// one beneath it
    #[arg(long, value_name = "UID")]
    mount_uid: Option<String>,
    /// Detach it now even if it is busy; the kernel finishes the unmount when it is no longer in
    /// use
    #[arg(short, long)]
    lazy: bool,
    /// Abort the filesystem's pending requests, which can lose writes
    #[arg(short, long)]
    force: bool,
    /// Unmount everything on and below TARGET, deepest first
    #[arg(short = 'R', long, conflicts_with = "lazy")]
    recursive: bool,
    /// Remove the target afterwards, if it is empty
    #[arg(long)]
    remove: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Requested {
    Mount,
    Remount,
    Unmount,
}

impl Common {
    fn timeout_ms(&self) -> u64 {
        self.timeout_ms.map_or(self.timeout.as_millis() as u64, u64::from)
    }

    fn retry_for_ms(&self) -> Option<u64> {
        self.retry_for_ms.map(u64::from).or(self.retry_for.map(|time| time.as_millis() as u64))
    }

    /// Sends a request to the executor, waits for its result, and prints that.
    async fn ask(
        &self,
        client: &Client,
        request: &impl Serialize,
        requested: Requested,
    ) -> Result<()> {
        let route = match requested {
            Requested::Mount | Requested::Remount => "/v1/mount",
            Requested::Unmount => "/v1/unmount",
        };
        let response = client
            .post(route, serde_json::to_vec(request)?, Duration::from_millis(self.timeout_ms()))
            .await?;
        let succeeded = response.status().is_success();
        let body = client::body(response).await?;
        if succeeded {
            let operation: Operation = output::parse(&body)?;
            operation
                .warning
                .iter()
                .for_each(|warning| output::warn(format_args!("{}", harmless(warning))));
            return self.json.print(&body, |operation| render_result(&operation, requested));
        }
        if self.json.json {
            let _ = output::print(&body);
        }
        bail!("{}", output::parse::<ErrorBody>(&body)?.error.message)
    }
}

pub async fn mount(arguments: MountArguments, client: &Client) -> Result<()> {
    let mut options = arguments.options;
    let flags = [
        (arguments.bind, "bind"),
        (arguments.rbind, "rbind"),
        (arguments.read_only, "ro"),
        (arguments.read_write, "rw"),
    ];
    options
        .extend(flags.into_iter().filter(|(is_given, _)| *is_given).map(|(_, name)| name.into()));
    let is_remount = Options::parse(&options).is_ok_and(|options| options.remount);
    let tag = |name: &str, value: Option<String>| Some(Text::from(format!("{name}={}", value?)));
    let source = arguments
        .source
        .map(|source| absolute_source(source, &options, arguments.fstype.as_deref()));
    let common = arguments.common;
    let request = MountBody {
        source: source
            .transpose()?
            .or(tag("UUID", arguments.uuid))
            .or(tag("LABEL", arguments.label)),
        target: arguments.target,
        fstype: arguments.fstype,
        options: Some(options),
        secret_options: arguments.secret_options_file.as_deref().map(read_secrets).transpose()?,
        propagation: arguments.propagation,
        volume: common.volume.clone(),
        timeout_ms: Some(common.timeout_ms()),
        retry_for_ms: common.retry_for_ms(),
    };
    let requested = if is_remount { Requested::Remount } else { Requested::Mount };
    common.ask(client, &request, requested).await
}

/// Makes the source absolute if it is a relative path, because the daemon has another working
/// directory. Other sources, such as `host:/export` or a name for a tmpfs, stay as they are.
fn absolute_source(source: Text, options: &[Text], fstype: Option<&str>) -> Result<Text> {
    // The daemon reports what is wrong with the options.
    let options = Options::parse(options).unwrap_or_default();
    let names_no_server = fstype.is_none() && tag_in(&source).is_none() && !source.contains(&b':');
    let is_relative_file = !source.starts_with(b"/")
        && (options.through_loop
            || names_no_server
            || source.starts_with(b"./")
            || source.starts_with(b"../"));
    if options.bind.is_none() && !is_relative_file {
        return Ok(source);
    }
    values::absolute(&source).map_err(|error| anyhow!(error))
}

pub async fn unmount(arguments: UnmountArguments, client: &Client) -> Result<()> {
    let common = arguments.common;
    let request = UnmountBody {
        target: arguments.target,
        mount_uid: arguments.mount_uid,
        lazy: Some(arguments.lazy),
        force: Some(arguments.force),
        recursive: arguments.recursive.then_some(true),
        remove: Some(arguments.remove),
        volume: common.volume.clone(),
        timeout_ms: Some(common.timeout_ms()),
        retry_for_ms: common.retry_for_ms(),
    };
    common.ask(client, &request, Requested::Unmount).await
}

pub async fn list(json: Json, client: &Client) -> Result<()> {
    json.print(&client.get("/v1/operations").await?, |Operations { operations }| {
        render_list(&operations)
    })
}

fn read_secrets(file: &Path) -> Result<Vec<Text>> {
    let options = secrets::lines_of_file(&super::input::read(file, MAX_SECRET_BYTES)?);
    ensure!(
        !options.is_empty(),
        "{} holds no secret option: write one on each line, such as password=...",
        file.display()
    );
    Ok(options)
}

fn render_result(operation: &Operation, requested: Requested) -> String {
    let is_remount = requested == Requested::Remount;
    let what =
        match (operation.kind, operation.changed == Some(true), operation.detached == Some(true)) {
            (OperationKind::Mount, true, _) if is_remount => "is remounted",
            (OperationKind::Mount, false, _) if is_remount => "had these options already",
            (OperationKind::Mount, true, _) => "is mounted",
            (OperationKind::Mount, false, _) => "was mounted already",
            (OperationKind::Unmount, _, true) => "is unmounted",
            (OperationKind::Unmount, true, false) => "was not mounted, and has been removed",
            (OperationKind::Unmount, false, false) if operation.remaining > Some(0) => {
                "was left as it is, because the mount to remove had gone already"
            }
            (OperationKind::Unmount, false, false) => "was not mounted",
            (OperationKind::Fix, ..) => "has been seen to",
        };
    let remaining = operation
        .remaining
        .filter(|count| *count > 0)
        .map(|count| format!("; it still holds {}", units::counted(count as u64, "mount")))
        .unwrap_or_default();
    let in_use = match operation.in_use {
        Some(true) => {
            "; its device is still in use, perhaps in another mount namespace, so do not detach it \
             yet (`mountscope why DEVICE` looks for what uses it)"
        }
        _ => "",
    };
    format!("{} {what}{remaining}{in_use}\n", operation.target)
}

pub fn render_list(operations: &[NamedOperation]) -> String {
    if operations.is_empty() {
        return "No operations are running, waiting or backing off.\n".to_owned();
    }
    let row = |NamedOperation { operation, pod, claim }: &NamedOperation| {
        let pod = pod.as_ref().map(|pod| format!("for the pod {pod}"));
        let claim =
            claim.as_ref().map(|claim| format!(" and its claim {claim}")).unwrap_or_default();
        let waits = (!operation.blocked_by.is_empty())
            .then(|| format!("waits for {}", operation.blocked_by.join(", ")));
        let retry = operation
            .retry_after_ms
            .map(|wait| format!("retries in {}", units::duration(wait * 1_000_000)));
        let detached = (operation.detached == Some(true))
            .then(|| "detached, but the kernel is still shutting its filesystem down".to_owned());
        let why: Vec<String> = [
            pod.map(|pod| harmless(&(pod + &claim))),
            waits,
            retry,
            detached,
            operation.error.as_ref().map(|error| harmless(&error.message)),
        ]
        .into_iter()
        .flatten()
        .collect();
        [
            operation.id.clone(),
            operation.kind.to_string(),
            operation.state.to_string(),
            operation.attempts.to_string(),
            operation.target.to_string(),
            or_dash(operation.volume.as_ref()),
            why.join("; "),
        ]
    };
    columns(
        [">ID", "KIND", "STATE", ">TRIES", "TARGET", "VOLUME", "WHY"],
        operations.iter().map(row),
    )
}
