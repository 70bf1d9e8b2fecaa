//! What happens after a panic: the process ends, whichever thread or task had it.
//!
//! A panic can stop a change to the table halfway, leave an operation holding its target, or end the
//! thread that writes the stream. A daemon that went on from there could give wrong answers. The kernel
//! holds all the state that matters, so it is safer to exit and be restarted by systemd or kubelet.
//! No other code therefore needs to recover from a panic.

use std::{panic, process, thread, time::Duration};

/// How long the report of a panic may wait for a stderr that nobody reads.
const REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// From now on, a panic is reported on stderr as usual and then aborts the process.
pub fn end_the_process() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |details| {
        let timer = thread::Builder::new().spawn(|| {
            thread::sleep(REPORT_TIMEOUT);
            process::abort()
        });
        if timer.is_ok() {
            crate::outputs::restore_stderr();
            report(details);
        }
        process::abort()
    }));
}

#[cfg(test)]
mod tests {
    use std::{env, os::unix::process::ExitStatusExt, process::Command};

    use nix::sys::resource::{Resource, setrlimit};

    const IS_CHILD: &str = "MOUNTSCOPE_TEST_PANIC";

    /// tokio catches a task's panic, so without our policy the child would go on and pass.
    #[tokio::test]
    async fn a_panic_in_a_task_ends_the_process() {
        if env::var_os(IS_CHILD).is_some() {
            setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
            super::end_the_process();
            return drop(tokio::spawn(async { panic!("a bug in a task") }).await);
        }
        let child = Command::new(env::current_exe().unwrap())
            .args(["--nocapture", "a_panic_in_a_task_ends_the_process"])
            .env(IS_CHILD, "1")
            .output()
            .unwrap();
        assert_eq!(child.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&child.stderr).contains("a bug in a task"));
    }
}
