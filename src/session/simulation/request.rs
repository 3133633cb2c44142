//! What the simulated user can ask for, and the [`Watch`] that each request stands for.

use super::world::calls::Function;
use super::world::space::{BLOCKS, BUFFER_LEN, POINTER};
use crate::arch;
use crate::model::{Block, Carrier, Entrance, HookRole, Hooked, Input, Lifecycle, Term};
use crate::sizer::{self, Scope};
use crate::spec::Spec;
use crate::target::Program;
use crate::watch::{Fixed, Watch};

/// What a watch is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The word at this address.
    At(u64),
    BehindPointer,
    /// The array at this address, which is too long for the debug registers.
    Buffer(u64),
    /// The first word of each object, from the call that makes it to the one that frees it.
    Objects,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub subject: Subject,
    /// The watch has the condition that the new value is odd.
    pub only_odd: bool,
    /// Each hit holds its thread.
    pub stops: bool,
}

/// What the user can do. Each number picks one of the watches so far.
#[derive(Clone, Copy, Debug)]
pub enum Command {
    Add(Request),
    Delete(usize),
    Disable(usize),
    Enable(usize),
    Interrupt,
}

impl Request {
    pub fn watch(self) -> Watch {
        let subject = match self.subject {
            Subject::At(addr) => format!("mem:{addr:#x}/8:w"),
            Subject::BehindPointer => format!("**(long**){POINTER:#x}"),
            Subject::Buffer(addr) => format!("((long*){addr:#x})[0..{}]", BUFFER_LEN / 8),
            Subject::Objects => format!("*(long*){:#x}", BLOCKS[0]),
        };
        let spec = Spec::parse(&(subject + if self.only_odd { " if new % 2 == 1" } else { "" })).unwrap();
        let fixed = if self.subject == Subject::Objects { Some(in_each_object(&spec)) } else { None };
        Watch { stops: self.stops, fixed, ..Watch::new(spec) }
    }
}

/// The place of `spec`, moved to the start of each object. The world's program has no symbols from which the sizer
/// could find the allocator, so the session is given the place ready-made. Such a place does not outlast an exec.
fn in_each_object(spec: &Spec) -> Fixed {
    let hook = |name, function: Function, role, register: u8| {
        let block = Block::at(Term::Input(Input::Register(register.into())));
        Hooked::new(name, function.addr(), role, vec![block])
    };
    let entrance = Entrance { addr: Function::Make.addr(), depth: 0 };
    let hooked = vec![
        Hooked {
            carrier: Carrier::Uprobes(entrance, Vec::new()),
            ..hook("make", Function::Make, HookRole::Makes, arch::RESULT_REGISTER)
        },
        Hooked {
            carrier: Carrier::Uprobe,
            ..hook("free", Function::Free, HookRole::Ends, arch::ARGUMENTS[0])
        },
    ];
    let lifecycle = Lifecycle { function: "make".into(), hooked, size: Some(8), ..Lifecycle::default() };
    let mut place = sizer::place(&Scope::new(&Program::default()), spec, false).unwrap();
    (place.sites[0].addr, place.lifecycle) = (Term::Input(Input::Object), Some(lifecycle.into()));
    Fixed { place: place.into(), call: None }
}
