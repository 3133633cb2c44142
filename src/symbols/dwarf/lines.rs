//! From addresses to source lines and inlined frames, and back.

use super::die::text;
use super::units::{MAIN, Unit, Units};
use crate::symbols::FileRange;
use crate::symbols::{Reader, names};
use addr2line::{LookupContinuation, LookupResult};
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Clone, Debug, Default)]
pub struct SourceFrame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Tells one inlined copy of a function from another.
    copy: Option<usize>,
}

pub struct Lines {
    units: Rc<Units>,
    context: OnceCell<Option<addr2line::Context<Reader>>>,
}

impl Lines {
    pub(super) fn new(units: Rc<Units>) -> Self {
        Self { units, context: OnceCell::new() }
    }

    fn context(&self) -> Option<&addr2line::Context<Reader>> {
        let build =
            || self.units.checked(addr2line::Context::from_arc_dwarf(self.units.file(MAIN).dwarf.clone()));
        self.context.get_or_init(|| self.units.reading("the line tables", build)).as_ref()
    }

    /// The frames at `addr`, innermost first. All but the last are inlined.
    pub fn frames(&self, addr: u64) -> Vec<SourceFrame> {
        let Some(context) = self.context() else { return Vec::new() };
        let mut lookup = context.find_frames(addr);
        let found = loop {
            match lookup {
                LookupResult::Output(found) => break found,
                LookupResult::Load { load, continuation } => {
                    let skeleton = self
                        .units
                        .units_of(self.units.file(MAIN))
                        .find(|unit| unit.unit.dwo_id == Some(load.dwo_id));
                    let file = skeleton.and_then(|skeleton| self.units.split_file(load.dwo_id, &skeleton));
                    lookup = continuation.resume(file.map(|file| file.dwarf.clone()));
                }
            }
        };
        let Some(mut found) = self.units.checked(found) else { return Vec::new() };
        let frames = std::iter::from_fn(|| self.units.checked(found.next())?).map(|frame| SourceFrame {
            function: frame.function.map(|function| match function.language {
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
        let Some(mut rows) = unit.unit.line_program.clone().map(gimli::IncompleteLineProgram::rows) else {
            return;
        };
        let mut discarded = None;
        while let Some(Some((_, row))) = self.units.checked(rows.next_row()) {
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

    /// The first line of `file` from `line` on that has code, and where that code starts in each
    /// function or inlined copy. `None` if no unit uses the file; no addresses if it ends earlier.
    pub fn addresses(&self, file: &str, line: u32) -> Option<(u32, Vec<u64>)> {
        let mut by_line: Option<BTreeMap<u32, Vec<u64>>> = None;
        for unit in self.units.units_of(self.units.file(MAIN)) {
            let count =
                unit.unit.line_program.as_ref().map_or(0, |program| program.header().file_names().len());
            let is_wanted =
                |&index: &u64| unit.file_path(index).is_some_and(|path| names::path_ends_with(&path, file));
            let indexes: Vec<u64> = (0..=count as u64).filter(is_wanted).collect();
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
        let mut seen = Vec::new();
        addresses.retain(|&addr| {
            let frames = self.frames(addr);
            let own = frames.iter().position(|frame| frame.line == Some(line)).unwrap_or(0);
            let copy: Vec<_> =
                frames.into_iter().skip(own).map(|frame| (frame.copy, frame.function)).collect();
            !seen.contains(&copy) && {
                seen.push(copy);
                true
            }
        });
        Some((line, addresses))
    }

    /// Where the function with this code has set up its frame and stored its parameters. Where its
    /// compiler does not mark each prologue's end, that is its second statement.
    pub fn body_start(&self, code: FileRange, is_marked: bool) -> u64 {
        let (mut marked, mut second) = (None, None);
        for unit in self.units.with_code_at(code.start) {
            self.statements(&unit, |addr, _, _, prologue_end| {
                if code.contains(addr) {
                    marked = marked.or(prologue_end.then_some(addr));
                    second = second.or((addr > code.start).then_some(addr));
                }
            });
        }
        marked.or(second.filter(|_| !is_marked)).unwrap_or(code.start)
    }
}
