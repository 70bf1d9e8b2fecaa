//! Reads structs and C strings out of a record, without ever reading past its end.

use bytemuck::Pod;

/// The part of a record that is still to be read. Each method gives `None` if too little is left.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take<T: Pod>(&mut self) -> Option<T> {
        self.0.split_off(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// Takes a string and the NUL that ends it, and gives the string.
    pub fn string(&mut self) -> Option<&'a [u8]> {
        let string = until_nul(self.0);
        self.0 = self.0.get(string.len() + 1..)?;
        Some(string)
    }
}

/// The bytes before the first NUL, or all of them if there is none.
pub fn until_nul(bytes: &[u8]) -> &[u8] {
    memchr::memchr(0, bytes).map_or(bytes, |end| &bytes[..end])
}
