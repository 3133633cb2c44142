//! Reads one little-endian ELF file, of any architecture: its segments, sections, symbols and relocations.
//!
//! The `object` crate does the parsing. An [`Elf`] keeps the bytes and a few facts from the headers, and
//! parses the section table again for each query, so it borrows nothing. It caches no answers; `Image` does
//! that. The message of an error here is a clause about "it", and callers put the file's name in front.

use super::{ElfBytes, FileRange, SymbolEntry, SymbolKind, names, reader};
use crate::model::{Error, Result, SizeSource};
use crate::sys::Blob;
use object::read::elf::{Dyn, ElfFile, FileHeader, NoteIterator, ProgramHeader};
use object::{
    Architecture, CompressionFormat, Endianness, File, LittleEndian, Object, ObjectKind, ObjectSection,
    ObjectSymbol, ObjectSymbolTable, RelocationFlags, RelocationTarget, SectionKind, SymbolFlags, elf,
};
use std::rc::Rc;

/// The architecture that a file was built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ElfMachine {
    X86_64,
    Aarch64,
    Arm,
    Other,
}

/// A `PT_LOAD` or `PT_TLS` segment.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// The segment's link-time addresses.
    pub memory: FileRange,
    /// The offsets of the segment's bytes in the file.
    pub file: FileRange,
    pub align: u64,
    pub executable: bool,
}

/// What the dynamic loader puts at the address of a relocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Relocation {
    /// The address of this symbol (`GLOB_DAT` or `JUMP_SLOT`).
    Address(String),
    /// The result of the ifunc resolver at this address (`IRELATIVE`).
    Indirect(u64),
    /// The initial value of a library's variable, which then lives in the executable (`COPY`).
    Copy,
    /// The offset from the thread pointer of this offset in the file's own TLS block (`TPOFF64` or
    /// `TLS_TPREL`).
    ThreadOffset(u64),
}

#[derive(Clone)]
pub struct Elf {
    data: Blob,
    pub machine: ElfMachine,
    /// The raw `e_machine`.
    pub number: u16,
    /// The size of an address in bytes.
    pub word: u64,
    /// The `PT_LOAD` segments.
    pub segments: Vec<Segment>,
    pub tls: Option<Segment>,
    pub soname: Option<String>,
    /// The libraries that the file names in `DT_NEEDED`.
    pub needed: Vec<String>,
    pub build_id: Option<Vec<u8>>,
    /// For a kernel module, the address at which each section was loaded, by section index. It is 0 for a
    /// section whose address is not known.
    section_addresses: Vec<u64>,
}

fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// The GNU build ID in a run of ELF notes.
pub fn build_id_in_notes(notes: &[u8]) -> Option<Vec<u8>> {
    let notes = NoteIterator::<elf::FileHeader64<LittleEndian>>::new(LittleEndian, 4, notes).ok()?;
    let mut gnu = notes.map_while(|note| note.ok()).filter(|note| note.name() == elf::ELF_NOTE_GNU);
    Some(gnu.find(|note| note.n_type(LittleEndian) == elf::NT_GNU_BUILD_ID)?.desc().to_vec())
}

impl Elf {
    pub fn parse(data: Blob) -> Result<Self> {
        if !data.starts_with(b"\x7fELF") {
            return Err(Error::new("it is not an ELF file"));
        }
        let file = File::parse(&*data)
            .map_err(|error| Error::new(format!("it is truncated or damaged ({error})")))?;
        if !file.is_little_endian() {
            return Err(Error::new("it is big-endian, which tripline does not read"));
        }
        let mut elf = Self {
            data: data.clone(),
            machine: match file.architecture() {
                Architecture::X86_64 => ElfMachine::X86_64,
                Architecture::Aarch64 => ElfMachine::Aarch64,
                Architecture::Arm => ElfMachine::Arm,
                _ => ElfMachine::Other,
            },
            number: u16::from_le_bytes([data[18], data[19]]),
            word: if file.is_64() { 8 } else { 4 },
            segments: Vec::new(),
            tls: None,
            soname: None,
            needed: Vec::new(),
            build_id: file.build_id().ok().flatten().map(<[u8]>::to_vec),
            section_addresses: Vec::new(),
        };
        match &file {
            File::Elf32(file) => elf.read_headers(file),
            File::Elf64(file) => elf.read_headers(file),
            _ => {}
        }
        Ok(elf)
    }

    fn read_headers<H: FileHeader<Endian = Endianness>>(&mut self, file: &ElfFile<H>) {
        let (endian, data) = (file.endian(), file.data());
        for header in file.elf_program_headers() {
            let range = |start: H::Word, len: H::Word| FileRange { start: start.into(), len: len.into() };
            let segment = Segment {
                memory: range(header.p_vaddr(endian), header.p_memsz(endian)),
                file: range(header.p_offset(endian), header.p_filesz(endian)),
                align: header.p_align(endian).into(),
                executable: header.p_flags(endian).contains(elf::PF_X),
            };
            match header.p_type(endian) {
                elf::PT_LOAD => self.segments.push(segment),
                elf::PT_TLS if segment.memory.len > 0 => self.tls = Some(segment),
                _ => {}
            }
        }
        let sections = file.elf_section_table();
        if let Ok(Some((entries, link))) = sections.dynamic(endian, data)
            && let Ok(strings) = sections.strings(endian, data, link)
        {
            let names = |tag| {
                let tagged = entries.iter().filter(move |entry| entry.d_tag(endian) == tag);
                tagged.filter_map(|entry| entry.string(endian, strings).ok()).map(lossy)
            };
            (self.soname, self.needed) = (names(elf::DT_SONAME).next(), names(elf::DT_NEEDED).collect());
        }
    }

    fn file(&self) -> Option<File<'_>> {
        File::parse(&*self.data).ok()
    }

    pub fn bytes(&self) -> &Blob {
        &self.data
    }

    /// The addresses from the first segment to the end of the last.
    pub fn extent(&self) -> FileRange {
        self.segments.iter().map(|segment| segment.memory).reduce(FileRange::hull).unwrap_or_default()
    }

    /// The file's bytes from `addr` to the end of its segment.
    pub fn bytes_at(&self, addr: u64) -> Option<&[u8]> {
        let segment = self.segments.iter().find(|segment| segment.memory.contains(addr))?;
        let contents = self.data.get(segment.file.start as usize..segment.file.end() as usize)?;
        contents.get((addr - segment.memory.start) as usize..)
    }

    /// The link-time addresses of a section.
    pub fn section_range(&self, name: &str) -> Option<FileRange> {
        let file = self.file()?;
        file.section_by_name(name).map(|section| FileRange { start: section.address(), len: section.size() })
    }

    /// The number of bytes that a section takes in the file, which is 0 if it is missing or has no contents.
    pub fn stored_size(&self, name: &str) -> u64 {
        let size = |file: File| Some(file.section_by_name(name)?.file_range()?.1);
        self.file().and_then(size).unwrap_or(0)
    }

    /// A section's contents, decompressed, and relocated if the file is an object file such as a kernel
    /// module. A missing section is empty.
    pub(super) fn section(&self, name: &str) -> Result<ElfBytes> {
        let damaged =
            |why: &dyn std::fmt::Display| Error::new(format!("its section {name} is damaged ({why})"));
        let Some(file) = self.file() else { return Ok(reader(Vec::new())) };
        let Some(section) = file.section_by_name(name) else { return Ok(reader(Vec::new())) };
        let range = section.compressed_file_range().map_err(|error| damaged(&error))?;
        let stored = range.data(&*self.data).map_err(|error| damaged(&error))?;
        let relocatable = file.kind() == ObjectKind::Relocatable && section.relocations().next().is_some();
        if range.format == CompressionFormat::None && !relocatable {
            let start = range.offset as usize;
            return Ok(reader(self.data.clone()).range(start..start + stored.data.len()));
        }
        // Decompression allocates the stated size, so a damaged header must not be believed.
        if range.uncompressed_size > range.compressed_size.saturating_mul(2000).clamp(1 << 20, 16 << 30) {
            return Err(damaged(&"its stated size is impossible"));
        }
        let mut bytes = stored.decompress().map_err(|error| damaged(&error))?.into_owned();
        if !relocatable {
            return Ok(reader(bytes));
        }
        for (offset, relocation) in section.relocations() {
            let RelocationTarget::Symbol(index) = relocation.target() else { continue };
            let Ok(symbol) = file.symbol_by_index(index) else { continue };
            let value = self.address_of(&symbol).wrapping_add_signed(relocation.addend()).to_le_bytes();
            let len = usize::from(relocation.size() / 8).min(8);
            if let Some(field) = bytes.get_mut(offset as usize..).and_then(|rest| rest.get_mut(..len)) {
                field.copy_from_slice(&value[..len]);
            }
        }
        Ok(reader(bytes))
    }

    /// A symbol's address, which in a kernel module includes the address of its section.
    fn address_of(&self, symbol: &object::Symbol) -> u64 {
        let base = symbol.section_index().and_then(|index| self.section_addresses.get(index.0));
        symbol.address().wrapping_add(base.copied().unwrap_or(0))
    }

    /// Works out where a kernel module's sections were loaded. `address_of` gives a symbol's address in the
    /// running kernel.
    pub fn place_sections(&mut self, address_of: impl Fn(&str) -> Option<u64>) {
        let Some(file) = self.file() else { return };
        let mut addresses = vec![0; file.sections().count() + 1];
        for symbol in file.symbols() {
            if let Some(slot) = symbol.section_index().and_then(|index| addresses.get_mut(index.0))
                && let Some(addr) = symbol.name().ok().and_then(&address_of)
            {
                *slot = addr.wrapping_sub(symbol.address());
            }
        }
        self.section_addresses = addresses;
    }

    /// The name and the CRC-32 of the separate debug file, from `.gnu_debuglink`.
    pub fn debug_link(&self) -> Option<(String, u32)> {
        self.file()?.gnu_debuglink().ok()?.map(|(name, crc)| (lossy(name), crc))
    }

    /// The path and build ID of the file that dwz moved shared debug information to.
    pub fn alternate_link(&self) -> Option<(String, Vec<u8>)> {
        self.file()?.gnu_debugaltlink().ok()?.map(|(path, id)| (lossy(path), id.to_vec()))
    }

    /// The defined symbols of `.symtab` and `.dynsym`, unsorted. A symbol may appear in both.
    pub fn symbols(&self) -> Vec<SymbolEntry> {
        let Some(file) = self.file() else { return Vec::new() };
        let superseded = match &file {
            File::Elf32(file) => superseded_versions(file),
            File::Elf64(file) => superseded_versions(file),
            _ => Vec::new(),
        };
        let per_cpu = file.section_by_name(".data..percpu").map(|section| section.index());
        // Each symbol is paired with the end of its section, which bounds an estimate of its size.
        let mut found: Vec<(SymbolEntry, u64)> = Vec::new();
        let mut source: Option<Rc<str>> = None;
        let own = file.symbols().map(|symbol| (symbol, false));
        let all = own.chain(file.dynamic_symbols().map(|symbol| (symbol, true)));
        for (symbol, dynamic) in all {
            let (Ok(name), SymbolFlags::Elf { st_info, .. }) = (symbol.name(), symbol.flags()) else {
                continue;
            };
            // An `STT_FILE` symbol names the source of the local symbols that follow it.
            if st_info.st_type() == elf::STT_FILE {
                source = (!name.is_empty()).then(|| name.into());
            }
            let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok());
            let Some(section) = section else { continue };
            let base = self.section_addresses.get(section.index().0).copied();
            let kind = match st_info.st_type() {
                elf::STT_SECTION => continue,
                _ if names::is_marker(name) || base == Some(0) => continue,
                _ if Some(section.index()) == per_cpu => SymbolKind::PerCpu,
                elf::STT_TLS => SymbolKind::ThreadLocal,
                elf::STT_GNU_IFUNC => SymbolKind::Ifunc,
                elf::STT_FUNC => SymbolKind::Function,
                elf::STT_NOTYPE if section.kind() == SectionKind::Text => SymbolKind::Function,
                _ if section.address() == 0 && file.kind() != ObjectKind::Relocatable => continue,
                _ => SymbolKind::Data,
            };
            // On 32-bit ARM, the lowest bit of a function's address marks Thumb code.
            let thumb = u64::from(self.machine == ElfMachine::Arm && kind.is_code());
            // In `.symtab`, `name@@VERSION` is the default version and `name@VERSION` an older one.
            let (name, version) = name.split_once('@').unwrap_or((name, "@"));
            let addr = self.address_of(&symbol) & !thumb;
            let entry = SymbolEntry {
                global: symbol.is_global(),
                weak: symbol.is_weak(),
                exported: dynamic && symbol.is_global(),
                superseded: !version.starts_with('@')
                    || dynamic && superseded.get(symbol.index().0) == Some(&true),
                file: if symbol.is_local() && !dynamic { source.clone() } else { None },
                ..SymbolEntry::local(name, kind, addr, symbol.size(), SizeSource::Elf)
            };
            found.push((entry, base.unwrap_or(section.address()).wrapping_add(section.size())));
        }
        estimate_sizes(found)
    }

    /// The dynamic relocations of the kinds in [`Relocation`], each with the address that it fills in.
    pub fn relocations(&self) -> Vec<(u64, Relocation)> {
        use ElfMachine::{Aarch64, Arm, X86_64};
        let Some(file) = self.file() else { return Vec::new() };
        let symbols = file.dynamic_symbol_table();
        let describe = |(addr, relocation): (u64, object::Relocation)| {
            let RelocationFlags::Elf { r_type } = relocation.flags() else { return None };
            let symbol = match relocation.target() {
                RelocationTarget::Symbol(index) => symbols.as_ref()?.symbol_by_index(index).ok(),
                _ => None,
            };
            let addend = relocation.addend() as u64;
            let described = match (self.machine, r_type.0) {
                (X86_64, 5) | (Aarch64, 1024) | (Arm, 20) => Relocation::Copy,
                (X86_64, 37) | (Aarch64, 1032) => Relocation::Indirect(addend),
                (X86_64, 6 | 7) | (Aarch64, 1025 | 1026) => {
                    Relocation::Address(symbol?.name().ok()?.to_owned())
                }
                (X86_64, 18) | (Aarch64, 1030) if symbol.is_none() => Relocation::ThreadOffset(addend),
                _ => return None,
            };
            Some((addr, described))
        };
        file.dynamic_relocations().into_iter().flatten().filter_map(describe).collect()
    }
}

/// For each dynamic symbol, whether its version is hidden, so that newly linked programs do not get it.
fn superseded_versions<H: FileHeader<Endian = Endianness>>(file: &ElfFile<H>) -> Vec<bool> {
    let table = file.elf_section_table().gnu_versym(file.endian(), file.data());
    let Ok(Some((versions, _))) = table else { return Vec::new() };
    versions.iter().map(|version| version.0.get(file.endian()).is_hidden()).collect()
}

/// Gives each symbol without a size the gap to the next greater address in its section. This is a heuristic
/// for symbols from assembly code and linker scripts. Padding makes the estimate too large.
fn estimate_sizes(found: Vec<(SymbolEntry, u64)>) -> Vec<SymbolEntry> {
    let placed = found.iter().filter(|(entry, _)| entry.kind != SymbolKind::ThreadLocal);
    let mut addresses: Vec<u64> = placed.map(|(entry, _)| entry.addr).collect();
    addresses.sort_unstable();
    let estimate = |(mut entry, section_end): (SymbolEntry, u64)| {
        if entry.size == 0 {
            let next = addresses.get(addresses.partition_point(|&addr| addr <= entry.addr));
            let end = next.map_or(section_end, |&next| next.min(section_end));
            entry.size =
                if entry.kind == SymbolKind::ThreadLocal { 0 } else { end.saturating_sub(entry.addr) };
            entry.size_source = if entry.size > 0 { SizeSource::Gap } else { SizeSource::Default };
        }
        entry
    };
    found.into_iter().map(estimate).collect()
}
