//! What files say about a program: ELF, DWARF, BTF, kallsyms and unwind tables.

mod btf;
mod cfi;
mod dwarf;
mod elf;
mod image;
mod kallsyms;
mod names;
mod range;
mod root;
mod search;
mod table;

pub use btf::{Btf, Prototype};
pub use cfi::{FrameRule, UnwindRow};
pub use dwarf::{DebugInfo, Function, Local, Location, Owner, SourceFrame};
pub use elf::{Elf, Machine, Relocation, build_id_in_notes};
pub use image::{Definition, Image};
pub use kallsyms::{Kallsyms, VMLINUX};
pub use names::path_ends_with;
pub use range::FileRange;
pub use root::Root;
pub use search::Search;
pub use table::{Entry, SymbolKind, SymbolTable};

use crate::sys::Blob;

type Reader = gimli::EndianReader<gimli::LittleEndian, Blob>;

fn reader(bytes: impl Into<Blob>) -> Reader {
    Reader::new(bytes.into(), gimli::LittleEndian)
}
