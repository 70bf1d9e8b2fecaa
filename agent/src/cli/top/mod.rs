//! `mountscope top`, a live view of the node's volumes and mount calls that fills the terminal. `window` adds up the
//! recent actions, `symptoms` keeps measuring the volumes, `panels` has the words, and `view` lays them out.

mod panels;
mod symptoms;
mod view;
mod window;

use std::{
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use mountscope_model::{answers, requests::StreamRequest};
use mountscope_profile::{By, Joiner};
use mountscope_terminal::output::Paint;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
};
use tokio::sync::{mpsc, watch};

use self::{
    symptoms::Symptoms,
    view::{First, View},
    window::Window,
};
use super::{
    Client,
    live::{Live, Step, Traced},
    values,
};

#[derive(clap::Args)]
#[command(
    after_help = "Keys: q quits, tab puts the mount calls first, p counts them by process or by pod, space pauses.

Examples:
  mountscope top                Rates and latencies over the last minute
  mountscope top --window 5s    The same, quicker to follow a change"
)]
pub struct Arguments {
    /// How far back rates and latencies look
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = values::positive_duration)]
    window: Duration,
    /// Print each second's view as a line of JSON; this needs no terminal
    #[arg(long)]
    json: bool,
    /// Stop after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = values::positive_duration)]
    period: Option<Duration>,
}

pub async fn run(arguments: Arguments, client: &Client) -> Result<()> {
    ensure!(
        arguments.json || io::stdout().is_terminal(),
        "top needs a terminal: for a script, pass --json, or use `mountscope profile --for 5s --json`"
    );
    let only_calls = StreamRequest { types: Some(vec!["call"]), ..StreamRequest::default() };
    let mut live = Live::start(client, Traced::NodeWithFindings, only_calls).await?;
    live.end_after(arguments.period);
    if arguments.json {
        return print_views(&mut live, arguments.window).await.and(live.exit_code().map(drop));
    }
    let result = match ratatui::try_init() {
        Ok(mut terminal) => show(&mut live, &mut terminal, arguments.window).await,
        Err(error) => Err(error).context("cannot take over the terminal"),
    };
    let _ = ratatui::try_restore();
    result.and(live.exit_code().map(drop))
}

/// Prints a view every second, and one more at the end.
async fn print_views(live: &mut Live, length: Duration) -> Result<()> {
    let mut window = Window::new(length, Instant::now());
    let mut joiner = Joiner::default();
    let symptoms = Symptoms::follow(live.backend.clone());
    loop {
        let step = live.next().await?;
        if let Step::Lines(lines) = &step {
            window.add(lines, &mut joiner);
            continue;
        }
        while matches!(step, Step::Over)
            && let Some(lines) = live.rest().await
        {
            window.add(&lines, &mut joiner);
        }
        live.exit_code()?;
        window.extend(live.abandoned(&mut joiner).await, Instant::now());
        let view = current_view(live, &window, &symptoms, By::Process).await?;
        live.print(answers::json(&view.to_json())).await?;
        if matches!(step, Step::Over) {
            return Ok(());
        }
    }
}

async fn current_view(
    live: &Live,
    window: &Window,
    symptoms: &watch::Receiver<Symptoms>,
    by: By,
) -> Result<View> {
    Ok(View {
        status: live.backend.status().await?,
        queue: live.backend.operations().await?,
        symptoms: symptoms.borrow().clone(),
        sums: window.sum(by, Instant::now()),
        colour: Paint::for_stdout().is_on(),
    })
}

async fn show(live: &mut Live, terminal: &mut DefaultTerminal, length: Duration) -> Result<()> {
    let mut window = Window::new(length, Instant::now());
    let mut joiner = Joiner::default();
    let mut input = terminal_events();
    let mut by = By::Process;
    let mut symptoms = Symptoms::follow(live.backend.clone());
    let mut first = First::Volumes;
    let mut paused = false;
    let mut view = None;
    loop {
        let step = tokio::select! {
            step = live.next() => step?,
            Ok(()) = symptoms.changed() => Step::Tick,
            event = input.recv() => {
                let Some(event) = event else { return Ok(()) };
                if let Event::Key(key) = event {
                    match key.code {
                        KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                        KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                        KeyCode::Char('p') => by = if by == By::Pod { By::Process } else { By::Pod },
                        KeyCode::Tab => first = if first == First::Calls { First::Volumes } else { First::Calls },
                        KeyCode::Char(' ') => paused = !paused,
                        _ => continue,
                    }
                }
                Step::Tick
            }
        };
        match step {
            Step::Over => return Ok(()),
            Step::Lines(lines) => window.add(&lines, &mut joiner),
            Step::Tick => {
                window.extend(live.abandoned(&mut joiner).await, Instant::now());
                if !paused {
                    view = Some(current_view(live, &window, &symptoms, by).await?);
                }
                if let Some(view) = &view {
                    terminal.draw(|frame| view.draw(frame, first, paused))?;
                }
            }
        }
    }
}

/// Reads key presses and resizes on a thread of their own, since reading blocks. The channel closes
/// when the terminal can no longer be read.
fn terminal_events() -> mpsc::Receiver<Event> {
    let (sender, receiver) = mpsc::channel(16);
    std::thread::spawn(move || {
        while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {}
    });
    receiver
}
