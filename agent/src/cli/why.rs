//! `mountscope why`: says who made a mount, whether it works, and what keeps it busy.

use std::time::Duration;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use mountscope_model::{
    answers::{
        self,
        why::{DEFAULT_TIMEOUT, Question},
    },
    event::Text,
    table::Dev,
    units,
};
use mountscope_terminal::{output::Json, why};

use super::{
    Client,
    backend::{Needs, start_locally},
    client, values,
    workload::{self, WorkloadFlags},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope why /mnt/data          umount says that the target is busy, or df hangs
  mountscope why /dev/sdb1          A disk is unmounted, and still in use
  mountscope why --pid 4711 /data   A container has trouble with a path of its own
  mountscope why --pod db-0         A pod has trouble with one of its volumes
  mountscope why --pvc shop/data    An alert names a claim")]
pub struct Arguments {
    /// A path, a device, or a device's number such as 8:17
    #[arg(value_name = "PATH|DEVICE", value_parser = values::text())]
    #[arg(required_unless_present = "workload", conflicts_with = "workload")]
    path: Option<Text>,
    /// Look at the path as this process sees it
    #[arg(long, conflicts_with = "workload")]
    pid: Option<u32>,
    #[command(flatten)]
    workload: WorkloadFlags,
    /// Do not ask the filesystem whether its server answers or whether it is full
    #[arg(long)]
    no_probe: bool,
    /// Print what has been found after this long [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<()> {
    let Arguments { path, pid, workload, no_probe, timeout, json } = arguments;
    // A daemon of an earlier release refuses the parameters that it does not know.
    let mut route = format!("/v1/why?probe={}", !no_probe);
    route.extend(timeout.map(|timeout| format!("&timeout={}ms", timeout.as_millis())));
    let may_ask = !no_probe;
    let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
    if let Some(name) = workload.name() {
        let route = route + &workload::parameter(Some(&name));
        let body = match client.get_slow_if_ours(&route, timeout).await? {
            Some(body) => body,
            None => encode(
                &start_locally(Needs::Health).await?.why_workload(&name, may_ask, timeout).await?,
            ),
        };
        return json.print(&body, |answer| why::of_workload(&answer));
    }
    let written = path.unwrap_or_default();
    let path = match Dev::parse(&written.encode()) {
        Some(dev) => format!("/dev/block/{dev}").into(),
        None if pid.is_some() && !written.starts_with(b"/") => {
            return Err(anyhow!("with --pid, the path must be absolute, and {written} is not"));
        }
        None => values::absolute(&written).map_err(|error| anyhow!(error))?,
    };
    route.extend(pid.map(|pid| format!("&pid={pid}")));
    let route = format!("{route}&path={}", client::encoded(&path));
    let body = match client.get_slow_if_ours(&route, timeout).await? {
        Some(body) => body,
        None => encode(
            &start_locally(Needs::Health)
                .await?
                .why(Question { path, pid, may_ask, timeout })
                .await?,
        ),
    };
    json.print(&body, |answer| why::of_path(&answer))
}

fn encode(answer: &impl serde::Serialize) -> Bytes {
    answers::json(answer).into()
}
