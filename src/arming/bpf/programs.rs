//! Loads the program for a breakpoint, as capable as this kernel allows, and keeps it for others like it.

use super::heirs::Heirs;
use super::program::{self, Maps, Shape};
use super::support::refusal;
use crate::model::{Access, Result};
use crate::plan::{Breakpoint, Response};
use crate::sys::bpf::{self, ProgramKind};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;

const MAX_PROGRAMS: usize = 64;

pub struct Programs {
    kernel: bool,
    maps: Maps,
    loaded: FxHashMap<Shape, Rc<OwnedFd>>,
    heirs: OnceCell<Heirs>,
}

impl Programs {
    pub fn new(kernel: bool, maps: Maps) -> Self {
        Self { kernel, maps, loaded: FxHashMap::default(), heirs: OnceCell::new() }
    }

    fn shape(&self, breakpoint: &Breakpoint) -> Shape {
        Shape {
            kernel: self.kernel,
            capture_len: if breakpoint.access == Access::Execute { 0 } else { breakpoint.capture.len },
            traps_reads: breakpoint.access.reads(),
            in_system_calls: breakpoint.modes.kernel,
            holds: breakpoint.response == Response::RecordAndHold,
            is_kretprobe: breakpoint.is_kretprobe,
            filter: breakpoint.filter.clone(),
            loads: breakpoint.loads.clone(),
            heirs: None,
            reads_kernel: true,
            finds_user_registers: true,
        }
    }

    /// A program that finds its cell by its event's cookie.
    pub fn for_own_events(&mut self, breakpoint: &Breakpoint) -> Result<Rc<OwnedFd>> {
        let shape = self.shape(breakpoint);
        if let Some(program) = self.loaded.get(&shape) {
            return Ok(program.clone());
        }
        let program = load(&shape, self.maps)?;
        if self.loaded.len() >= MAX_PROGRAMS {
            self.loaded.clear();
        }
        self.loaded.insert(shape, program.clone());
        Ok(program)
    }

    /// A program that has a cell for each CPU in the map `cells`.
    pub fn for_inherited_events(&self, breakpoint: &Breakpoint, cells: RawFd) -> Result<Rc<OwnedFd>> {
        let shape = Shape { heirs: Some(*self.heirs.get_or_init(Heirs::find)), ..self.shape(breakpoint) };
        load(&shape, Maps { event_cells: cells, ..self.maps })
    }
}

fn load(wanted: &Shape, maps: Maps) -> Result<Rc<OwnedFd>> {
    let kind = if wanted.is_kretprobe { ProgramKind::Kprobe } else { ProgramKind::PerfEvent };
    let load = |shape: &Shape| bpf::load_program(kind, &program::emit(shape, maps));
    // Lockdown takes away kernel reads, and a kernel without BTF cannot find user registers.
    let lesser = [(false, true), (true, false), (false, false)];
    let mut fallbacks = lesser.into_iter().map(|(reads_kernel, finds_user_registers)| {
        load(&Shape { reads_kernel, finds_user_registers, ..wanted.clone() })
    });
    let program = load(wanted).or_else(|failure| fallbacks.find(Result::is_ok).unwrap_or(Err(failure)));
    program.map(Rc::new).map_err(|(errno, log)| refusal(errno, &log))
}
