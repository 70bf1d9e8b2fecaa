//! `mountscope blocked`: lists the threads that wait for a mount.

use std::time::Duration;

use anyhow::Result;
use mountscope_model::answers::{
    symptoms::{Blocked, DEFAULT_LONGER},
    why::DEFAULT_TIMEOUT,
};
use mountscope_terminal::{
    blocked::{not_a_mount_point, render},
    output::Json,
};

use super::{
    Client,
    backend::{Backend, ask_whoever_can},
    values,
    workload::SubjectFlags,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountscope blocked                  The load is high, or df hangs
  mountscope blocked --pod db-0       A pod hangs, or stays Terminating
  mountscope blocked --longer 100ms   Also the waits that are only slow")]
pub struct Arguments {
    #[command(flatten)]
    subject: SubjectFlags,
    /// Only waits that have lasted this long [default: 1s]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    longer: Option<Duration>,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<()> {
    let subject = arguments.subject.subject()?;
    let longer = arguments.longer.unwrap_or(DEFAULT_LONGER);
    let ask = async |backend: Backend| backend.blocked(&subject, longer).await;
    let (_, body) =
        ask_whoever_can(client, subject.workload.is_some(), DEFAULT_TIMEOUT, ask).await?;
    arguments.json.print(&body, |blocked: Blocked| {
        not_a_mount_point(blocked.around.as_ref()) + &render(&blocked, longer)
    })
}
