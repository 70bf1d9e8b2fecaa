//! Whether the mount on a target will do for a volume that kubelet publishes again.
//!
//! A restarted kubelet publishes the volumes of running pods with the options that their PersistentVolumes
//! have by now. A refusal cannot change the mount, and only gives the pod a `FailedMount`. So the mount is
//! refused only if it shows other data or protects less than was asked for. Any other difference is a
//! warning.

use mountscope_model::options::Flags;
use mountscope_worker::spec::Publication;

use super::{Comparison, Difference, require, settings};

/// The caller has checked that the mount shows the volume's data.
pub fn compare(
    comparison: &Comparison<'_>,
    publication: &Publication,
) -> Result<Option<String>, Difference> {
    let Comparison { present, spec, seen, record, .. } = *comparison;

    let earlier = record.and_then(|record| record.spec.publication.as_ref());
    require(earlier.is_none_or(|earlier| earlier.volume == publication.volume), || {
        "is of a volume with another id".to_owned()
    })?;
    let missing = (spec.flags.on & Flags::RESTRICTIONS) - Flags::of_mount(&present.options);
    require(!missing.contains(Flags::READ_ONLY), || {
        "is writable, and read-only was asked for".to_owned()
    })?;
    if let Some(flag) = (missing - Flags::NOSYMFOLLOW).names().next() {
        return Err(format!("lacks {flag}"));
    }
    settings::require_security(&seen.options, &settings::printed_options(present))?;
    Ok(comparison.judge_exactly().unwrap_or_else(|difference| {
        Some(format!(
            "the volume keeps the mount that it has until its pod is replaced, although it {difference}"
        ))
    }))
}
