//! One watch's uprobes in one process, and the words that their programs go by.

use super::super::heirs::pid_namespace;
use super::super::support::refusal;
use super::program::{self, Setting, gate};
use crate::model::{Addr, Carrier, Census, Error, Hooked, Lifecycle, Result, Tid};
use crate::sys::bpf::{self, ProgramKind, SharedArray};
use crate::sys::perf::PerfEvent;
use crate::target::procfs::{self, Mapping};
use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// The uprobes of one function, each with the link to its program.
struct Probes(Vec<(OwnedFd, PerfEvent)>);

impl Drop for Probes {
    /// Closing a uprobe waits for every CPU several times, and no thread of the target should.
    fn drop(&mut self) {
        for probe in self.0.drain(..) {
            // Without a thread, it is closed here.
            let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(probe));
        }
    }
}

/// What all gates share.
#[derive(Clone, Copy)]
pub struct Shared {
    pub event_kind: u32,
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

fn cannot_hook(hooked: &Hooked, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("no uprobe can be put on `{}`: {cause}", hooked.name))
        .with_hint("name another function, or run tripline as a plain user, who gets debug registers")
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

    /// How many calls of the maker it has seen return, and how many of them with an object.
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
        for (function, hooked) in
            lifecycle.hooked.iter().enumerate().filter(|(_, it)| it.carrier != Carrier::Register)
        {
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
        let Shared { event_kind, ring, calls } = self.shared;
        let pid = procfs::pid_of(self.anchor).and_then(|pid| procfs::innermost_id(pid.leader()));
        let Some((pid, namespace)) = pid.zip(pid_namespace(self.anchor)) else {
            return Ok(Probes(Vec::new()));
        };
        let setting =
            Setting { ring, calls, gate: self.words.fd.as_raw_fd(), gate_id: self.id, namespace, pid };
        let mappings = procfs::mappings(self.anchor).map_err(|error| cannot_hook(hooked, error))?;
        let exits = if let Carrier::Uprobes(exits) = &hooked.carrier { &exits[..] } else { &[] };
        let mut probes = Probes(Vec::new());
        for exit in exits.iter().copied().map(Some).chain([None]) {
            let code = program::emit(setting, function, hooked, exit);
            let program =
                bpf::load_program(ProgramKind::Kprobe, &code).map_err(|(errno, log)| refusal(errno, &log))?;
            let (path, offset) = self
                .locate(&mappings, exit.map_or(hooked.addr, |exit| exit.addr))
                .ok_or_else(|| cannot_hook(hooked, "it lies in no file"))?;
            let opened = PerfEvent::open_uprobe(event_kind, &path, offset, self.anchor.0)
                .and_then(|event| Ok((bpf::attach(program.as_fd(), event.as_fd(), 0)?, event)));
            match opened {
                Ok(probe) => probes.0.push(probe),
                Err(_) if procfs::is_dead(self.anchor) => break,
                Err(errno) => return Err(cannot_hook(hooked, errno.desc()).or_limit(&errno.into())),
            }
        }
        Ok(probes)
    }

    /// The very file that is mapped at `addr`, even if it was deleted or lies in a container, and the offset in it.
    fn locate(&self, mappings: &[Mapping], addr: Addr) -> Option<(CString, u64)> {
        let Mapping { range, offset, .. } =
            mappings.iter().find(|it| it.range.contains(addr) && it.has_file())?;
        let path = format!("/proc/{}/map_files/{:x}-{:x}", self.anchor, range.addr, range.end());
        Some((CString::new(path).ok()?, offset + (addr - range.addr)))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        for function in 0..self.lifecycle.hooked.len() {
            self.word(gate::IS_OPEN + function).store(0, SeqCst);
        }
    }
}
