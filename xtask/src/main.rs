//! The development commands behind `cargo xtask`. Each installs the tools that it needs.

mod architecture;
mod ci;
mod conda;
mod dist;
mod docs;
mod e2e;
mod ebpf;
mod generated;
mod lint;
mod manifests;
mod shell;
mod test;
mod toolchain;
mod tools;
mod vm;

use std::{ffi::OsString, os::unix::process::CommandExt, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use self::{architecture::Architecture, generated::Mode, shell::Profile};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build and start the daemon, through sudo if needed
    #[command(disable_help_flag = true)]
    Run {
        /// Passed on to `mountscope run`
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run the unit tests, and the scenarios on this kernel
    Test {
        /// Passed on to each test binary, such as part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Run the scenarios, or a command, in a guest with one of Debian's kernels
    Vm(vm::Options),
    /// Run the scenarios that depend on the kernel on every kernel, and print a table
    Matrix(vm::matrix::Options),
    /// Run the scenarios that CI runs in guests, and meanwhile lint and check the generated files
    Ci(ci::Options),
    /// Measure the daemon, and compare it with mountsnoop and util-linux
    #[command(disable_help_flag = true)]
    Bench {
        /// Measure in a guest of this kernel, in which a microsecond is 1,000 instructions
        #[arg(long)]
        kernel: Option<String>,
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Stress the daemon for a long time, and check that it leaks nothing
    Soak {
        #[arg(long, default_value_t = 20)]
        minutes: u32,
        /// Use the debug build of the daemon, as the scenarios do, instead of a release build
        #[arg(long)]
        debug: bool,
    },
    /// Build static binaries, Debian packages and an OCI image archive for x86-64 and arm64, and the kubectl plugin
    Dist {
        /// Build only for this machine's architecture
        #[arg(long)]
        native: bool,
        /// Where the plugin's archives will be served from, for its krew manifest
        #[arg(long, value_name = "URL", default_value = dist::DEFAULT_BASE_URL)]
        base_url: String,
    },
    /// Build the packages, and try them with a real kubelet, Prometheus and OTLP collector
    E2e { only: Option<e2e::Part> },
    /// Rebuild the probes
    Ebpf {
        /// Fail if the committed object differs, and change nothing
        #[arg(long)]
        check: bool,
    },
    /// Lint the Helm chart, and rewrite the manifests that are made from it
    Manifests {
        /// Fail if a committed manifest differs, and change nothing
        #[arg(long)]
        check: bool,
    },
    /// Rewrite the reference of commands, event fields and metrics, from what the binary prints
    Docs {
        /// Fail if a committed page differs, and change nothing
        #[arg(long)]
        check: bool,
    },
    /// Check all code, the probes included, with rustfmt, with clippy, and for overlong lines
    Lint,
}

fn main() -> ExitCode {
    // An error that `main` returned would be followed by a backtrace where RUST_BACKTRACE is set, and
    // that would push the failure itself out of the end of CI's output.
    run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode> {
    if std::env::var_os(toolchain::AS_RUSTC_WRAPPER).is_some() {
        return Err(toolchain::wrap_rustc());
    }
    let called_from = std::env::current_dir()?;
    std::env::set_current_dir(shell::checkout())?;
    match Task::parse() {
        Task::Run { arguments } => {
            let daemon = shell::build_daemon(Architecture::of_this_machine()?, Profile::Release)?;
            return Err(shell::as_root(daemon).arg("run").args(arguments).exec().into());
        }
        Task::Test { arguments } => test::run(&arguments)?,
        Task::Bench { kernel, arguments } => test::bench(kernel.as_deref(), &arguments)?,
        Task::Soak { minutes, debug } => {
            test::soak(minutes, if debug { Profile::Dev } else { Profile::Release })?
        }
        Task::Vm(options) => return vm::run(&options, &called_from),
        Task::Matrix(options) => vm::matrix::run(&options)?,
        Task::Ci(options) => ci::run(&options)?,
        Task::Ebpf { check } => ebpf::build(Mode::from_check_flag(check))?,
        Task::Dist { native, base_url } => {
            let reach = if native { dist::Reach::ThisMachine } else { dist::Reach::All };
            dist::build(reach, &base_url)?;
        }
        Task::E2e { only } => e2e::run(only)?,
        Task::Manifests { check } => manifests::run(Mode::from_check_flag(check))?,
        Task::Docs { check } => docs::run(Mode::from_check_flag(check))?,
        Task::Lint => lint::run()?,
    }
    Ok(ExitCode::SUCCESS)
}
