//! Maps addresses to source lines and inlined frames, and source lines to addresses.
//!
//! addr2line does the first direction, and is given split DWARF when it asks for it. The other direction runs
//! the line programs of the units that use the file. For a return address, callers must pass an address
//! inside the call instruction.

use super::die::text;
use super::units::{ImageIdentity, MAIN, Unit, Units};
use crate::symbols::{ElfBytes, FileRange, names};
use addr2line::{LookupContinuation, LookupResult};
use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// A position in the source, within one function that may have been inlined.
#[derive(Clone, Debug, Default)]
pub struct SourceFrame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The offset of the function's entry in its unit, which tells one inlined copy from another.
    copy: Option<usize>,
}

/// The line tables of one image.
pub struct LineTables {
    units: Rc<Units>,
    context: OnceCell<Option<addr2line::Context<ElfBytes>>>,
}

impl LineTables {
    pub(super) fn new(units: Rc<Units>) -> Self {
        Self { units, context: OnceCell::new() }
    }

    fn context(&self) -> Option<&addr2line::Context<ElfBytes>> {
        let (units, ImageIdentity { name, search, .. }) = (&self.units, &self.units.image);
        let build = || units.checked(addr2line::Context::from_arc_dwarf(units.file(MAIN).dwarf.clone()));
        let with_progress = || search.activity.during(format!("reading the line tables of {name}"), build);
        self.context.get_or_init(with_progress).as_ref()
    }

    /// The frames at `addr`, innermost first. All but the last are inlined.
    pub fn frames(&self, addr: u64) -> Vec<SourceFrame> {
        let Some(context) = self.context() else { return Vec::new() };
        let mut lookup = context.find_frames(addr);
        let found = loop {
            match lookup {
                LookupResult::Output(found) => break found,
                LookupResult::Load { load, continuation } => {
                    let skeleton = self.units.main_units().find(|unit| unit.unit.dwo_id == Some(load.dwo_id));
                    let file = skeleton.and_then(|skeleton| self.units.split_file(load.dwo_id, &skeleton));
                    lookup = continuation.resume(file.map(|file| file.dwarf.clone()));
                }
            }
        };
        let Some(mut found) = self.units.checked(found) else { return Vec::new() };
        let frames = std::iter::from_fn(|| self.units.checked(found.next())?).map(|frame| SourceFrame {
            function: frame.function.map(|function| match function.language {
                // The dots in Go's names do not start compiler suffixes.
                Some(gimli::DW_LANG_Go) => text(&function.name),
                _ => names::readable(&text(&function.name)).into(),
            }),
            file: frame.location.as_ref().and_then(|location| location.file).map(names::tidy_path),
            line: frame.location.and_then(|location| location.line),
            copy: frame.dw_die_offset.map(|offset| offset.0),
        });
        frames.take(256).collect()
    }

    /// Calls `visit` with the address, file index and line of each statement, and whether it ends a prologue.
    fn statements(&self, unit: &Unit, mut visit: impl FnMut(u64, u64, u32, bool)) {
        let Some(program) = &unit.unit.line_program else { return };
        let mut rows = program.clone().rows();
        let mut discarded = None;
        while let Some(Some((_, row))) = self.units.checked(rows.next_row()) {
            // The linker leaves the sequence of a function that it discarded at address 0 or 1.
            let skip = *discarded.get_or_insert(row.address() <= 1);
            match row.line() {
                _ if row.end_sequence() => discarded = None,
                Some(line) if row.is_stmt() && !skip => {
                    visit(row.address(), row.file_index(), line.get() as u32, row.prologue_end());
                }
                _ => {}
            }
        }
    }

    /// Finds the first line of `file`, from `line` on, that has code. Returns that line and where its code
    /// starts in each function or inlined copy. The list is empty if no such line has code, and the result is
    /// `None` if no unit uses the file.
    pub fn addresses(&self, file: &str, line: u32) -> Option<(u32, Vec<u64>)> {
        let mut by_line: Option<BTreeMap<u32, Vec<u64>>> = None;
        for unit in self.units.main_units() {
            let Some(program) = &unit.unit.line_program else { continue };
            let is_wanted =
                |&index: &u64| unit.file_path(index).is_some_and(|path| names::path_ends_with(&path, file));
            let indexes: Vec<u64> =
                (0..=program.header().file_names().len() as u64).filter(is_wanted).collect();
            if !indexes.is_empty() {
                let by_line = by_line.get_or_insert_default();
                self.statements(&unit, |addr, index, found, _| {
                    if found >= line && indexes.contains(&index) {
                        by_line.entry(found).or_default().push(addr);
                    }
                });
            }
        }
        let (line, mut addresses) = by_line?.pop_first().unwrap_or((line, Vec::new()));
        addresses.sort_unstable();
        let mut seen = BTreeSet::new();
        addresses.retain(|&addr| {
            let frames = self.frames(addr);
            let own = frames.iter().position(|frame| frame.line == Some(line)).unwrap_or(0);
            seen.insert(Vec::from_iter(
                frames.into_iter().skip(own).map(|frame| (frame.copy, frame.function)),
            ))
        });
        Some((line, addresses))
    }

    /// The address at which the function with this `code` has set up its frame and stored its parameters.
    ///
    /// That is the row with `prologue_end`. `is_marked` says that the compiler marks every prologue, so that
    /// a function without the mark has none. Otherwise, as a heuristic like gdb's, the second statement is
    /// taken.
    pub fn body_start(&self, code: FileRange, is_marked: bool) -> u64 {
        let (mut marked, mut second) = (None, None);
        for unit in self.units.with_code_at(code.start) {
            self.statements(&unit, |addr, _, _, prologue_end| {
                if code.contains(addr) && prologue_end {
                    marked.get_or_insert(addr);
                }
                if code.contains(addr) && addr > code.start && !is_marked {
                    second.get_or_insert(addr);
                }
            });
        }
        marked.or(second).unwrap_or(code.start)
    }
}
