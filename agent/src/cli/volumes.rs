//! `mountscope volumes`: `df` and `iostat`, by pod and claim.

use std::time::Duration;

use anyhow::Result;
use mountscope_diagnosis::Measuring;
use mountscope_model::{
    answers::{
        symptoms::{DEFAULT_PERIOD, Volumes},
        why::DEFAULT_TIMEOUT,
    },
    units,
};
use mountscope_terminal::{blocked, output::Json, volumes::render};

use super::{
    Client,
    backend::{Backend, ask_whoever_can},
    workload::SubjectFlags,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope volumes                       Which volume is full, busy or slow
  mountscope volumes --pvc shop/data       One claim
  mountscope volumes --for 10s /mnt/data   A steadier measurement of one mount")]
pub struct Arguments {
    #[command(flatten)]
    subject: SubjectFlags,
    /// Measure for this long [default: 1s]
    #[arg(long = "for", value_name = "DURATION", value_parser = units::parse_timeout)]
    period: Option<Duration>,
    /// Also show the kernel's own filesystems, container roots, and tokens and secrets
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<()> {
    let subject = arguments.subject.subject()?;
    let how = Measuring {
        period: arguments.period.unwrap_or(DEFAULT_PERIOD),
        with_all: arguments.all,
        may_ask: true,
    };
    let ask = async |backend: Backend| backend.volumes(&subject, how).await;
    let (_, body) =
        ask_whoever_can(client, subject.workload.is_some(), DEFAULT_TIMEOUT, ask).await?;
    arguments.json.print(&body, |Volumes { volumes, around, .. }| {
        blocked::not_a_mount_point(around.as_ref()) + &render(None, &volumes)
    })
}
