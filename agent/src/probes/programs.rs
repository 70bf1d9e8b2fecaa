//! Which program goes on which hook.

use aya::programs::{ProgramError, RawTracePoint, RawTracePointRunOptions, TestRun};
use mountscope_abi::Family;

use super::{ProbeError, Probes, require};

impl Probes {
    /// Traces calls. With `describe`, each call also describes the mount that it made.
    pub fn attach_tracepoint_calls(&mut self, describe: bool) -> Result<(), ProbeError> {
        // Exits first, so that no call begins whose end would go unseen.
        self.attach_raw("thread_exit", "sched_process_exit")?;
        self.attach_raw(if describe { "sys_exit_describing" } else { "sys_exit" }, "sys_exit")?;
        self.attach_raw("sys_enter", "sys_enter")
    }

    /// Whether the probes can find and describe the mount that a fanotify event names.
    pub fn can_describe_by_id(&self) -> Result<(), ProbeError> {
        require(&self.settings, Family::Mounts)?;
        require(&self.settings, Family::Sightings)
    }

    pub fn attach_sightings(&mut self) -> Result<(), ProbeError> {
        self.attach_raw("fsnotify", "fsnotify")
    }

    /// Ends the thread's call if the thread has been back in user space.
    pub fn finish_if_computing(&mut self, thread: u32) -> Result<(), ProbeError> {
        self.run("finish_if_computing", &[thread.into()]).map(drop)
    }

    fn attach_raw(&mut self, name: &'static str, tracepoint: &str) -> Result<(), ProbeError> {
        self.raw_program(name)?.attach(tracepoint).map(drop).map_err(failed_on(tracepoint))
    }

    /// Runs a program once, here and now, and gives its result.
    pub(super) fn run(&mut self, name: &'static str, arguments: &[u64]) -> Result<u32, ProbeError> {
        let mut options = RawTracePointRunOptions::new();
        options.args[..arguments.len()].copy_from_slice(arguments);
        Ok(self.raw_program(name)?.test_run(options).map_err(failed_on(name))?.return_value)
    }

    /// Loads the program if this is its first use.
    fn raw_program(&mut self, name: &'static str) -> Result<&mut RawTracePoint, ProbeError> {
        let program: Option<&mut RawTracePoint> =
            self.ebpf.program_mut(name).and_then(|program| program.try_into().ok());
        let program = program.ok_or(ProbeError::NotInObject(name))?;
        if program.fd().is_err() {
            program.load().map_err(failed_on(name))?;
        }
        Ok(program)
    }
}

fn failed_on(hook: &str) -> impl Fn(ProgramError) -> ProbeError {
    move |source| ProbeError::Program { hook: hook.to_owned(), source: source.into() }
}
