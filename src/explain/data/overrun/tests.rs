//! Tests of the proof of an overrun. Each pairs a bug with the correct code that looks most like it.
use super::*;
use crate::model::{Member, Type};
use std::sync::Arc;

const BASE: u64 = 0x1000;
const WORD: WriteMethod = WriteMethod::Index { width: 8, is_scaled: true };

fn text(len: u64) -> Arc<Type> {
    Type::array_of(Type::new("char", 1, Kind::Char { signed: true }), Some(len))
}

fn longs(len: u64) -> Arc<Type> {
    Type::array_of(Type::new("long", 8, Kind::Int { signed: true }), Some(len))
}

fn pointer() -> Arc<Type> {
    Type::pointer_to(Type::void())
}

fn record(members: &[(&str, u64, Arc<Type>)]) -> Arc<Type> {
    let size = members.iter().map(|(_, offset, ty)| offset + ty.size).max().unwrap();
    let members = members.iter().map(|(name, at, ty)| Member::at_bit((*name).into(), 8 * at, 0, ty.clone()));
    Type::new("struct s", size, Kind::Record { members: members.collect(), virtual_bases: vec![] })
}

fn object(ty: Arc<Type>, kind: ObjectKind) -> NamedObject {
    NamedObject {
        name: "s".into(),
        range: AddrRange { addr: Addr::new(BASE), len: ty.size },
        ty: Some(ty),
        kind,
    }
}

fn global(ty: Arc<Type>) -> NearbyObjects {
    NearbyObjects { variables: vec![object(ty, ObjectKind::Global)], ..NearbyObjects::default() }
}

fn pointee(ty: Arc<Type>) -> NearbyObjects {
    NearbyObjects { pointees: vec![object(ty, ObjectKind::Pointee)], ..NearbyObjects::default() }
}

fn block(len: Option<u64>) -> WriteMethod {
    WriteMethod::Block { len, is_literal: false }
}

fn overrun(nearby: &NearbyObjects, start: u64, reached: u64, method: WriteMethod) -> Option<String> {
    let reached = AddrRange { addr: Addr::new(BASE + reached), len: 8 };
    WriteSpan { start: Addr::new(BASE + start), reached, method }.overrun(nearby)
}

#[test]
fn a_string_must_stay_in_its_array_and_a_block_copy_may_cover_whole_members() {
    let nearby = global(record(&[("id", 0, pointer()), ("name", 8, text(8)), ("next", 16, pointer())]));
    let of = |method| overrun(&nearby, 8, 16, method);
    assert_eq!(of(WriteMethod::Text).unwrap(), "past the end of name (char[8])");
    assert_eq!([of(block(Some(16))), of(block(None))], [None, None]);
    assert!(
        of(block(Some(11))).is_some() && of(WriteMethod::Block { len: Some(16), is_literal: true }).is_some()
    );
    assert_eq!(overrun(&nearby, 0, 24, block(None)).unwrap(), "past the end of s (24 bytes)");
}

#[test]
fn a_trailing_array_and_an_array_in_a_union_are_no_bounds() {
    let trailing = record(&[("next", 0, pointer()), ("data", 8, text(8))]);
    assert_eq!(overrun(&pointee(trailing.clone()), 8, 16, WriteMethod::Text), None);
    assert!(overrun(&global(trailing.clone()), 8, 16, WriteMethod::Text).is_some());
    let with_room = record(&[("head", 0, trailing), ("room", 16, text(32))]);
    assert_eq!(overrun(&global(with_room), 8, 16, WriteMethod::Text), None);
    let union = record(&[("short", 0, text(8)), ("long", 0, text(32))]);
    assert_eq!(overrun(&global(union), 0, 16, WriteMethod::Text), None);
}

#[test]
fn an_index_is_an_overrun_only_where_no_other_array_can_be_meant() {
    let one = record(&[("id", 0, pointer()), ("a", 8, longs(2)), ("p", 24, pointer()), ("b", 32, longs(2))]);
    let nearby = global(Type::array_of(one.clone(), Some(2)));
    assert_eq!(overrun(&nearby, 8, 24, WORD).unwrap(), "past the end of a (long[2])");
    assert_eq!(overrun(&nearby, 8, 0, WORD).unwrap(), "before the start of a (long[2])");
    assert_eq!([overrun(&nearby, 8, 32, WORD), overrun(&nearby, 8, 72, WORD)], [None, None]);
    assert_eq!(overrun(&nearby, 8, 24, WriteMethod::Index { width: 32, is_scaled: true }), None);
    assert_eq!(overrun(&pointee(one), 8, 72, WORD), None);
}

#[test]
fn a_walk_over_a_struct_is_no_overrun_of_its_first_member() {
    let first = |array| global(record(&[("first", 0, array), ("p", 16, pointer())]));
    assert_eq!(overrun(&first(text(16)), 0, 16, WriteMethod::Index { width: 1, is_scaled: false }), None);
    assert_eq!(overrun(&first(longs(2)), 0, 16, WriteMethod::Index { width: 8, is_scaled: false }), None);
    assert_eq!(overrun(&NearbyObjects { has_untyped_view: true, ..first(longs(2)) }, 0, 16, WORD), None);
    assert!(overrun(&first(longs(2)), 0, 16, WORD).is_some());
}

#[test]
fn variables_that_share_their_bytes_must_all_be_left() {
    let variables = vec![object(text(8), ObjectKind::Local), object(text(32), ObjectKind::Local)];
    let nearby = NearbyObjects { variables, ..NearbyObjects::default() };
    assert_eq!(overrun(&nearby, 0, 16, WriteMethod::Text), None);
    assert!(overrun(&nearby, 0, 32, WriteMethod::Text).is_some());
}
