//! Formats one number with the C library's `snprintf`, so that a script's `printf` gives exactly C's output.
//!
//! The format string is rebuilt here from checked parts, so the user's text never reaches `snprintf`. Callers
//! parse the conversion, and must bound its width and precision, which size the buffer.

use std::ffi::CString;

/// The part of a printf conversion between the `%` and the letter.
pub struct Padding<'a> {
    pub flags: &'a str,
    /// The minimum width, or 0 for none.
    pub width: usize,
    pub precision: Option<usize>,
}

impl Padding<'_> {
    /// Calls `write` with a buffer and a format. Whatever the fields hold, the format has exactly one
    /// conversion, which ends with `ending`.
    fn format(&self, ending: &str, write: impl FnOnce(&mut [u8], &CString) -> i32) -> String {
        /// The digits of the largest double, with room to spare.
        const DIGITS: usize = 400;
        let flags: String = self.flags.chars().filter(|&flag| "-+ #0".contains(flag)).collect();
        let width = if self.width > 0 { self.width.to_string() } else { String::new() };
        let precision = self.precision.map(|digits| format!(".{digits}")).unwrap_or_default();
        let format = CString::new(format!("%{flags}{width}{precision}{ending}")).unwrap_or_default();
        let mut text = vec![0; self.width + self.precision.unwrap_or(0) + DIGITS];
        let len = usize::try_from(write(&mut text, &format)).unwrap_or(0);
        text.truncate(len);
        String::from_utf8_lossy(&text).into()
    }

    /// Formats an integer with `%u`, `%o`, `%x` or `%X`. Any other letter is taken as `%d`.
    pub fn whole_number(&self, letter: char, value: u64) -> String {
        self.format(&format!("ll{}", if "uoxX".contains(letter) { letter } else { 'd' }), |text, format| {
            // SAFETY: the format takes one `long long`, and no more than the buffer's length is written.
            unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), value) }
        })
    }

    /// Formats a double with `%e`, `%f`, `%g`, `%a` or one of their capitals. Any other letter is taken as
    /// `%f`.
    pub fn float(&self, letter: char, value: f64) -> String {
        self.format(&if "FeEgGaA".contains(letter) { letter } else { 'f' }.to_string(), |text, format| {
            // SAFETY: the format takes one `double`, and no more than the buffer's length is written.
            unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), value) }
        })
    }
}
