//! Opens one uprobe with its program: by a BPF link where the kernel has working ones, and otherwise by a perf event.
//!
//! A uprobe is set on a file and an offset, so the code in memory must be as it is in its file. Noticing that a
//! uprobe has been lost afterwards is left to the caller.

use crate::arch::{self, UPROBE_BREAKPOINT};
use crate::arming::bpf::program::trivial;
use crate::arming::bpf::support::refusal;
use crate::model::{Addr, AddrRange, Error, Result, Tid};
use crate::sys::bpf::{self, ProgramKind};
use crate::sys::perf::PerfEvent;
use crate::target::Memory;
use crate::target::procfs::{self, Mapping};
use nix::errno::Errno;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

/// The ways to open a uprobe that this kernel has.
#[derive(Clone, Copy)]
pub struct Interfaces {
    event_kind: u32,
    /// Links are preferred, since they close in parallel. Closing an event keeps all others from being opened or
    /// closed.
    has_links: bool,
}

/// Whether uprobe links work. The first kernels with links ran a process's program only in its first thread. The fix
/// also made the kernel refuse a negative pid before it looks at the path, which is what this tests.
fn has_working_links() -> bool {
    bpf::load_program(ProgramKind::Uprobe, &trivial()).is_ok_and(|program| {
        let refusal = |pid| bpf::link_uprobe(program.as_fd(), c"/", 0, pid).err();
        (refusal(0), refusal(-1)) == (Some(Errno::EBADF), Some(Errno::EINVAL))
    })
}

pub struct Uprobe {
    addr: Addr,
    _link: OwnedFd,
    _event: Option<PerfEvent>,
}

/// Whether the process still has the instruction that the file at `path` has at `offset`, with or without
/// another uprobe on it. The kernel runs the file's instruction, and so would undo a patch.
fn is_as_in_file(path: &str, offset: u64, addr: Addr, memory: &Memory) -> Option<bool> {
    let mut bytes = [0; 16];
    let len = File::open(path).and_then(|file| file.read_at(&mut bytes, offset)).ok()?;
    let in_file = &bytes[..arch::operations(&bytes[..len], addr).next()?.len.into()];
    let live = memory.vector(AddrRange { addr, len: in_file.len() as u64 })?;
    Some(in_file.ends_with(live.strip_prefix(UPROBE_BREAKPOINT).unwrap_or(&live)))
}

impl Uprobe {
    /// Whether the process has other code than the breakpoint instruction there. Code that is unmapped, or
    /// whose process has ended, cannot run unseen.
    pub fn is_missing_from(&self, memory: &Memory) -> bool {
        let mut live = [0; UPROBE_BREAKPOINT.len()];
        memory.read(self.addr, &mut live) && live != UPROBE_BREAKPOINT
    }

    /// Closes the uprobe on another thread. Closing waits for every CPU several times, and the target should not.
    pub fn close_later(self) {
        // Without a thread, it is closed here.
        let _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || drop(self));
    }
}

impl Interfaces {
    pub fn find() -> Option<Self> {
        Some(Self { event_kind: procfs::event_kind("uprobe")?, has_links: has_working_links() })
    }

    /// Runs `code` at `addr` in the process of `anchor`, which has these mappings.
    pub fn open(
        self,
        code: &[u64],
        addr: Addr,
        (anchor, memory): (Tid, &Memory),
        mappings: &[Mapping],
    ) -> Result<Uprobe> {
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(addr) && mapping.has_file());
        let Mapping { range, offset, writable, .. } =
            mapping.ok_or_else(|| Error::new("it lies in no file"))?;
        // A breakpoint may be there already, for another process or watch. A program that is about to patch
        // its code must not meet more of them.
        if *writable {
            return Err(Error::new("its code is writable"));
        }
        // This is the very file that is mapped, even if it was deleted or lies in a container.
        let path = format!("/proc/{anchor}/map_files/{:x}-{:x}", range.addr, range.end());
        let offset = offset + (addr - range.addr);
        if is_as_in_file(&path, offset, addr, memory) != Some(true) {
            return Err(Error::new("its code is not as in its file"));
        }
        let path = CString::new(path).unwrap_or_default();
        let is_linked = self.has_links && procfs::pid_of(anchor).is_some_and(|pid| pid.leader() == anchor);
        let kind = if is_linked { ProgramKind::Uprobe } else { ProgramKind::Kprobe };
        let program = bpf::load_program(kind, code).map_err(|(errno, log)| refusal(errno, &log))?;
        let open = || {
            if is_linked {
                let link = bpf::link_uprobe(program.as_fd(), &path, offset, anchor.0)?;
                return Ok(Uprobe { addr, _link: link, _event: None });
            }
            let event = PerfEvent::open_uprobe(self.event_kind, &path, offset, anchor.0)?;
            Ok(Uprobe { addr, _link: bpf::attach(program.as_fd(), event.as_fd(), 0)?, _event: Some(event) })
        };
        open().map_err(|errno: Errno| Error::new(errno.desc()))
    }
}
