//! Tests of the proofs of a wrong type, a null and a stack overflow, on made-up facts.

use super::*;
use crate::explain::ObjectKind;
use crate::model::{Frame, Member};

const BLOCK: AddrRange = AddrRange { addr: Addr::new(0x1000), len: 16 };

fn long() -> Arc<Type> {
    Type::new("long", 8, Kind::Int { signed: true })
}

/// An access to the block's second word, through a pointer to a struct with these members at that word.
fn access_as(name: &str, seconds: &[Arc<Type>]) -> SeenAccess {
    let seconds = seconds.iter().map(|ty| Member::at_bit("second".into(), 64, 0, ty.clone()));
    let members = [Member::at_bit("tag".into(), 0, 0, long())].into_iter().chain(seconds).collect();
    let ty = Some(Type::new(name, 16, Kind::Record { members, virtual_bases: Vec::new() }));
    let views = vec![NamedObject { name: "it".into(), range: BLOCK, ty, kind: ObjectKind::Pointee }];
    SeenAccess { bytes: AddrRange { addr: BLOCK.addr + 8, len: 8 }, views, ..SeenAccess::default() }
}

fn wrong_type(made: &SeenAccess, accesses: [&SeenAccess; 2]) -> Option<String> {
    let block = SeenBlock { kind: BlockKind::Heap, bytes: BLOCK, born: None, freed: None, reused: None };
    type_conflict(&block, &[made], accesses).map(|conflict| conflict.wrong.1.name.clone())
}

#[test]
fn the_access_is_wrong_that_disagrees_with_how_the_block_was_made() {
    let (circle, label) = (access_as("circle", &[long()]), access_as("label", &[Type::pointer_to(long())]));
    assert_eq!(wrong_type(&circle, [&circle, &label]).as_deref(), Some("label"));
    assert_eq!(wrong_type(&label, [&circle, &label]).as_deref(), Some("circle"));
    assert_eq!(wrong_type(&access_as("third", &[long()]), [&circle, &label]), None);
}

#[test]
fn a_union_and_members_that_agree_are_no_conflict() {
    let (pointer, either) =
        (Type::pointer_to(long()), access_as("either", &[long(), Type::pointer_to(long())]));
    let label = access_as("label", std::slice::from_ref(&pointer));
    assert_eq!(wrong_type(&either, [&either, &label]), None);
    assert_eq!(wrong_type(&label, [&access_as("base", &[pointer]), &label]), None);
}

#[test]
fn a_null_is_blamed_on_its_use_only_if_every_write_of_it_was_meant() {
    let zeros = SeenAccess { new: Some(vec![0; 8]), ..access_as("any", &[]) };
    let by_memset = WriteFacts { routine: Some("memset".into()), ..WriteFacts::default() };
    let fill = SeenAccess { facts: by_memset, ..zeros.clone() };
    let is_proven =
        |write: &SeenAccess, source| null_use(&[[Some(write), None]], &zeros, (source, None)).is_some();
    assert!(is_proven(&zeros, NullSource::Constant) && is_proven(&fill, NullSource::Other));
    assert!(!is_proven(&zeros, NullSource::Other));
    assert!(!is_proven(&SeenAccess { leaves_array: true, ..fill }, NullSource::Other));
}

fn recursing_call(addresses: impl Iterator<Item = u64>) -> Option<(u64, usize)> {
    let frame = |addr| Arc::new(Frame { addr, function: Some("own".into()), ..Frame::default() });
    let stack = Stack { frames: addresses.map(frame).collect::<Vec<_>>().into(), ..Stack::default() };
    match recursion(&stack, Tid(1))? {
        Proof::StackOverflow { stack, frames, .. } => Some((stack.frames.first()?.addr, frames)),
        _ => None,
    }
}

#[test]
fn the_innermost_call_of_a_cycle_recurses_and_a_deep_stack_without_one_proves_nothing() {
    assert_eq!(
        recursing_call([1, 2].into_iter().chain([7, 8, 9].into_iter().cycle().take(100))),
        Some((7, 3))
    );
    assert_eq!(recursing_call(0..200), None);
}
