//! The names that the folder `x86_64` has for its translator. arm64 has none, so a replay protects pages instead, and
//! calls nothing here that would make code.

use crate::arch::{AccessFilter, CodeKind, GeneralSet, Origin, Stage, Translation, TranslationPlan};
use crate::model::Addr;

pub const IS_AVAILABLE: bool = false;

pub fn register_word(number: usize) -> usize {
    number
}

pub fn replace_shadow_base(_: &mut GeneralSet, _base: u64) -> u64 {
    0
}

pub fn correct_syscall(_: &mut GeneralSet) {}

pub fn is_indirect_branch(_code: &[u8]) -> bool {
    false
}

pub fn is_return(_code: &[u8]) -> bool {
    false
}

pub fn block(_: (&[u8], Addr), _: CodeKind, _start: u32, _: &dyn TranslationPlan) -> Translation {
    Translation::default()
}

pub use block as traced_block;

pub fn vector_words() -> u8 {
    2
}

pub fn stub(_bytes: &[u8], _trap: Origin, _start: u32, _is_allowed: bool) -> Option<Translation> {
    None
}

pub fn filter(_: &AccessFilter, _start: u32) -> Vec<u8> {
    Vec::new()
}

pub fn branching(offset: u32) -> Origin {
    Origin { offset, pc: Addr::NULL, saved: 0, stage: Stage::Branching, record: None }
}

pub fn landing(_target: Addr, _next: u32, _start: u32) -> Translation {
    Translation::default()
}

pub fn jump(_from: u32, _to: u32) -> Vec<u8> {
    Vec::new()
}
