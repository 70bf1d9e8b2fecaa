//! What the engine needs from a kind of probe that it can do without.

use mountscope_sys::procfs::Procfs;

use super::{Functions, Measurement, ProbeError, Probes};

/// A kind of probe that only feeds the detectors. If it cannot be attached, only its own feature is off.
///
/// These methods run on the event loop, so they must not block.
pub trait OptionalKind: Send {
    /// The name of its feature in `status`, and its value of `--without` if it has one.
    fn feature(&self) -> &'static str;

    /// Attaches the programs at the start. `functions` is `None` on a host where calls are traced by
    /// tracepoints, because probes cannot or may not be put on kernel functions there.
    fn attach(
        &mut self,
        probes: &mut Probes,
        functions: Option<&Functions>,
    ) -> Result<(), ProbeError>;

    /// Attaches programs that had to wait for something, such as a kernel module. It is called once the
    /// table is loaded, and at each regular check. It gives an outcome only when the feature's state changes.
    fn attach_late(&mut self, _probes: &mut Probes) -> Option<Result<(), ProbeError>> {
        None
    }

    /// Reads the kind's maps, and passes what it finds to `show`. It is called at each regular check,
    /// even if attaching has failed, and a second time if a detector has asked for a complete table.
    fn measure(
        &mut self,
        _probes: &mut Probes,
        _procfs: &Procfs,
        _show: &mut dyn FnMut(&Measurement<'_>),
    ) {
    }
}
