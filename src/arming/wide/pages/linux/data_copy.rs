//! Makes a program's initialized data protectable, by replacing its pages with an equivalent copy.
//!
//! userfaultfd cannot write-protect a private mapping of an ordinary file, but it can protect one of a memfd.
//! The memfd holds the file's own bytes, so `MADV_DONTNEED` gives the same data as before, and the copy needs
//! no tripline to behave like the original. It stays after tripline has gone.
//!
//! A copy is made only where the program cannot tell: no page may be pinned, and the new mapping must be seen
//! to have the same attributes as the old. Otherwise the error says why, and the caller falls back to `scan`.

use super::setup::remotely;
use crate::model::{Addr, AddrRange, Error, Pid, Result, SpaceId, Tid};
use crate::sys::{copy_descriptor, page_size};
use crate::target::procfs::{self, Mapping};
use crate::target::{Memory, Remote, Tasks};
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const READ_WRITE: u64 = (libc::PROT_READ | libc::PROT_WRITE) as u64;

/// The flags of `smaps` that `madvise` sets, with the advice that sets each.
const ADVICE: [(&str, i32); 7] = [
    ("dd", libc::MADV_DONTDUMP),
    ("dc", libc::MADV_DONTFORK),
    ("hg", libc::MADV_HUGEPAGE),
    ("nh", libc::MADV_NOHUGEPAGE),
    ("sr", libc::MADV_SEQUENTIAL),
    ("rr", libc::MADV_RANDOM),
    ("mg", libc::MADV_MERGEABLE),
];
/// Flags that are only the kernel's bookkeeping: accounted, soft-dirty, may be made executable, and
/// the file may not be written.
const BOOKKEEPING: [&str; 4] = ["ac", "sd", "me", "dw"];

fn refusal(why: impl std::fmt::Display) -> Error {
    Error::new(format!("its page has initialized data, which must be copied to be protected, and {why}"))
        .with_hint("watch a part that fits the registers, or launch the program under tripline")
}

/// Puts a copy in the place of `pages`, which lie in `mapping`, a private mapping of a loaded file. The
/// space's threads are left held.
pub fn replace_with_copy(
    space: SpaceId,
    mapping: &Mapping,
    pages: AddrRange,
    can_protect_memfd: bool,
    tasks: &mut Tasks,
) -> Result<()> {
    if !can_protect_memfd {
        return Err(refusal("this kernel cannot protect such a copy").with_hint("use Linux 5.19 or later"));
    }
    let threads = tasks.threads_of(space);
    // A thread that stays inside a syscall may have the pages pinned, as a direct read does.
    let held: Vec<Tid> = threads.iter().copied().filter(|&tid| tasks.threads().hold(tid)).collect();
    if let Some(busy) = threads.iter().find(|&&tid| !held.contains(&tid) && !procfs::is_dead(tid)) {
        return Err(refusal(format_args!("thread {busy} cannot be stopped for that")));
    }
    let tid = held.into_iter().find(|&tid| !procfs::is_dead(tid)).ok_or_else(|| refusal("it has ended"))?;
    let contents = tasks.space(space);
    // A program that has yet to start has pinned nothing.
    if contents.loader().ready
        && let Some(holder) = procfs::may_have_pinned_pages(tid)
    {
        let holder = holder.escape_debug();
        return Err(refusal(format_args!(
            "the kernel may write the original directly: the process has {holder}"
        )));
    }
    let image = contents.mappings().holding(mapping.range.addr).map(|loaded| loaded.image.clone());
    let file =
        image.as_ref().and_then(|image| image.elf.as_ref()).ok_or_else(|| refusal("its file is not open"))?;
    let offset = mapping.offset + (pages.addr - mapping.range.addr);
    let from_offset = file.bytes().get(offset as usize..).unwrap_or_default();
    let original = &from_offset[..from_offset.len().min(pages.len as usize)];
    remotely(space, tasks, |remote, pid, memory| {
        let copy = AddrRange { addr: map_memfd(remote, pid, original, pages.len)?, len: pages.len };
        let placed = make_alike(remote, tid, (pages, copy), memory).and_then(|()| {
            // One syscall puts the copy in place, so the program never finds its data missing.
            let flags = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
            Ok(remote
                .syscall(libc::SYS_mremap, &[copy.addr.get(), copy.len, copy.len, flags, pages.addr.get()])?)
        });
        placed.inspect_err(|_| _ = remote.syscall(libc::SYS_munmap, &[copy.addr.get(), copy.len]))
    })?;
    tasks.note_copy(space, Mapping { range: pages, offset, ..mapping.clone() });
    Ok(())
}

/// Has the process map `len` bytes of a new memfd that begins with `contents`, and returns their address. The
/// process keeps no descriptor.
fn map_memfd(remote: &mut Remote, pid: Pid, contents: &[u8], len: u64) -> io::Result<Addr> {
    let descriptor = remote.with_scratch_page(|remote, name| {
        remote.write(name, Mapping::COPY_NAME.as_bytes())?;
        Ok(remote.syscall(libc::SYS_memfd_create, &[name.get(), libc::MFD_CLOEXEC.into()])?)
    })?;
    let mut fill_and_map = || {
        let file = File::from(copy_descriptor(pid.0, descriptor as i32)?);
        file.set_len(len)?;
        file.write_all_at(contents, 0)?;
        let arguments = [0, len, READ_WRITE, libc::MAP_PRIVATE as u64, descriptor, 0];
        Ok(Addr::new(remote.syscall(libc::SYS_mmap, &arguments)?))
    };
    let mapped = fill_and_map();
    remote.syscall(libc::SYS_close, &[descriptor])?;
    mapped
}

/// Gives `copy` the present bytes and the attributes of `pages`, and checks that no attribute differs.
fn make_alike(
    remote: &mut Remote,
    tid: Tid,
    (pages, copy): (AddrRange, AddrRange),
    memory: &Memory,
) -> io::Result<()> {
    let chunk_len = 256 * page_size() as u64;
    for offset in (0..pages.len).step_by(chunk_len as usize) {
        let chunk = AddrRange { addr: pages.addr + offset, len: chunk_len.min(pages.len - offset) };
        remote.write(copy.addr + offset, &memory.vector(chunk).ok_or(nix::Error::EFAULT)?)?;
    }
    let attributes_at = |addr| -> io::Result<BTreeSet<String>> {
        let mut attributes = procfs::mapping_attributes(tid, addr)?;
        attributes.retain(|flag| !BOOKKEEPING.contains(&flag.as_str()));
        Ok(attributes)
    };
    let wanted = attributes_at(pages.addr)?;
    let mut apply = |number, value: u64| remote.syscall(number, &[copy.addr.get(), copy.len, value]);
    for (_, advice) in ADVICE.iter().filter(|(flag, _)| wanted.contains(*flag)) {
        apply(libc::SYS_madvise, *advice as u64)?;
    }
    if wanted.contains("lo") {
        apply(libc::SYS_mlock2, if wanted.contains("lf") { libc::MLOCK_ONFAULT.into() } else { 0 })?;
    }
    if !wanted.contains("wr") {
        apply(libc::SYS_mprotect, if wanted.contains("rd") { libc::PROT_READ as u64 } else { 0 })?;
    }
    match wanted.symmetric_difference(&attributes_at(copy.addr)?).next() {
        Some(flag) => {
            Err(io::Error::other(format!("a copy of its data would differ in the attribute `{flag}`")))
        }
        None => Ok(()),
    }
}
