//! Writes an ELF core file of a process, whose threads the caller must all hold.
//!
//! The file has the layout of the kernel's own cores: one note segment with the registers and the mapped
//! files, and one load segment for each mapping. Pages that a debugger can read from the mapped files are
//! left out.
//!
//! The core is written under a temporary name with mode 0600, and renamed once it is whole. So it never
//! inherits the mode or the owner of an old file, and a failure leaves that file as it was.

use super::procfs::Mapping;
use super::{Inferior, Memory};
use crate::arch;
use crate::model::{AddrRange, Error, Pid, Result, Tid};
use crate::sys::core_notes::{ProcessInfo, ThreadStatus};
use crate::sys::ptrace::{FLOAT_REGISTERS, GENERAL_REGISTERS};
use nix::unistd::{AccessFlags, access};
use object::elf::{self, FileHeader64, NoteHeader64, NoteType, ProgramFlags, ProgramHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use tempfile::NamedTempFile;

const HEADER_SIZE: usize = size_of::<FileHeader64<LE>>();
const PROGRAM_HEADER_SIZE: usize = size_of::<ProgramHeader64<LE>>();
const NOTE_ALIGN: usize = 4;
const PAGE: u64 = 4096;

/// One mapping of the process, which becomes one load segment.
struct Region {
    mapping: Mapping,
    flags: ProgramFlags,
    /// How many bytes from the mapping's start go into the file. A debugger reads the rest from the mapped
    /// file.
    saved: u64,
}

/// Writes the core. A debugger takes the first of `tids` as the current thread, and `signal` as what stopped
/// it.
pub fn write_core(
    path: &Path,
    (pid, signal): (Pid, i32),
    tids: &[Tid],
    (target, memory): (&dyn Inferior, &Memory),
) -> Result<()> {
    write(path, (pid, signal), tids, (target, memory)).map_err(|error| {
        Error::new(format!("cannot write the core file {}: {error}", path.display()))
            .with_hint("choose a path on a writable disk with room for the process's memory")
            .or_limit(&error)
    })
}

fn write(
    path: &Path,
    (pid, signal): (Pid, i32),
    tids: &[Tid],
    (target, memory): (&dyn Inferior, &Memory),
) -> io::Result<()> {
    let &tid = tids.first().ok_or(io::ErrorKind::NotFound)?;
    let mut regions = regions(target.in_proc(tid).ok_or(io::ErrorKind::NotFound)?)?;
    // A replay may map copies of the files, whose names in `/proc` would mean nothing to a debugger.
    let named = target.mappings(tid).unwrap_or_default();
    for Region { mapping, .. } in regions.iter_mut().filter(|region| region.mapping.has_file()) {
        if let Some(known) = named.get(named.partition_point(|known| known.range.end() <= mapping.range.addr))
        {
            mapping.path = known.path.clone();
        }
    }
    let notes = notes(target, (pid, signal), tids, &regions).ok_or(io::ErrorKind::NotFound)?;
    let count = u16::try_from(regions.len() + 1).map_err(|_| io::Error::other("it has too many mappings"))?;
    let notes_at = (HEADER_SIZE + PROGRAM_HEADER_SIZE * usize::from(count)) as u64;
    let mut segments = vec![segment(notes_at, notes.len() as u64, None)];

    let temporary = temporary_beside(path)?;
    let file = temporary.as_file();
    let mut offset = (notes_at + notes.len() as u64).next_multiple_of(PAGE);
    for region in &regions {
        segments.push(segment(offset, region.saved, Some(region)));
        copy(memory, AddrRange { addr: region.mapping.range.addr, len: region.saved }, file, offset)?;
        offset += region.saved;
    }
    file.write_all_at(&[bytes_of(&file_header(count)), bytes_of_slice(&segments), &notes].concat(), 0)?;
    file.set_len(offset)?;
    temporary.persist(path)?;
    Ok(())
}

/// Makes the file that will be renamed to `path`, if what is at `path` now may be replaced.
pub fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    match path.symlink_metadata() {
        // The path may be in a folder that others can write.
        Ok(old) if old.is_symlink() => return Err(io::Error::other("it is a symbolic link")),
        Ok(old) if !old.is_file() => return Err(io::Error::other("it is not a regular file")),
        // A rename would ignore that the file is read-only.
        Ok(_) => access(path, AccessFlags::W_OK)?,
        Err(_) => {}
    }
    let path = std::path::absolute(path)?;
    let folder = path.parent().unwrap_or(&path);
    tempfile::Builder::new().prefix("tripline-").suffix(".partial").tempfile_in(folder)
}

fn file_header(segments: u16) -> FileHeader64<LE> {
    FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_CORE),
        e_machine: U16::new(LE, elf::Machine(arch::ELF_MACHINE)),
        e_version: U32::new(LE, elf::EV_CURRENT.0.into()),
        e_entry: U64::default(),
        e_phoff: U64::new(LE, HEADER_SIZE as u64),
        e_shoff: U64::default(),
        e_flags: U32::default(),
        e_ehsize: U16::new(LE, HEADER_SIZE as u16),
        e_phentsize: U16::new(LE, PROGRAM_HEADER_SIZE as u16),
        e_phnum: U16::new(LE, segments),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    }
}

/// A program header for the bytes `offset..offset + len` of the file. A load segment has a `region`.
fn segment(offset: u64, len: u64, region: Option<&Region>) -> ProgramHeader64<LE> {
    let (kind, flags, range, align) = match region {
        Some(region) => (elf::PT_LOAD, region.flags, region.mapping.range, PAGE),
        None => (elf::PT_NOTE, ProgramFlags::default(), AddrRange::default(), NOTE_ALIGN as u64),
    };
    ProgramHeader64 {
        p_type: U32::new(LE, kind),
        p_flags: U32::new(LE, flags),
        p_offset: U64::new(LE, offset),
        p_vaddr: U64::new(LE, range.addr.get()),
        p_paddr: U64::default(),
        p_filesz: U64::new(LE, len),
        p_memsz: U64::new(LE, range.len),
        p_align: U64::new(LE, align),
    }
}

/// Copies `range` into the file at `offset`, and leaves holes for what is zero or unreadable.
fn copy(memory: &Memory, range: AddrRange, file: &File, offset: u64) -> io::Result<()> {
    const STEP: u64 = 256 * PAGE;
    for done in (0..range.len).step_by(STEP as usize) {
        let part = AddrRange { addr: range.addr + done, len: STEP.min(range.len - done) };
        match memory.vector(part) {
            Some(bytes) if bytes.iter().any(|&byte| byte != 0) => file.write_all_at(&bytes, offset + done)?,
            None if part.len > PAGE => {
                for page in (0..part.len).step_by(PAGE as usize) {
                    let one_page = AddrRange { addr: part.addr + page, len: PAGE };
                    copy(memory, one_page, file, offset + done + page)?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// Decides from `smaps` how much of each mapping is saved. A mapping with pages of its own is saved whole.
/// One that is marked `MADV_DONTDUMP` (`dd`), or is a device's memory (`io`), is left out.
fn regions(tid: Tid) -> io::Result<Vec<Region>> {
    let mut regions: Vec<Region> = Vec::new();
    for line in fs::read(format!("/proc/{tid}/smaps"))?.split(|&byte| byte == b'\n') {
        let text = String::from_utf8_lossy(line);
        let fields: Vec<&str> = text.split_whitespace().collect();
        match (Mapping::parse(line), regions.last_mut(), &fields[..]) {
            (Some(mapping), _, [_, permissions, ..]) => {
                let flag =
                    |letter, flag| if permissions.contains(letter) { flag } else { ProgramFlags::default() };
                let flags = flag('r', elf::PF_R) | flag('w', elf::PF_W) | flag('x', elf::PF_X);
                // Shared memory and a deleted file are nowhere else for a debugger to read.
                let is_nameless = mapping.shared && !mapping.path.is_file();
                let whole = (permissions.contains('w') || is_nameless) && mapping.has_file()
                    || mapping.is_named("[vdso]");
                // A file's first page has its build ID.
                let first_page = if mapping.has_file() && mapping.offset == 0 { PAGE } else { 0 };
                let saved = if whole { mapping.range.len } else { first_page };
                regions.push(Region { mapping, flags, saved });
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

fn notes(
    target: &dyn Inferior,
    (pid, signal): (Pid, i32),
    tids: &[Tid],
    regions: &[Region],
) -> Option<Vec<u8>> {
    let mut notes = Vec::new();
    let mut add = |kind, body: &[u8]| notes.extend(note(kind, body));
    let (program, name) = (target.program(tids[0])?, target.comm(pid.leader()).unwrap_or_default());
    add(elf::NT_PRPSINFO, bytes_of(&ProcessInfo::new(pid.0, &name.text(), &program.command_line)));
    for &tid in tids {
        let words = |set| target.threads_ref().register_set(tid, set);
        let Some(general) = words(GENERAL_REGISTERS).and_then(|words| arch::GeneralSet::try_from(words).ok())
        else {
            continue;
        };
        let signal = if tid == tids[0] { signal } else { 0 };
        add(elf::NT_PRSTATUS, bytes_of(&ThreadStatus::new(tid.0, signal, general)));
        for &set in [FLOAT_REGISTERS].iter().chain(arch::FURTHER_REGISTER_SETS) {
            words(set).inspect(|words| add(NoteType(set), bytes_of_slice(words)));
        }
    }
    add(elf::NT_AUXV, bytes_of_slice(&program.auxiliary));
    add(elf::NT_FILE, &file_table(regions));
    Some(notes)
}

fn note(kind: NoteType, body: &[u8]) -> Vec<u8> {
    let is_linux = arch::FURTHER_REGISTER_SETS.contains(&kind.0);
    let name = [if is_linux { elf::ELF_NOTE_LINUX } else { elf::ELF_NOTE_CORE }, b"\0"].concat();
    let header = NoteHeader64 {
        n_namesz: U32::new(LE, name.len() as u32),
        n_descsz: U32::new(LE, body.len() as u32),
        n_type: U32::new(LE, kind),
    };
    let mut note = Vec::new();
    for part in [bytes_of(&header), &name, body] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(NOTE_ALIGN), 0);
    }
    note
}

/// The body of the `NT_FILE` note: a count and the page size, then where each file is mapped, then their
/// paths.
fn file_table(regions: &[Region]) -> Vec<u8> {
    let files: Vec<&Mapping> =
        regions.iter().map(|region| &region.mapping).filter(|mapping| mapping.has_file()).collect();
    let mut words = vec![files.len() as u64, PAGE];
    words.extend(
        files.iter().flat_map(|file| [file.range.addr.get(), file.range.end().get(), file.offset / PAGE]),
    );
    let paths = files.iter().flat_map(|file| file.path.as_os_str().as_bytes().iter().chain(&[0]));
    bytes_of_slice(&words).iter().chain(paths).copied().collect()
}
