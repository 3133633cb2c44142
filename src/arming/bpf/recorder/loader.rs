//! Loads the program for a breakpoint, with as many features as this kernel allows.
//!
//! Loading runs the verifier, which is slow, so breakpoints with equal [`Settings`] share a program.

use crate::arming::bpf::inherited::InheritedEvents;
use crate::arming::bpf::program::{self, Maps, Settings};
use crate::arming::bpf::support::refusal;
use crate::model::{Access, Result};
use crate::plan::{Breakpoint, Response};
use crate::sys::bpf::{self, ProgramKind};
use rustc_hash::FxHashMap;
use std::cell::OnceCell;
use std::os::fd::{OwnedFd, RawFd};
use std::rc::Rc;

const MAX_PROGRAMS: usize = 64;

pub struct ProgramLoader {
    kernel: bool,
    maps: Maps,
    loaded: FxHashMap<Settings, Rc<OwnedFd>>,
    inherited: OnceCell<InheritedEvents>,
}

impl ProgramLoader {
    pub fn new(kernel: bool, maps: Maps) -> Self {
        Self { kernel, maps, loaded: FxHashMap::default(), inherited: OnceCell::new() }
    }

    fn settings(&self, breakpoint: &Breakpoint) -> Settings {
        Settings {
            kernel: self.kernel,
            capture_len: if breakpoint.access == Access::Execute { 0 } else { breakpoint.capture.len },
            traps_reads: breakpoint.access.reads(),
            in_syscalls: breakpoint.modes.kernel,
            holds: breakpoint.response == Response::RecordAndHold,
            is_kretprobe: breakpoint.is_kretprobe,
            filter: breakpoint.filter.clone(),
            loads: breakpoint.loads.clone(),
            inherited: None,
            reads_kernel: true,
            finds_user_registers: true,
        }
    }

    /// A program that finds its cell by its event's cookie.
    pub fn for_own_events(&mut self, breakpoint: &Breakpoint) -> Result<Rc<OwnedFd>> {
        let settings = self.settings(breakpoint);
        if let Some(program) = self.loaded.get(&settings) {
            return Ok(program.clone());
        }
        let program = load(&settings, self.maps)?;
        if self.loaded.len() >= MAX_PROGRAMS {
            self.loaded.clear();
        }
        self.loaded.insert(settings, program.clone());
        Ok(program)
    }

    /// A program that has a cell for each CPU in the map `cells`.
    pub fn for_inherited_events(&self, breakpoint: &Breakpoint, cells: RawFd) -> Result<Rc<OwnedFd>> {
        let inherited = Some(*self.inherited.get_or_init(InheritedEvents::find));
        load(&Settings { inherited, ..self.settings(breakpoint) }, Maps { event_cells: cells, ..self.maps })
    }
}

fn load(wanted: &Settings, maps: Maps) -> Result<Rc<OwnedFd>> {
    let kind = if wanted.is_kretprobe { ProgramKind::Kprobe } else { ProgramKind::PerfEvent };
    let load = |settings: &Settings| bpf::load_program(kind, &program::emit(settings, maps));
    // Lockdown takes away kernel reads, and a kernel without BTF cannot find user registers.
    let lesser = [(false, true), (true, false), (false, false)];
    let mut fallbacks = lesser.into_iter().map(|(reads_kernel, finds_user_registers)| {
        load(&Settings { reads_kernel, finds_user_registers, ..wanted.clone() })
    });
    let program = load(wanted).or_else(|failure| fallbacks.find(Result::is_ok).unwrap_or(Err(failure)));
    program.map(Rc::new).map_err(|(errno, log)| refusal(errno, &log))
}
