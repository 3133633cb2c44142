//! Names the addresses of a stack: functions, inlined frames, files and lines.

use super::{Accessor, CACHE_LIMIT, Explainer, Unwound, View};
use crate::arch;
use crate::model::{Addr, Frame, Stack, Trap};
use crate::symbols::{Image, SourceFrame};
use crate::target::Loaded;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

/// Every thread has these frames. Their lines are not worth inflating the C library's debug file for.
const START_UP: [&str; 8] =
    ["start_thread", "clone", "clone3", "__clone", "__clone3", "thread_start", "_start", "__restore_rt"];
const MAX_SOURCE_BYTES: u64 = 16 << 20;
const MAX_LINE_CHARS: usize = 160;

/// Gives equal stacks one identity for the whole session, whichever process they are from.
#[derive(Default)]
pub struct Stacks {
    known: FxHashMap<Vec<Frame>, Arc<Stack>>,
    made: u64,
}

/// An address as it is shown, and the address of the code that it stands for.
type Address = (Addr, Addr);

fn frames_at(module: Option<&Loaded>, (shown, code): Address) -> Vec<Frame> {
    let Some(module) = module else { return vec![Frame { addr: shown.get(), ..Frame::default() }] };
    let symbol = module.symbol_at(code).filter(|entry| entry.kind.is_code()).map(Image::readable_name);
    let is_start_up =
        symbol.as_deref().is_some_and(|name| START_UP.contains(&name) || name.starts_with("__libc_start_"));
    let debug = (!is_start_up).then(|| module.image.debug()).flatten();
    let mut source = debug.map(|debug| debug.frames(module.linked(code))).unwrap_or_default();
    if source.is_empty() {
        source.push(SourceFrame::default());
    }
    let outer = source.len() - 1;
    let frame = |(index, SourceFrame { function, file, line, .. })| {
        // Without a linkage name DWARF has only the last part of a name, and the symbol has it all.
        let is_fuller = |symbol: &&String| {
            function.as_ref().is_none_or(|name: &String| symbol.ends_with(&format!("::{name}")))
        };
        let function = symbol.as_ref().filter(|_| index == outer).filter(is_fuller).cloned().or(function);
        Frame {
            function,
            file,
            line,
            module: Some(module.image.name.clone()),
            offset: module.image.elf.as_ref().map(|_| module.linked(shown)),
            addr: shown.get(),
            inlined: index < outer,
        }
    };
    source.into_iter().enumerate().map(frame).collect()
}

fn source_line(module: &Loaded, frame: &Frame) -> Option<String> {
    let file = module
        .image
        .search
        .root
        .open(frame.file.as_ref().filter(|path| path.starts_with('/'))?.as_ref())
        .ok()?;
    let line = BufReader::new(file.take(MAX_SOURCE_BYTES))
        .split(b'\n')
        .nth(frame.line?.checked_sub(1)? as usize)?
        .ok()?;
    Some(String::from_utf8_lossy(&line).trim().replace('\t', " ").chars().take(MAX_LINE_CHARS).collect())
}

impl Stacks {
    fn name(
        &mut self,
        view: View,
        addresses: &[Address],
        kernel_addresses: usize,
        truncated: bool,
    ) -> Arc<Stack> {
        let mut stack = Stack { truncated, ..Stack::default() };
        for (index, &address) in addresses.iter().enumerate() {
            let module = if index < kernel_addresses {
                view.kernel.and_then(|kernel| kernel.holding(address.1, true))
            } else {
                view.mappings.code_at(address.1).cloned()
            };
            for frame in frames_at(module.as_ref(), address) {
                if stack.source_line.is_none() {
                    let text = module.as_ref().and_then(|module| source_line(module, &frame));
                    stack.source_line = text.map(|text| (stack.frames.len(), text));
                }
                stack.kernel_frames += usize::from(index < kernel_addresses);
                stack.frames.push(frame);
            }
        }
        if let Some(known) = self.known.get(&stack.frames) {
            return known.clone();
        }
        self.made += 1;
        let stack = Arc::new(Stack { id: self.made, ..stack });
        if self.known.len() < CACHE_LIMIT {
            self.known.insert(stack.frames.clone(), stack.clone());
        }
        stack
    }
}

impl Explainer {
    /// The stack of a hit, with the accessing instruction as its first address. `at_trap` says that
    /// the trap's own address is that instruction, and not the one after it.
    pub fn stack(
        &mut self,
        view: View,
        stacks: &mut Stacks,
        trap: &Trap,
        accessor: &Accessor,
        at_trap: bool,
        user: &Unwound,
    ) -> Arc<Stack> {
        let kernel =
            trap.kernel_stack.iter().filter(|_| trap.in_kernel).map(|&addr| (addr, addr.wrapping_sub(1)));
        let mut addresses: SmallVec<[Address; 64]> = kernel.collect();
        let kernel_addresses = addresses.len();
        addresses.extend(user.steps.iter().skip(accessor.is_call.into()).map(|step| (step.pc, step.code())));
        if let Some(entry) =
            addresses.get_mut(kernel_addresses).filter(|_| trap.in_kernel && !arch::TRAPS_BEFORE_ACCESS)
        {
            entry.1 = entry.0.wrapping_sub(1);
        }
        if let Some(first) = addresses.first_mut() {
            *first = match &accessor.instruction {
                Some(instruction) => (instruction.addr, instruction.addr),
                None => (first.0, first.0.wrapping_sub((!at_trap && trap.in_kernel).into())),
            };
        }
        let key: SmallVec<[u64; 64]> =
            addresses.iter().map(|&(_, code)| code.get()).chain([user.truncated.into()]).collect();
        if let Some(stack) = self.stacks.get(&key[..]) {
            return stack.clone();
        }
        let stack = stacks.name(view, &addresses, kernel_addresses, user.truncated);
        self.stacks.insert(key.to_vec(), stack.clone());
        stack
    }
}
