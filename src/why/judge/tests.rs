use super::*;
use crate::model::{Addr, AddrRange, Frame, Stack, Type};
use crate::why::history::Written;
use crate::why::lead::Lead;
use crate::why::naming::Overrun;
use crate::why::rewind::Trail;
use crate::why::write::{Facts, Write};

fn lead(addr: u64) -> Lead {
    let load =
        Trail::of_bytes(AddrRange { addr: Addr::new(addr), len: 8 }, Some(vec![7; 8])).slice.loads.remove(0);
    Lead { load, place: None, owner: None, block: None, points_somewhere: false, is_metadata: false }
}

fn write(facts: Facts) -> Write {
    Write { new: vec![7; 8], facts: Some(Facts { is_understood: true, ..facts }.into()), ..Write::default() }
}

fn by_free() -> Write {
    let frames: Vec<std::sync::Arc<Frame>> =
        vec![Frame { function: Some("free".into()), ..Frame::default() }.into()];
    Write { stack: Stack { frames: frames.into(), ..Stack::default() }.into(), ..write(Facts::default()) }
}

fn written(mut earlier: Vec<Write>) -> Option<Finding> {
    earlier.pop().map(|write| Finding::Written(Written { write, earlier, is_leftover: false }.into()))
}

fn copy() -> Facts {
    Facts { sources: vec![lead(0)], replaces_pointer: true, ..Facts::default() }
}

fn typed(ty: std::sync::Arc<Type>, reach: Reach) -> Option<Place> {
    Some(Place { name: "x".into(), ty: Some(ty), is_text: false, reach, follows: None })
}

fn pointer() -> Option<Place> {
    typed(Type::pointer_to(Type::void()), Reach::Global)
}

/// Each link has been read by the write of the one before it.
fn chain(standing: Standing, findings: Vec<Option<Finding>>) -> Chain {
    let link = |(index, finding): (usize, Option<Finding>)| Link {
        lead: lead(8 * index as u64),
        parent: index.checked_sub(1),
        standing,
        is_expanded: finding.is_some(),
        finding,
    };
    Chain {
        kind: Kind::Access { is_mapped: false },
        links: findings.into_iter().enumerate().map(link).collect(),
    }
}

fn ruling(chain: &Chain) -> (usize, Result<Evidence, Doubt>) {
    let ruling = judge(chain);
    (ruling.line.len(), ruling.outcome)
}

fn of_copy(facts: Facts, source: Option<Finding>) -> Chain {
    chain(Standing::Bad, vec![written(vec![write(facts)]), source])
}

#[test]
fn an_honest_copy_is_a_link_and_the_first_write_the_culprit() {
    let honest = Facts { place: pointer(), ..copy() };
    assert_eq!(ruling(&of_copy(honest, written(vec![write(Facts::default())]))), (2, Ok(Evidence::First)));
}

#[test]
fn a_copy_that_overruns_is_the_culprit_whatever_its_source() {
    let overrun = Some(Overrun { words: "past the end".into(), is_certain: true });
    let chain = of_copy(Facts { overrun, ..copy() }, written(vec![write(Facts::default())]));
    assert_eq!(ruling(&chain), (1, Ok(Evidence::Overrun("past the end".into()))));
}

#[test]
fn a_chain_that_is_broken_or_unfinished_has_no_culprit() {
    let end = |finding| ruling(&of_copy(Facts { place: pointer(), ..copy() }, finding)).1;
    assert_eq!(end(None), Err(Doubt::Unasked));
    assert_eq!(end(Some(Finding::Unwritten)), Err(Doubt::Unwritten));
    assert_eq!(end(Some(Finding::Unexplained)), Err(Doubt::Unexplained));
    assert_eq!(end(written(vec![by_free()])), Err(Doubt::Allocator));
}

#[test]
fn a_number_that_is_copied_over_a_pointer_is_blamed_only_if_the_copy_saw_a_number() {
    let seen_as = |reach| {
        let mut chain = of_copy(Facts { place: pointer(), ..copy() }, written(vec![write(Facts::default())]));
        chain.links[1].lead.place = typed(Type::new("long", 8, TypeKind::Int { signed: true }), reach);
        ruling(&chain)
    };
    assert_eq!(seen_as(Reach::Pointee), (1, Ok(Evidence::OverPointer)));
    assert_eq!(seen_as(Reach::CallersPointee), (2, Ok(Evidence::First)));
}

#[test]
fn a_number_that_never_was_a_pointer_is_not_blamed_for_being_copied_over_one() {
    let place = typed(Type::new("long", 8, TypeKind::Int { signed: true }), Reach::Pointee);
    let source = written(vec![write(Facts { place, ..Facts::default() })]);
    assert_eq!(ruling(&of_copy(Facts { place: pointer(), ..copy() }, source)), (2, Err(Doubt::Ambiguous)));
}

#[test]
fn the_allocators_records_are_its_own_until_another_writes_them() {
    let after = |writes| ruling(&chain(Standing::Record, vec![written(writes)])).1;
    assert_eq!(after(vec![write(Facts::default()), by_free()]), Err(Doubt::SoundRecords));
    assert_eq!(after(vec![by_free(), write(Facts::default())]), Ok(Evidence::OverRecord));
}

#[test]
fn two_suspects_that_are_alike_are_both_left_unnamed() {
    let mut chain = of_copy(Facts::default(), written(vec![write(Facts::default())]));
    chain.links[1].parent = None;
    assert_eq!(ruling(&chain), (2, Err(Doubt::Ambiguous)));
}
