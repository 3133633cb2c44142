//! Names the addresses of a stack: functions, inlined frames, files and lines.

use super::{Accessor, CACHE_LIMIT, KnownCode, Unwound, View};
use crate::arch;
use crate::model::{Addr, Frame, Stack, StackPool, Trap};
use crate::symbols::{Image, SourceFrame};
use crate::target::Loaded;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::cell::OnceCell;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

/// Every thread has these frames. Their lines are not worth inflating the C library's debug file for.
const START_UP: [&str; 8] =
    ["start_thread", "clone", "clone3", "__clone", "__clone3", "thread_start", "_start", "__restore_rt"];
const MAX_SOURCE_BYTES: u64 = 16 << 20;
const MAX_LINE_CHARS: usize = 160;
/// Stacks may be deep, so their addresses have a limit of their own.
const STACKED_ADDRESS_LIMIT: usize = 1_500_000;

/// An address as it is shown, and the address of the code that it stands for.
pub(super) type Address = (Addr, Addr);

/// What one address is called.
struct Named {
    /// More than one where functions were inlined.
    frames: Vec<Arc<Frame>>,
    /// The first of them whose source is at hand, and the text of its line.
    source_line: OnceCell<Option<(usize, String)>>,
}

pub(super) fn frames_at(module: Option<&Loaded>, (shown, code): Address) -> Vec<Frame> {
    let Some(module) = module else { return vec![Frame { addr: shown.get(), ..Frame::default() }] };
    let symbol = module.symbol_at(code).filter(|entry| entry.kind.is_code()).map(Image::readable_name);
    let is_start_up =
        symbol.as_deref().is_some_and(|name| START_UP.contains(&name) || name.starts_with("__libc_start_"));
    let debug = (!is_start_up).then(|| module.image.debug()).flatten();
    let mut source = debug.map(|debug| debug.lines.frames(module.linked(code))).unwrap_or_default();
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

#[derive(Default)]
pub(super) struct StackNamer {
    known_code: KnownCode,
    names: FxHashMap<Address, Named>,
    stacks: FxHashMap<Vec<u64>, Arc<Stack>>,
    stacked_addresses: usize,
}

impl StackNamer {
    pub fn known_code(&self) -> &KnownCode {
        &self.known_code
    }

    pub fn trim(&mut self) {
        if self.stacks.len() > CACHE_LIMIT || self.stacked_addresses > STACKED_ADDRESS_LIMIT {
            (self.stacks, self.stacked_addresses) = Default::default();
        }
    }

    fn name(
        &mut self,
        view: View,
        pool: &mut StackPool,
        addresses: &[Address],
        kernel_addresses: usize,
    ) -> Stack {
        let (mut stack, mut frames) = (Stack::default(), Vec::with_capacity(addresses.len()));
        for (index, &address) in addresses.iter().enumerate() {
            let in_kernel = index < kernel_addresses;
            let module = || match in_kernel {
                true => view.kernel.and_then(|kernel| kernel.holding(address.1, true)),
                false => view.mappings.code_at(address.1).cloned(),
            };
            let named = self.names.entry(address).or_insert_with(|| {
                self.known_code.insert(address.1);
                let frames = frames_at(module().as_ref(), address).into_iter().map(|frame| pool.frame(frame));
                Named { frames: frames.collect(), source_line: OnceCell::new() }
            });
            if stack.source_line.is_none() {
                let found = named.source_line.get_or_init(|| {
                    let (module, mut inner) = (module()?, named.frames.iter().enumerate());
                    inner.find_map(|(at, frame)| Some((at, source_line(&module, frame)?)))
                });
                stack.source_line = found.clone().map(|(at, text)| (frames.len() + at, text));
            }
            frames.extend_from_slice(&named.frames);
            if in_kernel {
                stack.kernel_frames = frames.len();
            }
        }
        Stack { frames: frames.into(), ..stack }
    }

    /// The stack of a hit, with the accessing instruction as its first address. `at_trap` says that
    /// the trap's own address is that instruction, and not the one after it.
    pub fn stack(
        &mut self,
        view: View,
        pool: &mut StackPool,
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
                None if !at_trap && !trap.in_kernel => *first,
                None => (first.0, first.0.wrapping_sub((!at_trap).into())),
            };
        }
        let key: SmallVec<[u64; 64]> =
            addresses.iter().map(|&(_, code)| code.get()).chain([user.truncated.into()]).collect();
        if let Some(stack) = self.stacks.get(&key[..]) {
            return stack.clone();
        }
        let stack = self.name(view, pool, &addresses, kernel_addresses);
        let stack = pool.stack(Stack { truncated: user.truncated, ..stack });
        self.stacked_addresses += key.len();
        self.stacks.insert(key.to_vec(), stack.clone());
        stack
    }
}
