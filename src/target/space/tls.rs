//! Finds where a file's thread-local variables lie, relative to the thread pointer.
//!
//! The executable's block is at a fixed offset, and with glibc so is that of a library in static TLS. Any
//! other block is found through the dynamic thread vector (DTV), by the file's module ID. The result is a
//! term, which the caller evaluates for each thread.

use super::{Loaded, Program};
use crate::arch;
use crate::model::{Input, Term};
use crate::symbols::Relocation;

impl Program {
    /// The address of a thread's block of `module`'s thread-local variables.
    pub fn tls_block(&self, module: &Loaded) -> Option<Term> {
        let (loader, thread) = (self.loader.as_ref()?, Term::Input(Input::ThreadPointer));
        let tls = module.image.elf.as_ref()?.tls?;
        if module.extent().contains(loader.entry) {
            let offset = arch::executable_tls_offset(tls.memory.start, tls.memory.len, tls.align);
            return Some(thread.plus(offset));
        }
        let (module_id, entry_len) = if loader.musl {
            let has_tls = |other: &&Loaded| other.image.elf.as_ref().is_some_and(|elf| elf.tls.is_some());
            (self.modules.iter().filter(has_tls).position(|other| other == module)? as u64 + 1, 8)
        } else if let Some(offset) = self.static_tls_offset(module) {
            return Some(thread.plus(offset));
        } else {
            (self.link_map_field(module, "l_tls_modid")?, 16)
        };
        let table = thread.plus(arch::tls_table_offset(loader.musl)).load_word();
        Some(table.plus(module_id.wrapping_mul(entry_len)).load_word())
    }

    /// The offset of a library's block from the thread pointer, if it is in static TLS. glibc's `link_map`
    /// tells that, or else a relocation that the loader has filled in.
    fn static_tls_offset(&self, module: &Loaded) -> Option<u64> {
        // 0, -1 and -2 all mean that the block is allocated on first use.
        let stated = self.link_map_field(module, "l_tls_offset").filter(|&offset| offset as i64 > 0);
        stated.map(arch::library_tls_offset).or_else(|| {
            module.image.relocations().iter().find_map(|(addr, relocation)| {
                let Relocation::ThreadOffset(within) = relocation else { return None };
                let offset = self.memory.word(module.live(*addr)).filter(|&offset| offset != 0)?;
                Some(offset.wrapping_sub(*within))
            })
        })
    }

    /// A private field of glibc's `link_map`, whose offset glibc publishes for libthread_db.
    fn link_map_field(&self, module: &Loaded, field: &str) -> Option<u64> {
        let name = format!("_thread_db_link_map_{field}");
        let descriptor = self.modules.iter().find_map(|loaded| loaded.own_symbol(&name))?;
        let maps = self.loader.as_ref()?.link_maps(&self.memory);
        let (map, _) = maps.into_iter().find(|&(_, dynamic)| module.extent().contains(dynamic))?;
        self.memory.word(map.wrapping_add(self.memory.number(descriptor + 8, 4)? as u64))
    }
}
