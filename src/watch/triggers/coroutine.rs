//! Calls on a stack that moves when it grows, and that one thread after another runs.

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

/// The registers that its stack can be unwound from: those of `thread` if that runs it, or else the saved ones.
/// `None` while another thread runs it, or its stack is being moved.
pub(super) fn registers(
    Coroutine { layout, block, .. }: Coroutine,
    thread: Option<&Registers>,
    memory: &Memory,
) -> Option<Registers> {
    let is_on_it = |it: &Registers| stack_holds(layout, block, arch::stack_pointer(it), memory) == Some(true);
    thread.copied().filter(is_on_it).or_else(|| {
        memory.word(block + layout.runner).filter(|&runner| runner == 0)?;
        let mut saved = Registers { pc: memory.word(block + layout.saved_pc)?, ..Registers::default() };
        saved.general[usize::from(arch::STACK_POINTER)] = memory.word(block + layout.saved_sp)?;
        Some(saved).filter(is_on_it)
    })
}

/// Where the frame is now. `None` once the coroutine has ended and given its stack back.
pub(super) fn frame_address(Coroutine { layout, block, depth }: Coroutine, memory: &Memory) -> Option<Addr> {
    memory.word(block + layout.top)?.checked_sub(depth).map(Addr::new)
}
