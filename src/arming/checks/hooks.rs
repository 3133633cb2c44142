//! Hooks on the functions that make and free objects, by breakpoints in a replay's code. They take no debug register.
//!
//! A call's entry stops its thread. If its result is needed, its return address gets a breakpoint too, and the two stops
//! are paired by that address and the stack pointer. That is slow for many objects, so where the target
//! translates, it follows the calls of one watch by itself, if they are simple enough. What a call means is left to `watch`.

use crate::arch;
use crate::arming::source::{HookSource, Observation, Report, Reports, Source, WantedHooks};
use crate::model::{
    Addr, Carrier, Census, Error, Hook, Hooked, Lifecycle, Paired, Registers, SpaceId, Tid, Trap, WatchId,
};
use crate::target::{CheckChannel, CheckRequest, Memory, Tasks};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// A call whose return is awaited.
#[derive(Clone)]
struct AwaitedReturn {
    watch: WatchId,
    function: usize,
    at_entry: Registers,
    /// The program counter and the stack pointer after the return.
    after: (Addr, Addr),
    made_before: u64,
}

#[derive(Clone, Default)]
struct SpaceHooks {
    channel: Option<Rc<CheckChannel>>,
    watches: BTreeMap<WatchId, (Rc<Lifecycle>, Census)>,
    /// The watch whose calls the target follows by itself.
    followed: Option<WatchId>,
    /// The calls of all threads, oldest first. One that `longjmp` has left stays until another takes its frame.
    calls: Vec<AwaitedReturn>,
    /// The addresses that hooked calls have returned to. Their breakpoints stay for the next call from there.
    return_addresses: BTreeSet<Addr>,
    /// The entries that have been asked for.
    entries: Vec<Addr>,
}

impl SpaceHooks {
    /// Each function whose next call can matter, with its watch and the watch's census.
    fn awaited(&self) -> impl Iterator<Item = (WatchId, usize, &Hooked, Census)> {
        self.watches.iter().flat_map(|(&watch, (lifecycle, census))| {
            let hooks = lifecycle.hooked.iter().enumerate();
            let awaited = hooks.filter(|(_, hooked)| {
                hooked.carrier == Carrier::Code && lifecycle.is_awaited(hooked, *census)
            });
            awaited.map(move |(function, hooked)| (watch, function, hooked, *census))
        })
    }

    fn request_breakpoints(&self) {
        if let Some(channel) = &self.channel {
            channel.request(CheckRequest::Breakpoints(
                self.entries.iter().chain(&self.return_addresses).copied().collect(),
            ));
        }
    }

    /// The hooks that fire for a thread at a breakpoint, each with what is known of its call's entry.
    fn arrived(&mut self, registers: &Registers, memory: &Memory) -> Vec<(Hook, Option<Paired>)> {
        let (pc, sp) = (registers.pc_addr(), arch::stack_pointer(registers));
        let returned = self.calls.extract_if(.., |call| call.after == (pc, sp)).map(|call| {
            let AwaitedReturn { watch, function, at_entry, made_before, .. } = call;
            (
                Hook::Object { watch, function, at_return: true },
                Some(Paired { nth: None, made_before, at_entry }),
            )
        });
        // After a tail call, the inner function has returned first.
        let mut fired = Vec::from_iter(returned);
        fired.reverse();
        let here = self.awaited().filter(|(_, _, hooked, _)| hooked.addr == pc);
        for (watch, function, needs_return, census) in
            Vec::from_iter(here.map(|(watch, function, hooked, census)| {
                (watch, function, hooked.role.needs_return(), census)
            }))
        {
            if !needs_return {
                fired.push((Hook::Object { watch, function, at_return: false }, None));
                continue;
            }
            let in_register = arch::LINK_REGISTER.map(|link| registers.get(Some(link)));
            let Some(returns_to) = in_register.or_else(|| memory.word(sp)) else { continue };
            let after = (Addr::new(arch::code_address(returns_to)), sp + arch::CALL_PUSHES);
            self.calls.retain(|old| {
                old.after.1 != after.1 || old.after == after && (old.watch, old.function) != (watch, function)
            });
            self.calls.push(AwaitedReturn {
                watch,
                function,
                at_entry: *registers,
                after,
                made_before: census.made,
            });
            if self.return_addresses.insert(after.0) {
                self.request_breakpoints();
            }
        }
        fired
    }
}

#[derive(Default)]
pub struct CodeHooks {
    spaces: BTreeMap<SpaceId, SpaceHooks>,
}

impl Source for CodeHooks {
    fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks, out: &mut Reports) {
        let Some(space) = tasks.space_of_thread(tid) else { return };
        let is_at_breakpoint =
            tasks.inferior_ref().checks(tid).is_some_and(|channel| channel.take_breakpoint());
        let (true, Some(hooks)) = (is_at_breakpoint, self.spaces.get_mut(&space)) else { return };
        let Some(registers) = tasks.threads_ref().registers(tid) else { return };
        for (hook, paired) in hooks.arrived(&registers, tasks.space(space).memory()) {
            let (pid, registers, paired) =
                (tasks.thread_info(tid).unwrap_or_default().pid, Some(registers), paired.map(Box::new));
            let mut trap =
                Trap { time_ns: tasks.now(), pid, tid, registers, paired, held: true, ..Trap::default() };
            tasks.threads_ref().name_trap(&mut trap);
            out.push(Report::Observed(Observation::Hook(space, hook, trap.into())));
        }
    }

    fn space_ended(&mut self, space: SpaceId, _: &mut Reports) {
        self.spaces.remove(&space);
    }
}

impl HookSource for CodeHooks {
    fn apply(
        &mut self,
        space: SpaceId,
        _: Option<(Tid, &Memory)>,
        wanted: &[WantedHooks],
        _: &mut Reports,
    ) -> Vec<(WatchId, Error)> {
        let hooks = self.spaces.entry(space).or_default();
        let is_new = hooks.channel.is_none();
        hooks.channel = hooks.channel.take().or_else(|| wanted.first()?.checks.clone());
        let Some(channel) = hooks.channel.clone() else { return Vec::new() };
        let mut candidates = wanted.iter().filter(|each| each.in_bulk.is_some() && channel.translates);
        let followed = candidates
            .clone()
            .find(|each| Some(each.watch) == hooks.followed)
            .or_else(|| candidates.next().filter(|each| each.census.made == 0));
        if hooks.followed != followed.map(|each| each.watch) {
            hooks.followed = followed.map(|each| each.watch);
            channel.request(CheckRequest::Heap(followed.and_then(|each| each.in_bulk.clone())));
        }
        let others = wanted.iter().filter(|each| Some(each.watch) != hooks.followed);
        hooks.watches = others.map(|each| (each.watch, (each.lifecycle.clone(), each.census))).collect();
        hooks.calls.retain(|call| hooks.watches.contains_key(&call.watch));
        let entries = Vec::from_iter(hooks.awaited().map(|(_, _, hooked, _)| hooked.addr));
        let is_over = entries.is_empty() && hooks.calls.is_empty() && !hooks.return_addresses.is_empty();
        if entries != hooks.entries || is_new || is_over {
            hooks.return_addresses.retain(|_| !is_over);
            hooks.entries = entries;
            hooks.request_breakpoints();
        }
        Vec::new()
    }

    fn forked(&mut self, parent: SpaceId, child: SpaceId) {
        let copy =
            self.spaces.get(&parent).map(|hooks| (child, SpaceHooks { channel: None, ..hooks.clone() }));
        self.spaces.extend(copy);
    }
}
