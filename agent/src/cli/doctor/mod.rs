//! `mountscope doctor`: finds every unhealthy volume on the node, and says how to fix it.

mod bundle;

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use mountscope_model::{
    answers::{
        self,
        doctor::{DEFAULT_TIMEOUT, Report},
    },
    requests::WorkloadName,
    units,
};
use mountscope_terminal::{
    doctor::{exit_code, render},
    output::{self, Json, Paint},
};

use super::{
    Client,
    backend::{Backend, ask_whoever_can},
    workload::{self, WorkloadFlags},
};

const PROGRESS_PERIOD: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 0 if it checked everything and found nothing, with 32 if it has \
                        findings, and with 33 if it has none but could not check everything."
)]
pub struct Arguments {
    /// Print what has been found after this long [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_timeout)]
    timeout: Option<Duration>,
    /// Also write a .tar.gz to attach to a ticket, with the findings, the table and the recent events
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    #[command(flatten)]
    workload: WorkloadFlags,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    let timeout = arguments.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let (backend, body) = examine(client, arguments.workload.name(), timeout).await?;
    let report: Report = output::parse(&body)?;
    output::print_if_read(if arguments.json.json {
        body.clone()
    } else {
        render(&report, Paint::for_stdout()).into()
    })?;
    if let Some(file) = arguments.bundle {
        bundle::write(&file, &backend, body, render(&report, Paint::default()), timeout).await?;
        output::warn(format_args!("wrote {}", file.display()));
    }
    Ok(exit_code(report.findings.len(), report.complete))
}

pub async fn examine(
    client: &Client,
    name: Option<WorkloadName>,
    timeout: Duration,
) -> Result<(Backend, Bytes)> {
    let route = format!(
        "/v1/doctor?timeout={}ms{}",
        timeout.as_millis(),
        workload::parameter(name.as_ref())
    );
    let ask = async |backend: Backend| match (backend, &name) {
        (Backend::Daemon(client), _) => client.get_slow(&route, timeout).await,
        (Backend::Local(services), Some(name)) => {
            Ok(answers::json(&services.doctor_of(name, timeout).await?).into())
        }
        (Backend::Local(services), None) => {
            Ok(answers::json(&services.doctor(timeout).await).into())
        }
    };
    ask_whoever_can(client, name.is_some(), timeout, |backend| with_progress(ask(backend))).await
}

/// Shows on a terminal for how long the work has been going on, and wipes that at its end.
async fn with_progress<T>(work: impl Future<Output = T>) -> T {
    let began = Instant::now();
    let mut work = std::pin::pin!(work);
    let mut is_shown = false;
    loop {
        match tokio::time::timeout(PROGRESS_PERIOD, &mut work).await {
            Ok(result) => {
                let _ = io::stderr().write_all(if is_shown { b"\r\x1b[K" } else { b"" });
                return result;
            }
            Err(_) if io::stderr().is_terminal() => {
                let seconds = began.elapsed().as_secs_f32();
                let _ = write!(
                    io::stderr(),
                    "\rChecking every mount, and waiting for slow ones: {seconds:.1}s"
                );
                is_shown = true;
            }
            Err(_) => {}
        }
    }
}
