//! Reads call frame information (CFI) from `.eh_frame` and `.debug_frame`.
//!
//! For an address in the code, the tables give a row of rules that recover the caller's registers. The rules
//! are copied out of gimli's types, with DWARF expressions translated to [`Term`]s, so that callers can cache
//! a row. Applying the rules to a thread's registers and stack is left to the unwinder.

use super::dwarf::expression_term;
use super::{Elf, ElfBytes, ElfMachine, FileRange};
use crate::model::{Input, Term};
use gimli::{BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, RegisterRule, UnwindSection};
use std::cell::OnceCell;

/// How to recover the canonical frame address (CFA), or one of the caller's registers.
#[derive(Clone, Debug)]
pub enum FrameRule {
    /// The value is lost. For the return address, this marks the outermost frame.
    Undefined,
    /// The value is in memory, at this offset from the CFA.
    Saved(i64),
    /// The value is a register of this frame, by DWARF number, plus a constant.
    RegisterPlus(u16, i64),
    /// The value is a term over `Input::Register` and `Input::FrameAddress`.
    Computed(Term),
}

/// The rules that hold at one address.
#[derive(Clone, Debug)]
pub struct UnwindRow {
    /// The code that the frame description entry (FDE) covers, which is normally one function.
    pub function: FileRange,
    /// The part of the function for which the row holds.
    pub code: FileRange,
    /// The rule for the CFA.
    pub frame_address: FrameRule,
    /// The rules for registers, by DWARF number. A register is left out if it is unchanged, or if its rule
    /// cannot be translated.
    pub registers: Vec<(u16, FrameRule)>,
    /// The number of the register whose rule gives the return address.
    pub return_register: u16,
    /// True for a signal trampoline. Its caller was interrupted, so the caller's address is not a return
    /// address.
    pub signal_frame: bool,
}

/// The CFI of one ELF file.
pub struct UnwindTables {
    bases: BaseAddresses,
    /// `.eh_frame_hdr`, which usually has a table for binary search in `.eh_frame`.
    header: Option<gimli::ParsedEhFrameHdr<ElfBytes>>,
    eh_frame: FrameSection<EhFrame<ElfBytes>>,
    debug_frame: FrameSection<DebugFrame<ElfBytes>>,
}

struct FrameSection<S> {
    section: S,
    /// The start address and the offset of each FDE, sorted. It is built only if the file has no search table
    /// for this section.
    index: OnceCell<Vec<(u64, usize)>>,
}

impl UnwindTables {
    pub fn load(elf: &Elf) -> Self {
        let section = |name| elf.section(name).unwrap_or_else(|_| super::reader(Vec::new()));
        let address = |name| elf.section_range(name).unwrap_or_default().start;
        let bases = BaseAddresses::default()
            .set_eh_frame_hdr(address(".eh_frame_hdr"))
            .set_eh_frame(address(".eh_frame"))
            .set_text(address(".text"));
        let (mut eh_frame, mut debug_frame) =
            (EhFrame::from(section(".eh_frame")), DebugFrame::from(section(".debug_frame")));
        if elf.machine == ElfMachine::Aarch64 {
            eh_frame.set_vendor(gimli::Vendor::AArch64);
            debug_frame.set_vendor(gimli::Vendor::AArch64);
        }
        Self {
            header: EhFrameHdr::from(section(".eh_frame_hdr")).parse(&bases, 8).ok(),
            bases,
            eh_frame: FrameSection { section: eh_frame, index: OnceCell::new() },
            debug_frame: FrameSection { section: debug_frame, index: OnceCell::new() },
        }
    }

    /// The row for `addr`, from `.eh_frame` or else from `.debug_frame`.
    pub fn row(&self, addr: u64) -> Option<UnwindRow> {
        let (bases, section) = (&self.bases, &self.eh_frame.section);
        let row = match self.header.as_ref().and_then(|header| header.table()) {
            Some(table) => {
                let entry = table.fde_for_address(section, bases, addr, EhFrame::cie_from_offset);
                entry.ok().and_then(|entry| read_row(section, bases, &entry, addr))
            }
            None => self.eh_frame.row(bases, addr),
        };
        row.or_else(|| self.debug_frame.row(bases, addr))
    }
}

impl<S: UnwindSection<ElfBytes>> FrameSection<S> {
    fn row(&self, bases: &BaseAddresses, addr: u64) -> Option<UnwindRow> {
        let index = self.index.get_or_init(|| {
            let (mut index, mut entries) = (Vec::new(), self.section.entries(bases));
            while let Ok(Some(entry)) = entries.next() {
                if let CieOrFde::Fde(partial) = entry
                    && let Ok(entry) = partial.parse(S::cie_from_offset)
                {
                    index.push((entry.initial_address(), entry.offset()));
                }
            }
            index.sort_unstable();
            index
        });
        let &(_, offset) = index[..index.partition_point(|&(start, _)| start <= addr)].last()?;
        let entry = self.section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()?;
        read_row(&self.section, bases, &entry, addr)
    }
}

fn read_row<S: UnwindSection<ElfBytes>>(
    section: &S,
    bases: &BaseAddresses,
    entry: &gimli::FrameDescriptionEntry<ElfBytes>,
    addr: u64,
) -> Option<UnwindRow> {
    let mut context = gimli::UnwindContext::new();
    let row = entry.unwind_info_for_address(section, bases, &mut context, addr).ok()?;
    let cfa = || Term::Input(Input::FrameAddress);
    let term = |expression: &gimli::UnwindExpression<usize>, initial| {
        expression_term(expression.get(section).ok()?, entry.cie().encoding(), initial)
    };
    let rule = |rule: &RegisterRule<usize>| {
        Some(match rule {
            RegisterRule::Offset(offset) => FrameRule::Saved(*offset),
            RegisterRule::ValOffset(offset) => FrameRule::Computed(cfa().plus(*offset as u64)),
            RegisterRule::Register(register) => FrameRule::RegisterPlus(register.0, 0),
            RegisterRule::Expression(code) => FrameRule::Computed(term(code, Some(cfa()))?.load_word()),
            RegisterRule::ValExpression(code) => FrameRule::Computed(term(code, Some(cfa()))?),
            RegisterRule::Undefined => FrameRule::Undefined,
            _ => return None,
        })
    };
    Some(UnwindRow {
        function: FileRange { start: entry.initial_address(), len: entry.len() },
        code: FileRange::between(row.start_address(), row.end_address()),
        frame_address: match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => FrameRule::RegisterPlus(register.0, *offset),
            CfaRule::Expression(expression) => FrameRule::Computed(term(expression, None)?),
        },
        registers: row.registers().filter_map(|(register, how)| Some((register.0, rule(how)?))).collect(),
        return_register: entry.cie().return_address_register().0,
        signal_frame: entry.is_signal_trampoline(),
    })
}
