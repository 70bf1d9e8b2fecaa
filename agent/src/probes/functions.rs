//! The kernel's functions, as its BTF lists them. fentry and fexit programs are attached to these.

use super::error::ProbeError;
use crate::sys::btf::Btf;

/// The kernel's functions. This is large, so it is kept only while programs are being attached.
pub struct Functions {
    /// How many parameters each function has, by its name.
    parameters: foldhash::HashMap<Box<[u8]>, u32>,
    /// aya looks up the BTF id of a function here, when it loads a program for that function.
    ids: aya::Btf,
}

impl Functions {
    pub fn new(data: &[u8], btf: &Btf<'_>) -> Result<Self, ProbeError> {
        let ids = aya::Btf::parse(data, aya::Endianness::default())
            .map_err(|error| ProbeError::Object(Box::new(error.into())))?;
        Ok(Self {
            parameters: btf.functions().map(|(name, count)| (name.into(), count)).collect(),
            ids,
        })
    }

    pub(super) fn ids(&self) -> &aya::Btf {
        &self.ids
    }

    /// How many parameters a function has. Gives `None` if the kernel has no such function, or if
    /// the compiler inlined it everywhere.
    pub(super) fn parameters(&self, function: &str) -> Option<u32> {
        self.parameters.get(function.as_bytes()).copied()
    }
}
