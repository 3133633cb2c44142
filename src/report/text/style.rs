//! Colour, where it is wanted. Whatever passes through here is made safe for a terminal.

use crate::model::printable;

#[derive(Clone, Copy, Default)]
pub struct Style {
    pub color: bool,
}

impl Style {
    fn paint(self, code: &str, text: &str) -> String {
        if self.color && !text.is_empty() {
            format!("\x1b[{code}m{}\x1b[0m", printable(text))
        } else {
            printable(text).into()
        }
    }

    pub(super) fn strong(self, text: &str) -> String {
        self.paint("1", text)
    }

    pub(super) fn faint(self, text: &str) -> String {
        self.paint("2", text)
    }

    pub(super) fn bad(self, text: &str) -> String {
        self.paint("1;31", text)
    }

    pub(super) fn doubtful(self, text: &str) -> String {
        self.paint("1;33", text)
    }

    pub(super) fn value(self, text: &str) -> String {
        self.paint("1;32", text)
    }

    pub(super) fn function(self, text: &str) -> String {
        self.paint("36", text)
    }
}
