//! Parses the shell-style globs with which flags and `tripline symbols` match names.

use crate::model::{Error, ErrorKind, Result};

pub fn parse_pattern(text: &str) -> Result<glob::Pattern> {
    glob::Pattern::new(text).map_err(|error| {
        Error::new(format!("`{text}` is not a valid pattern: {}", error.msg))
            .with_hint("use `*`, `?` and `[a-z]`, as in a shell")
            .with_kind(ErrorKind::Syntax)
    })
}
