//! DWARF, read without an index: each question scans for the bytes that its answer must contain,
//! and parses only the units that hold them.

mod arrays;
mod die;
mod expression;
mod functions;
mod lines;
mod scanner;
mod type_names;
mod types;
mod units;
mod variables;

pub use expression::{Location, expression_term};
pub use functions::{Function, Local};
pub use lines::SourceFrame;
pub use variables::Owner;

use super::{Elf, Image};
use crate::model::{Error, Result};
use std::path::Path;
use std::rc::Rc;

pub struct DebugInfo {
    pub variables: variables::Variables,
    pub types: Rc<types::Types>,
    pub functions: functions::Functions,
    pub lines: lines::Lines,
}

impl From<gimli::Error> for Error {
    fn from(error: gimli::Error) -> Self {
        Self::new(error.to_string())
    }
}

impl DebugInfo {
    pub(super) fn load(image: &Image, file: &Elf, path: &Path) -> Result<Self> {
        let units = Rc::new(units::Units::load(image, file, path)?);
        let types = Rc::new(types::Types::new(units.clone()));
        Ok(Self {
            variables: variables::Variables::new(units.clone(), types.clone()),
            functions: functions::Functions::new(units.clone(), types.clone()),
            lines: lines::Lines::new(units),
            types,
        })
    }
}
