//! A *gate* is one watch's uprobes in one process, with the shared words that turn their programs on and off.
//!
//! A gate trusts a uprobe only while its breakpoint instruction is seen in the process's memory. The kernel
//! reports success where it has put none: in code that is writable, shared or in huge pages. The program can
//! also take one away later, by patching its code or by dropping the page. The gate then gives that function
//! up, and tells its caller, who has debug registers take over.

use super::program::{self, Setting, gate};
use super::uprobe::{Interfaces, Uprobe};
use crate::arming::bpf::inherited::pid_namespace;
use crate::model::{Carrier, Census, Error, HookRole, Hooked, Lifecycle, Result, Tid};
use crate::sys::bpf::SharedArray;
use crate::target::{Memory, procfs};
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The uprobes of one function.
struct FunctionUprobes(Vec<Uprobe>);

impl Drop for FunctionUprobes {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Uprobe::close_later);
    }
}

/// What all gates share.
#[derive(Clone, Copy)]
pub struct Shared {
    pub interfaces: Interfaces,
    pub ring: i32,
    pub calls: i32,
}

pub struct Gate {
    pub id: u32,
    pub lifecycle: Rc<Lifecycle>,
    /// The kernel knows the process by this thread, and takes its uprobes out when that has ended.
    pub anchor: Tid,
    words: SharedArray,
    shared: Shared,
    memory: Memory,
    /// The uprobes of each function, by its index in the lifecycle. `None` marks a function that has been given up.
    probes: BTreeMap<usize, Option<FunctionUprobes>>,
    /// The number of objects that had been made before this gate was opened.
    first_nth: u64,
    given_up: Vec<GivenUp>,
}

/// A function that cannot be hooked with uprobes in this process.
pub struct GivenUp {
    /// Its index in the lifecycle.
    pub function: usize,
    /// True if its uprobes had been in place, so that calls may have gone unseen since they were lost.
    pub was_trusted: bool,
}

impl Gate {
    /// Objects are counted on from `made`.
    pub fn new(
        id: u32,
        lifecycle: Rc<Lifecycle>,
        (anchor, memory): (Tid, Memory),
        made: u64,
        shared: Shared,
    ) -> std::io::Result<Self> {
        let words = SharedArray::create(8 * (gate::IS_OPEN + lifecycle.hooked.len()), 1)?;
        let (probes, given_up) = Default::default();
        let gate = Self { id, lifecycle, anchor, words, shared, memory, probes, first_nth: made, given_up };
        gate.word(gate::MADE).store(made, SeqCst);
        Ok(gate)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.words.words.word(index)
    }

    pub fn made(&self) -> u64 {
        self.word(gate::MADE).load(SeqCst)
    }

    /// How many calls of the function that makes objects the gate has seen, and how many objects they have made.
    pub fn totals(&self) -> (u64, u64) {
        (self.word(gate::CALLS).load(SeqCst), self.made() - self.first_nth)
    }

    pub fn take_traps(&self) -> u64 {
        self.word(gate::TRAPS).swap(0, SeqCst)
    }

    pub fn take_lost(&self) -> u64 {
        self.word(gate::LOST).swap(0, SeqCst)
    }

    /// Closes the uprobes, for [`follow`](Self::follow) to open anew on `anchor`.
    pub fn move_to(&mut self, anchor: Tid) {
        self.anchor = anchor;
        // Until they are closed their programs run, and would see each call a second time.
        self.probes.values_mut().flatten().for_each(|probes| probes.0.clear());
        self.probes.retain(|_, probes| probes.is_none());
    }

    pub fn take_given_up(&mut self) -> Vec<GivenUp> {
        std::mem::take(&mut self.given_up)
    }

    /// Opens the uprobes that are awaited now, except those of the functions that `is_unprobed` names.
    pub fn follow(&mut self, census: Census, is_unprobed: &dyn Fn(usize) -> bool) {
        for (index, span) in [(gate::LIVE, census.live), (gate::FREED, census.freed)] {
            // Whichever two values a program reads, they take in what both spans have.
            self.word(index).store(span.addr.get(), SeqCst);
            self.word(index + 1).store(span.end().get(), SeqCst);
        }
        // This runs for each object. The allocating functions are many, and are left to the periodic check.
        self.check(|hooked| hooked.role != HookRole::Allocates);
        let lifecycle = self.lifecycle.clone();
        for (function, hooked) in lifecycle.hooked.iter().enumerate() {
            if !hooked.has_uprobe() || is_unprobed(function) {
                continue;
            }
            let is_awaited = lifecycle.is_awaited(hooked, census);
            if is_awaited && !self.probes.contains_key(&function) {
                match self.open(function, hooked) {
                    Ok(probes) => drop(self.probes.insert(function, Some(probes))),
                    Err(error) => {
                        log::debug!("no uprobe can be put on {}: {error}", hooked.name);
                        self.give_up(function, false);
                    }
                }
            }
            let is_probed = matches!(self.probes.get(&function), Some(Some(_)));
            self.word(gate::IS_OPEN + function).store((is_awaited && is_probed).into(), SeqCst);
            // While more objects can come, they would soon be opened again.
            if is_probed && !is_awaited && !lifecycle.is_awaited(&lifecycle.hooked[0], census) {
                self.probes.remove(&function);
            }
        }
    }

    /// Gives up each function that `is_meant` and that has lost a breakpoint instruction.
    pub fn check(&mut self, is_meant: impl Fn(&Hooked) -> bool) {
        let mut lost = Vec::new();
        for (&function, probes) in &self.probes {
            let mut probes = probes.iter().flat_map(|probes| &probes.0);
            if is_meant(&self.lifecycle.hooked[function])
                && probes.any(|probe| probe.is_missing_from(&self.memory))
            {
                lost.push(function);
            }
        }
        for function in lost {
            self.give_up(function, self.word(gate::IS_OPEN + function).load(SeqCst) != 0);
        }
    }

    /// Gives up the function `failed`. Objects are counted in one place, so all copies of the function that makes
    /// them are given up together.
    fn give_up(&mut self, failed: usize, was_trusted: bool) {
        let lifecycle = self.lifecycle.clone();
        let is_maker = |function: usize| lifecycle.hooked[function].role == HookRole::Makes;
        for function in 0..lifecycle.hooked.len() {
            if function == failed || is_maker(function) && is_maker(failed) {
                self.word(gate::IS_OPEN + function).store(0, SeqCst);
                self.probes.insert(function, None);
                self.given_up.push(GivenUp { function, was_trusted: was_trusted && function == failed });
            }
        }
    }

    fn open(&self, function: usize, hooked: &Hooked) -> Result<FunctionUprobes> {
        let Shared { interfaces, ring, calls } = self.shared;
        let pid = procfs::pid_of(self.anchor).and_then(|pid| procfs::innermost_id(pid.leader()));
        let Some((pid, namespace)) = pid.zip(pid_namespace(self.anchor)) else {
            return Ok(FunctionUprobes(Vec::new()));
        };
        let setting =
            Setting { ring, calls, gate: self.words.fd.as_raw_fd(), gate_id: self.id, namespace, pid };
        let mappings = procfs::mappings(self.anchor).unwrap_or_default();
        let (entrance, exits) = match &hooked.carrier {
            Carrier::Uprobes(entrance, exits) => (entrance.addr, &exits[..]),
            _ => (hooked.addr, &[][..]),
        };
        let mut probes = FunctionUprobes(Vec::new());
        for exit in exits.iter().copied().map(Some).chain([None]) {
            let code = program::emit(setting, function, hooked, exit);
            let addr = exit.map_or(entrance, |exit| exit.addr);
            match interfaces.open(&code, addr, (self.anchor, &self.memory), &mappings) {
                Ok(probe) if probe.is_missing_from(&self.memory) => {
                    probe.close_later();
                    return Err(Error::new("the kernel has put no breakpoint in its code"));
                }
                Ok(probe) => probes.0.push(probe),
                Err(_) if procfs::is_dead(self.anchor) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(probes)
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        for function in 0..self.lifecycle.hooked.len() {
            self.word(gate::IS_OPEN + function).store(0, SeqCst);
        }
    }
}
