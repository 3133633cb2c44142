//! Call frame information: for an address, how to find the caller's registers.

use super::dwarf::expression_term;
use super::{Elf, FileRange, Machine, Reader};
use crate::model::{Input, Term};
use gimli::{BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, RegisterRule, UnwindSection};
use std::cell::OnceCell;

/// How to recover one value. Terms use `Input::Register` and `Input::FrameAddress`.
#[derive(Clone, Debug)]
pub enum FrameRule {
    Undefined,
    /// In memory, at this distance from the canonical frame address.
    Saved(i64),
    RegisterPlus(u16, i64),
    Computed(Term),
}

#[derive(Clone, Debug)]
pub struct UnwindRow {
    pub function: FileRange,
    /// The part of the function for which the row holds.
    pub code: FileRange,
    pub frame_address: FrameRule,
    pub registers: Vec<(u16, FrameRule)>,
    pub return_register: u16,
    /// The caller was interrupted by a signal, so its address is not a return address.
    pub signal_frame: bool,
}

pub struct UnwindTables {
    bases: BaseAddresses,
    header: Option<gimli::ParsedEhFrameHdr<Reader>>,
    eh_frame: Table<EhFrame<Reader>>,
    debug_frame: Table<DebugFrame<Reader>>,
}

struct Table<S> {
    section: S,
    /// Each function's start and its entry's offset, for a section without a search table.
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
        if elf.machine == Machine::Aarch64 {
            eh_frame.set_vendor(gimli::Vendor::AArch64);
            debug_frame.set_vendor(gimli::Vendor::AArch64);
        }
        Self {
            header: EhFrameHdr::from(section(".eh_frame_hdr")).parse(&bases, 8).ok(),
            bases,
            eh_frame: Table { section: eh_frame, index: OnceCell::new() },
            debug_frame: Table { section: debug_frame, index: OnceCell::new() },
        }
    }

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

impl<S: UnwindSection<Reader>> Table<S> {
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

fn read_row<S: UnwindSection<Reader>>(
    section: &S,
    bases: &BaseAddresses,
    entry: &gimli::FrameDescriptionEntry<Reader>,
    addr: u64,
) -> Option<UnwindRow> {
    let mut context = gimli::UnwindContext::new();
    let row = entry.unwind_info_for_address(section, bases, &mut context, addr).ok()?;
    let frame_address = || Term::Input(Input::FrameAddress);
    let term = |expression: &gimli::UnwindExpression<usize>, initial| {
        expression_term(expression.get(section).ok()?, entry.cie().encoding(), initial)
    };
    let rule = |rule: &RegisterRule<usize>| {
        Some(match rule {
            RegisterRule::Offset(offset) => FrameRule::Saved(*offset),
            RegisterRule::ValOffset(offset) => FrameRule::Computed(frame_address().plus(*offset as u64)),
            RegisterRule::Register(register) => FrameRule::RegisterPlus(register.0, 0),
            RegisterRule::Expression(e) => FrameRule::Computed(term(e, Some(frame_address()))?.load_word()),
            RegisterRule::ValExpression(e) => FrameRule::Computed(term(e, Some(frame_address()))?),
            RegisterRule::Undefined => FrameRule::Undefined,
            _ => return None,
        })
    };
    Some(UnwindRow {
        function: FileRange { start: entry.initial_address(), len: entry.len() },
        code: FileRange { start: row.start_address(), len: row.end_address() - row.start_address() },
        frame_address: match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => FrameRule::RegisterPlus(register.0, *offset),
            CfaRule::Expression(expression) => FrameRule::Computed(term(expression, None)?),
        },
        registers: row.registers().filter_map(|(register, how)| Some((register.0, rule(how)?))).collect(),
        return_register: entry.cie().return_address_register().0,
        signal_frame: entry.is_signal_trampoline(),
    })
}
