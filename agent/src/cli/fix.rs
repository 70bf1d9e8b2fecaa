//! `mountscope fix`: plans the repair of volumes, and with `--yes` carries it out.
//!
//! The findings are those of `doctor`, from the daemon if there is one. The work is always done by this process's own
//! workers, and the daemon is only told of it.

use std::{io::ErrorKind, process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use mountscope_fix::{Plan, Scope};
use mountscope_model::{
    answers::{self, Mounts, doctor, fix::FixReport},
    event::FixAction,
    requests::{Selection, Subject, WorkloadName},
    table::path,
    units,
};
use mountscope_server::services::{Peer, Services};
use mountscope_sys::procfs::Procfs;
use mountscope_terminal::{
    fix::{SOMETHING_IS_LEFT, render},
    output::{self, Json, Paint},
};
use mountscope_worker::Pool;

use super::{
    Client,
    backend::{Backend, Needs, start_locally},
    client,
    workload::{self, SubjectFlags},
};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// An action's event lists at most this many of each thing, so that it fits in a request.
const MAX_IN_EVENT: usize = 40;

#[derive(clap::Args)]
#[command(
    mut_arg("path", |path| path.help("Only the volumes at and under this path").conflicts_with("workload")),
    after_help = "It changes nothing without --yes. It exits with 0 if nothing is left to fix, and with 32 otherwise."
)]
pub struct Arguments {
    #[command(flatten)]
    subject: SubjectFlags,
    /// Carry the plan out
    #[arg(long, short = 'y')]
    yes: bool,
    /// Also do what can lose data, for the path, the pod or the claim that you name
    #[arg(long)]
    force: bool,
    /// How long the examination before the plan may take [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = units::parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    json: Json,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<ExitCode> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "only root can look into containers and repair their mounts"
    );
    let subject = arguments.subject.subject()?;
    let timeout = arguments.timeout.unwrap_or(doctor::DEFAULT_TIMEOUT);
    let (backend, body) = super::doctor::examine(client, subject.workload.clone(), timeout).await?;
    let doctor::Report { findings, unchecked, .. } = output::parse(&body)?;
    let mut report = FixReport { actions: Vec::new(), left: Vec::new(), unchecked };
    if let Some(path) = &subject.path {
        report.unchecked.retain(|unchecked| {
            unchecked.targets.is_empty()
                || unchecked.targets.iter().any(|target| path::overlap(target, path))
        });
    }
    let named = subject.path.clone();
    if !findings.is_empty() {
        let services = match &backend {
            Backend::Local(services) => services.clone(),
            Backend::Daemon(_) => start_locally(Needs::Names).await?,
        };
        services.engine.names().await_pod_names().await;
        let scope = scope_of(subject, &backend, &services).await?;
        let fixer = services.fixer();
        let requester = Peer::of_self(&services.procfs).process(&services.procfs);
        let Plan { actions, left } = fixer.plan(&findings, &scope).await;
        report.left = left;
        for mut planned in actions {
            if arguments.yes || arguments.force {
                planned.require_force(arguments.force);
            }
            if !arguments.yes {
                report.actions.push(planned.action);
                continue;
            }
            let (action, is_news) = fixer.carry_out(planned, &requester).await;
            if let (Backend::Daemon(client), true) = (&backend, is_news) {
                record(action.clone(), client).await;
            }
            report.actions.push(action);
        }
    }
    if let Some(path) =
        named.filter(|_| report.actions.is_empty() && report.leaves_nothing_to_fix())
    {
        let followed = Pool::new(Procfs::open()?).follow(path.clone(), LOOKUP_TIMEOUT).await;
        if followed.is_err_and(|error| {
            error.errno().is_some_and(|errno| errno.kind() == ErrorKind::NotFound)
        }) {
            output::warn(format_args!("{path} does not exist"));
        }
    }
    output::print_if_read(if arguments.json.json {
        answers::json(&report)
    } else {
        render(&report, Paint::for_stdout()).into()
    })?;
    Ok(if report.leaves_nothing_to_fix() { ExitCode::SUCCESS } else { SOMETHING_IS_LEFT.into() })
}

async fn scope_of(
    Subject { path, workload }: Subject,
    backend: &Backend,
    services: &Services,
) -> Result<Scope> {
    Ok(match (path, workload, backend) {
        (Some(path), ..) if path.starts_with(b"/proc/") => Scope::Path(path),
        (Some(path), ..) => match services.resolve(Selection::Under(path)).await {
            Selection::Under(path) | Selection::Refs(path) => Scope::Path(path),
            Selection::All => Scope::Node,
        },
        (_, Some(WorkloadName::Pod(pod)), _) => Scope::Pod(pod),
        (_, Some(claim), Backend::Daemon(client)) => {
            let route = format!("/v1/mounts?resolve=false{}", workload::parameter(Some(&claim)));
            let Mounts { mounts, .. } = output::parse(&client.get(&route).await?)?;
            Scope::Claim(mounts.into_iter().map(|mount| mount.target).collect())
        }
        // Only a daemon knows claims, so the examination has failed already.
        (_, Some(_), Backend::Local(_)) => Scope::Claim(Vec::new()),
        (None, None, _) => Scope::Node,
    })
}

/// Has the daemon make an event of it.
async fn record(mut action: FixAction, client: &Client) {
    action.targets.truncate(MAX_IN_EVENT);
    action.containers.truncate(MAX_IN_EVENT);
    action.holders.truncate(MAX_IN_EVENT);
    let sent = async {
        client::successful_body(
            client.post("/v1/history", answers::json(&action), Duration::ZERO).await?,
        )
        .await
    };
    if let Err(error) = sent.await {
        output::warn(format_args!("the daemon has no event of this {}: {error:#}", action.action));
    }
}
