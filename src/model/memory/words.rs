//! Reads a buffer that the kernel has filled as a sequence of 64-bit words.

/// An iterator over the little-endian words of some bytes. The field holds the bytes not read yet.
pub struct Words<'a>(pub &'a [u8]);

impl Words<'_> {
    /// Reads the next word as two 32-bit numbers, the low half first.
    pub fn pair(&mut self) -> Option<(i32, i32)> {
        self.next().map(|word| (word as i32, (word >> 32) as i32))
    }
}

impl Iterator for Words<'_> {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        let (word, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*word))
    }
}
