//! The kernel's functions, as its BTF lists them. Probes are attached to these.

use mountscope_sys::btf::Btf;

use super::{attachment::Mechanism, error::ProbeError};

/// The kernel's functions. This is large, so it is kept only while programs are being attached.
pub struct Functions {
    /// How the next probes are to be attached.
    pub mechanism: Mechanism,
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
            mechanism: Mechanism::Fentry,
            parameters: btf.functions().map(|(name, count)| (name.into(), count)).collect(),
            ids,
        })
    }

    /// Fails unless the kernel has this function, with this many parameters.
    pub(in crate::probes) fn require(
        &self,
        function: &'static str,
        parameters: u32,
    ) -> Result<(), ProbeError> {
        let is_there = self.parameters(function) == Some(parameters);
        if is_there { Ok(()) } else { Err(ProbeError::NoFunction { function, parameters }) }
    }

    pub(in crate::probes) fn ids(&self) -> &aya::Btf {
        &self.ids
    }

    /// How many parameters a function has. Gives `None` if the kernel has no such function, or if
    /// the compiler inlined it everywhere.
    pub(in crate::probes) fn parameters(&self, function: &str) -> Option<u32> {
        self.parameters.get(function.as_bytes()).copied()
    }
}
