//! C. Its rules also serve for assembly, and for any language that is not known.

use super::Language;
use gimli::constants::*;

#[derive(Debug)]
pub struct C;

impl Language for C {
    fn numbers(&self) -> &'static [DwLang] {
        &[DW_LANG_C, DW_LANG_C89, DW_LANG_C99, DW_LANG_C11, DW_LANG_C17]
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["c", "h", "S", "s"]
    }

    fn has_tags(&self) -> bool {
        true
    }
}
