//! Finds the offsets of the kernel's struct members that the probes read.
//!
//! The probes are Rust, which has no CO-RE to relocate them for the running kernel. So the agent
//! looks up each [`Field`] in the kernel's BTF, and passes the offsets in.

use mountscope_abi::{ABSENT, Family, Field, Offsets};
use mountscope_sys::{btf::Btf, sysfs};

use super::error::ProbeError;

/// Reads the BTF of the kernel itself, without its modules.
pub fn kernel_btf() -> Result<Vec<u8>, ProbeError> {
    let path = "/sys/kernel/btf/vmlinux";
    sysfs::read("kernel/btf/vmlinux").map_err(|source| ProbeError::NoBtf { path, source })
}

/// The offset of every field. One that this kernel lacks gets [`ABSENT`].
pub fn resolve(btf: &Btf<'_>) -> Offsets {
    std::array::from_fn(|index| btf.query(Field::ALL[index].2).unwrap_or(ABSENT))
}

/// Fails, and names the field, if this kernel lacks one that the probes of `family` read.
pub fn require(offsets: &Offsets, family: Family) -> Result<(), ProbeError> {
    let missing = Field::ALL
        .iter()
        .find(|(field, of, _)| *of == family && offsets[*field as usize] == ABSENT);
    missing.map_or(Ok(()), |(_, _, query)| Err(ProbeError::Missing(query)))
}
