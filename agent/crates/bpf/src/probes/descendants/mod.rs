//! The probes that mark the agent's descendants, so that their calls can be told from those of others.

use super::{ProbeError, Probes};

impl Probes {
    /// Marks this process, and all that descend from it from now on.
    pub fn follow_descendants(&mut self) -> Result<(), ProbeError> {
        self.object.attach_raw("unmark_process", "sched_process_free")?;
        self.object.attach_raw("mark_child", "sched_process_fork")?;
        self.object.run("mark_agent", &[])
    }
}
