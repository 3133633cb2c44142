//! Writes an ELF core file of a process whose threads are all held.

use super::procfs::{self, Mapping};
use super::{Memory, thread};
use crate::arch;
use crate::model::{AddrRange, Error, Pid, Result, Tid};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

const NOTE_STATUS: u32 = 1;
const NOTE_FLOATS: u32 = 2;
const NOTE_PROCESS: u32 = 3;
const NOTE_AUXILIARY: u32 = 6;
const NOTE_FILES: u32 = 0x4649_4c45;
const HEADER_SIZE: u64 = 64;
const PROGRAM_HEADER_SIZE: u64 = 56;
const PAGE: u64 = 4096;

struct Region {
    mapping: Mapping,
    flags: u32,
    /// How much of it goes into the file; a debugger reads the rest from the mapped files.
    saved: u64,
}

/// A debugger takes the first of `tids` as the current thread.
pub fn write_core(path: &Path, pid: Pid, tids: &[Tid], memory: &Memory) -> Result<()> {
    write(path, pid, tids, memory).map_err(|error| {
        Error::new(format!("cannot write the core file {}: {error}", path.display()))
            .with_hint("choose a path on a writable disk with room for the process's memory")
    })
}

fn write(path: &Path, pid: Pid, tids: &[Tid], memory: &Memory) -> io::Result<()> {
    let &tid = tids.first().ok_or(io::ErrorKind::NotFound)?;
    let regions = regions(tid)?;
    let notes = notes(pid, tids, &regions)?;
    let count = u16::try_from(regions.len() + 1).map_err(|_| io::Error::other("it has too many mappings"))?;
    let mut head = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    head.extend([libc::ET_CORE, arch::ELF_MACHINE, 1, 0].iter().flat_map(|half| half.to_le_bytes()));
    head.extend(bytes_of(&[0, HEADER_SIZE, 0]));
    let sizes = [0, 0, HEADER_SIZE as u16, PROGRAM_HEADER_SIZE as u16, count, 0, 0, 0];
    head.extend(sizes.iter().flat_map(|half| half.to_le_bytes()));
    let notes_at = HEADER_SIZE + PROGRAM_HEADER_SIZE * u64::from(count);
    head.extend(bytes_of(&[libc::PT_NOTE.into(), notes_at, 0, 0, notes.len() as u64, 0, 4]));

    // It holds the target's secrets, and the path may be in a folder that others can write.
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(path)?;
    let mut offset = (notes_at + notes.len() as u64).next_multiple_of(PAGE);
    for Region { mapping, flags, saved } in &regions {
        let kind = u64::from(libc::PT_LOAD) | u64::from(*flags) << 32;
        head.extend(bytes_of(&[kind, offset, mapping.range.addr.get(), 0, *saved, mapping.range.len, PAGE]));
        copy(memory, AddrRange { addr: mapping.range.addr, len: *saved }, &file, offset)?;
        offset += saved;
    }
    file.write_all_at(&[head, notes].concat(), 0)?;
    file.set_len(offset)
}

/// Leaves holes for what is zero or unreadable.
fn copy(memory: &Memory, range: AddrRange, file: &File, offset: u64) -> io::Result<()> {
    const STEP: u64 = 256 * PAGE;
    for done in (0..range.len).step_by(STEP as usize) {
        let part = AddrRange { addr: range.addr + done, len: STEP.min(range.len - done) };
        match memory.vector(part) {
            Some(bytes) if bytes.iter().any(|&byte| byte != 0) => file.write_all_at(&bytes, offset + done)?,
            None if part.len > PAGE => {
                for page in (0..part.len).step_by(PAGE as usize) {
                    copy(
                        memory,
                        AddrRange { addr: part.addr + page, len: PAGE },
                        file,
                        offset + done + page,
                    )?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn regions(tid: Tid) -> io::Result<Vec<Region>> {
    let mut regions: Vec<Region> = Vec::new();
    for line in fs::read(format!("/proc/{tid}/smaps"))?.split(|&byte| byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        let fields: Vec<&str> = text.split_whitespace().collect();
        match (Mapping::parse(line), regions.last_mut(), &fields[..]) {
            (Some(mapping), _, [_, permissions, ..]) => {
                let flag = |letter, flag| if permissions.contains(letter) { flag } else { 0 };
                let flags = flag('r', libc::PF_R) | flag('w', libc::PF_W) | flag('x', libc::PF_X);
                let whole =
                    permissions.contains('w') && mapping.has_file() || mapping.path == Path::new("[vdso]");
                // A file's first page has its build ID.
                let first_page = if mapping.has_file() && mapping.offset == 0 { PAGE } else { 0 };
                regions.push(Region {
                    flags,
                    saved: if whole { mapping.range.len } else { first_page },
                    mapping,
                });
            }
            (_, Some(last), ["Anonymous:" | "Swap:", size, ..]) if *size != "0" => {
                last.saved = last.mapping.range.len
            }
            (_, Some(last), ["VmFlags:", flags @ ..]) if flags.contains(&"dd") || flags.contains(&"io") => {
                last.saved = 0
            }
            _ => {}
        }
    }
    Ok(regions)
}

fn notes(pid: Pid, tids: &[Tid], regions: &[Region]) -> io::Result<Vec<u8>> {
    let mut notes = Vec::new();
    let mut add = |kind: u32, body: &[u8]| {
        notes.extend([5, body.len() as u32, kind].iter().flat_map(|word| word.to_le_bytes()));
        notes.extend(b"CORE\0\0\0\0".iter().chain(body));
        notes.resize(notes.len().next_multiple_of(4), 0);
    };
    let mut process = [0; 136];
    process[24..28].copy_from_slice(&pid.0.to_le_bytes());
    for (to, from) in process[40..55].iter_mut().zip(procfs::comm(pid.leader()).bytes()) {
        *to = from;
    }
    let arguments = fs::read(format!("/proc/{}/cmdline", tids[0]))?;
    for (to, from) in process[56..135].iter_mut().zip(arguments) {
        *to = if from == 0 { b' ' } else { from };
    }
    add(NOTE_PROCESS, &process);
    for &tid in tids {
        let Some(general) = thread::general_words(tid) else { continue };
        // `struct elf_prstatus`: the signal at 12, the thread at 32, and the registers at 112.
        let mut status = [0; 14];
        (status[1], status[4]) =
            (if tid == tids[0] { (libc::SIGTRAP as u64) << 32 } else { 0 }, tid.0 as u64);
        add(NOTE_STATUS, &bytes_of(&[&status[..], &general, &[1]].concat()));
        if let Some(words) = thread::float_words(tid) {
            add(NOTE_FLOATS, &bytes_of(&words));
        }
    }
    add(NOTE_AUXILIARY, &fs::read(format!("/proc/{}/auxv", tids[0]))?);
    let files: Vec<&Mapping> =
        regions.iter().map(|region| &region.mapping).filter(|m| m.has_file()).collect();
    let mut table = bytes_of(&[files.len() as u64, PAGE]);
    table.extend(
        files
            .iter()
            .flat_map(|file| bytes_of(&[file.range.addr.get(), file.range.end().get(), file.offset / PAGE])),
    );
    table.extend(files.iter().flat_map(|file| file.path.as_os_str().as_bytes().iter().chain(&[0])));
    add(NOTE_FILES, &table);
    Ok(notes)
}
