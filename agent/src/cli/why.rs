//! `mountscope why`: says who made a mount, whether it answers, and what keeps it busy.

use std::fmt::Write;

use anyhow::{Result, anyhow};

use super::{
    Client,
    backend::{Needs, start_locally},
    client,
    output::{Json, columns, harmless, joined, or_dash},
    values,
};
use crate::{answers, event::Text, health::Health, inspect::Why, table::Dev};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope why /mnt/data      umount says that the target is busy, or df hangs
  mountscope why /dev/sdb1      A disk is unmounted, and still in use")]
pub struct Arguments {
    /// A path, a device, or a device's number such as 8:17
    #[arg(value_name = "PATH|DEVICE", value_parser = values::text())]
    path: Text,
    /// Do not check whether an NFS or FUSE server still answers
    #[arg(long)]
    no_probe: bool,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<()> {
    let path = match Dev::parse(&arguments.path.encode()) {
        Some(dev) => format!("/dev/block/{dev}").into(),
        None => values::absolute(&arguments.path).map_err(|error| anyhow!(error))?,
    };
    let route = format!("/v1/why?path={}&probe={}", client::encoded(&path), !arguments.no_probe);
    let body = match client.get_if_ours(&route).await? {
        Some(body) => body,
        None => {
            let why = start_locally(Needs::Table).await?.why(path, !arguments.no_probe).await;
            answers::json(&why).into()
        }
    };
    arguments.json.print(&body, render)
}

fn render(why: Why) -> String {
    let mut text = String::new();
    if why.position.stale {
        text.push_str("The daemon is reloading its mount table, so this may be out of date.\n\n");
    }
    match &why.mount {
        None => _ = writeln!(text, "{} is not mounted in this namespace.", why.path),
        Some(mount) => {
            if mount.target != why.path && !why.path.starts_with(b"/dev/") {
                let _ = writeln!(text, "{} is not a mount point. It is in:\n", why.path);
            }
            let _ = writeln!(
                text,
                "Mount    {}: {} from {} ({})",
                mount.target,
                mount.fstype,
                or_dash(mount.source.as_ref()),
                joined(&mount.options, ",")
            );
            let origin = why
                .mounted_by
                .as_ref()
                .map(|by| format!("by {} at {}", by.process, or_dash(by.time)));
            let _ = writeln!(
                text,
                "Mounted  {}",
                origin.as_deref().unwrap_or("by an unknown process (no daemon saw it happen)")
            );
            if let Some(pod) = &why.workload.pod {
                let name = pod
                    .namespace
                    .as_ref()
                    .zip(pod.name.as_ref())
                    .map(|(namespace, name)| format!("{namespace}/{name} "));
                let _ =
                    writeln!(text, "Pod      {}({})", harmless(&name.unwrap_or_default()), pod.uid);
            }
            let _ = writeln!(text, "Health   {}{}", why.health, advice(why.health));
            if why.holders.is_empty() && why.complete {
                text.push_str(if why.health == Health::Unresponsive {
                    "\nNothing has it open, but a call that waits for its server keeps it busy.\n"
                } else {
                    "\nNothing holds it.\n"
                });
            }
        }
    }
    if !why.holders.is_empty() {
        let rows = why.holders.iter().map(|holder| {
            [
                holder.kind.to_string(),
                or_dash(holder.pid),
                or_dash(holder.name.as_ref()),
                holder.path.to_string(),
            ]
        });
        let _ = write!(text, "\nHeld by\n{}", columns(["KIND", ">PID", "NAME", "PATH"], rows));
    }
    if !why.elsewhere.is_empty() {
        let rows = why.elsewhere.iter().map(|copy| {
            [
                copy.mnt_ns.to_string(),
                copy.pid.to_string(),
                or_dash(copy.name.as_ref()),
                copy.target.to_string(),
            ]
        });
        let _ = write!(
            text,
            "\nMounted in other namespaces\n{}",
            columns(["NAMESPACE", ">PID", "NAME", "TARGET"], rows)
        );
    }
    if !why.complete {
        text.push_str(
            "\nThe search failed, timed out or found too much to list, so there may be more.\n",
        );
    }
    text
}

fn advice(health: Health) -> &'static str {
    match health {
        Health::Ok | Health::Unknown => "",
        Health::Unresponsive => ": its server does not answer, so whatever touches it will hang",
        Health::Disconnected => ": its server has exited, so unmount it and mount it again",
        Health::Stale => {
            ": its server no longer has this directory, so unmount it and mount it again"
        }
    }
}
