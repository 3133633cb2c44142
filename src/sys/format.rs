//! The C library's formatting of one number.

use std::ffi::CString;

/// What comes between `%` and the letter.
pub struct Padding<'a> {
    pub flags: &'a str,
    pub width: usize,
    pub precision: Option<usize>,
}

impl Padding<'_> {
    /// Whatever it is given, the format has exactly one conversion, whose last characters are `ending`.
    fn format(&self, ending: &str, write: impl FnOnce(&mut [u8], &CString) -> i32) -> String {
        /// The digits of the largest double, with room to spare.
        const DIGITS: usize = 400;
        let flags: String = self.flags.chars().filter(|&flag| "-+ #0".contains(flag)).collect();
        let width =
            Some(self.width).filter(|&width| width > 0).map(|width| width.to_string()).unwrap_or_default();
        let precision = self.precision.map(|digits| format!(".{digits}")).unwrap_or_default();
        let format = CString::new(format!("%{flags}{width}{precision}{ending}")).unwrap_or_default();
        let mut text = vec![0; self.width + self.precision.unwrap_or(0) + DIGITS];
        let len = usize::try_from(write(&mut text, &format)).unwrap_or(0);
        text.truncate(len);
        String::from_utf8_lossy(&text).into()
    }

    /// By `%u`, `%o`, `%x` or `%X`, and by `%d` for any other letter.
    pub fn whole_number(&self, letter: char, value: u64) -> String {
        self.format(&format!("ll{}", if "uoxX".contains(letter) { letter } else { 'd' }), |text, format| {
            // SAFETY: the format takes one `long long`, and no more than the buffer's length is written.
            unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), value) }
        })
    }

    /// By `%e`, `%g`, `%a` or a capital, and by `%f` for any other letter.
    pub fn float(&self, letter: char, value: f64) -> String {
        self.format(&if "FeEgGaA".contains(letter) { letter } else { 'f' }.to_string(), |text, format| {
            // SAFETY: the format takes one `double`, and no more than the buffer's length is written.
            unsafe { libc::snprintf(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), value) }
        })
    }
}
