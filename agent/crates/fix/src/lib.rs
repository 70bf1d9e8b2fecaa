//! Repairs volumes: `mountscope fix`, and `run --auto-fix`.
//!
//! `plan` turns findings into actions, each kind of which has a file of its own. `same_volume` is the proof that a
//! rebind rests on, `scope` says what a person has named, and `auto` acts unasked.
//!
//! This crate judges nothing by itself, and touches no path: the diagnosis says what is dead, and a worker checks that
//! again before it acts. It never deletes a file, runs fsck, makes a mount writable, thaws a filesystem or deletes a
//! pod.

mod abort;
mod auto;
mod hit;
mod plan;
mod rebind;
mod same_volume;
mod scope;
mod shutdown;
mod unmount;

use mountscope_diagnosis::{health::HealthChecker, why::locate::Locator};
use mountscope_engine::Handle;
use mountscope_executor::Executor;
use mountscope_worker::Pool;

pub use self::{
    plan::{Plan, Planned},
    scope::Scope,
};

#[derive(Clone)]
pub struct Fixer {
    pub engine: Handle,
    pub workers: Pool,
    pub executor: Executor,
    pub checker: HealthChecker,
    pub locator: Locator,
}
