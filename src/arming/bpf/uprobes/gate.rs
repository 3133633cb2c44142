//! One watch's uprobes in one process, and the words that their programs go by.

use super::super::heirs::pid_namespace;
use super::probe::{Interfaces, Probe};
use super::program::{self, Setting, gate};
use crate::model::{Carrier, Census, Error, Hooked, Lifecycle, Result, Tid};
use crate::sys::bpf::SharedArray;
use crate::target::procfs;
use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The uprobes of one function.
struct Probes(Vec<Probe>);

impl Drop for Probes {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Probe::close_later);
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
    /// `None` for a function whose uprobes were refused.
    probes: BTreeMap<usize, Option<Probes>>,
    first_nth: u64,
}

fn cannot_hook(hooked: &Hooked, cause: &Error) -> Error {
    let hint =
        cause.hint().unwrap_or("name another function, or run as a plain user, who gets debug registers");
    Error::new(format!("no uprobe can be put on `{}`: {cause}", hooked.name))
        .with_kind(cause.kind())
        .with_hint(hint)
}

impl Gate {
    /// Objects are counted on from `made`.
    pub fn new(
        id: u32,
        lifecycle: Rc<Lifecycle>,
        anchor: Tid,
        made: u64,
        shared: Shared,
    ) -> std::io::Result<Self> {
        let words = SharedArray::create(8 * (gate::IS_OPEN + lifecycle.hooked.len()), 1)?;
        let gate = Self { id, lifecycle, anchor, words, shared, probes: BTreeMap::new(), first_nth: made };
        gate.word(gate::MADE).store(made, SeqCst);
        Ok(gate)
    }

    fn word(&self, index: usize) -> &AtomicU64 {
        self.words.words.word(index)
    }

    pub fn made(&self) -> u64 {
        self.word(gate::MADE).load(SeqCst)
    }

    /// How many calls of the maker it has seen, and how many objects they have made.
    pub fn totals(&self) -> (u64, u64) {
        (self.word(gate::CALLS).load(SeqCst), self.made() - self.first_nth)
    }

    pub fn take_lost(&self) -> u64 {
        self.word(gate::LOST).swap(0, SeqCst)
    }

    /// Gives up its uprobes, for [`follow`](Self::follow) to open anew on `anchor`.
    pub fn move_to(&mut self, anchor: Tid) {
        self.anchor = anchor;
        // Until they are closed their programs run, and would see each call a second time.
        for probes in std::mem::take(&mut self.probes).values_mut().flatten() {
            probes.0.clear();
        }
    }

    /// Opens the uprobes that are awaited now, and gives why some could not be.
    pub fn follow(&mut self, census: Census) -> Vec<Error> {
        for (index, span) in [(gate::LIVE, census.live), (gate::FREED, census.freed)] {
            // Whichever two values a program reads, they take in what both spans have.
            self.word(index).store(span.addr.get(), SeqCst);
            self.word(index + 1).store(span.end().get(), SeqCst);
        }
        let (lifecycle, mut refusals) = (self.lifecycle.clone(), Vec::new());
        for (function, hooked) in lifecycle.hooked.iter().enumerate().filter(|(_, it)| it.has_uprobe()) {
            let is_awaited = lifecycle.is_awaited(hooked, census);
            if is_awaited && !self.probes.contains_key(&function) {
                let probes = self.open(function, hooked).map_err(|error| refusals.push(error));
                self.probes.insert(function, probes.ok());
            }
            self.word(gate::IS_OPEN + function).store(is_awaited.into(), SeqCst);
            // While more objects can come, they would soon be opened again.
            if !is_awaited && !lifecycle.is_awaited(&lifecycle.hooked[0], census) {
                self.probes.remove(&function);
            }
        }
        refusals
    }

    fn open(&self, function: usize, hooked: &Hooked) -> Result<Probes> {
        let Shared { interfaces, ring, calls } = self.shared;
        let pid = procfs::pid_of(self.anchor).and_then(|pid| procfs::innermost_id(pid.leader()));
        let Some((pid, namespace)) = pid.zip(pid_namespace(self.anchor)) else {
            return Ok(Probes(Vec::new()));
        };
        let setting =
            Setting { ring, calls, gate: self.words.fd.as_raw_fd(), gate_id: self.id, namespace, pid };
        let mappings = procfs::mappings(self.anchor).unwrap_or_default();
        let (entrance, exits) = match &hooked.carrier {
            Carrier::Uprobes(entrance, exits) => (entrance.addr, &exits[..]),
            _ => (hooked.addr, &[][..]),
        };
        let mut probes = Probes(Vec::new());
        for exit in exits.iter().copied().map(Some).chain([None]) {
            let code = program::emit(setting, function, hooked, exit);
            match interfaces.open(&code, exit.map_or(entrance, |exit| exit.addr), self.anchor, &mappings) {
                Ok(probe) => probes.0.push(probe),
                Err(_) if procfs::is_dead(self.anchor) => break,
                Err(error) => return Err(cannot_hook(hooked, &error)),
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
