//! Finds the stack and the registers of a coroutine, such as a goroutine.
//!
//! Its stack moves when it grows, and one thread after another runs it. So its frames are found through its control
//! block, and not through a thread.

use crate::arch;
use crate::model::language::MovingStack;
use crate::model::{Addr, Coroutine, Registers};
use crate::target::Memory;

fn stack_holds(layout: &MovingStack, block: Addr, addr: Addr, memory: &Memory) -> Option<bool> {
    Some((memory.pointer(block + layout.bottom)?..=memory.pointer(block + layout.top)?).contains(&addr))
}

/// The coroutine of a held thread, whose innermost frame has this address.
pub(super) fn running(
    layout: &'static MovingStack,
    registers: &Registers,
    frame: Addr,
    memory: &Memory,
) -> Option<Coroutine> {
    let register = arch::REGISTER_NAMES.iter().position(|name| layout.registers.contains(name))?;
    let block = Addr::new(registers.general[register]);
    let top = memory.pointer(block + layout.top)?;
    stack_holds(layout, block, frame, memory)?.then(|| Coroutine { layout, block, depth: top - frame })
}

/// The registers from which the coroutine's stack can be unwound: those of `thread` if that runs it, or else the
/// saved ones. `None` while another thread runs it, or its stack is being moved.
pub(super) fn registers(
    Coroutine { layout, block, .. }: Coroutine,
    thread: Option<&Registers>,
    memory: &Memory,
) -> Option<Registers> {
    let is_on_stack = |registers: &Registers| {
        stack_holds(layout, block, arch::stack_pointer(registers), memory) == Some(true)
    };
    thread.copied().filter(is_on_stack).or_else(|| {
        memory.word(block + layout.runner).filter(|&runner| runner == 0)?;
        let mut saved = Registers { pc: memory.word(block + layout.saved_pc)?, ..Registers::default() };
        saved.general[usize::from(arch::STACK_POINTER)] = memory.word(block + layout.saved_sp)?;
        Some(saved).filter(is_on_stack)
    })
}

/// Where the frame is now. `None` once the coroutine has ended and given its stack back.
pub(super) fn frame_address(Coroutine { layout, block, depth }: Coroutine, memory: &Memory) -> Option<Addr> {
    memory.word(block + layout.top)?.checked_sub(depth).map(Addr::new)
}
