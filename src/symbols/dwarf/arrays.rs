//! Arrays: their dimensions, their order, and bounds that are known only at run time.

use super::die::Die;
use crate::model::{BinaryOp, Bounds, Descriptor, Dimension, Input, Kind, Term, Type};
use gimli::AttributeValue;
use gimli::constants::*;
use std::sync::Arc;

const MAX_RANK: usize = 16;

fn dimensions<'a>(array: &Die<'a>) -> Vec<Die<'a>> {
    array.children().into_iter().filter(|child| child.tag() == DW_TAG_subrange_type).take(MAX_RANK).collect()
}

/// A bound or a stride that is a number, or is worked out from the array's descriptor alone.
fn property(die: &Die, name: DwAt) -> Option<Term> {
    match die.value(name)? {
        AttributeValue::Exprloc(expression) => {
            let term = super::expression_term(expression, die.unit.unit.encoding(), None)?;
            (!term.uses(|input| input != Input::Object)).then_some(term)
        }
        value => value.udata_value().or(value.sdata_value().map(i64::cast_unsigned)).map(Term::Const),
    }
}

fn lower_bound(range: &Die, default: i64) -> Option<Term> {
    match range.value(DW_AT_lower_bound) {
        Some(_) => property(range, DW_AT_lower_bound),
        None => Some(Term::Const(default as u64)),
    }
}

fn count(range: &Die, first: i64) -> Option<u64> {
    let last = || Some(property(range, DW_AT_upper_bound)?.constant()? as i64);
    range.number(DW_AT_count).or_else(|| Some(last()?.wrapping_sub(first).wrapping_add(1).max(0) as u64))
}

/// The type that `die` describes, an array of `element`. Where it cannot be laid out, it has no size.
pub fn array(die: &Die, element: Arc<Type>) -> Arc<Type> {
    let language = die.language();
    let Some(default) = language.default_lower_bound() else {
        let wrap = |element, range: &Die| {
            Arc::new(Type { language, ..Arc::unwrap_or_clone(Type::array_of(element, count(range, 0))) })
        };
        return dimensions(die).iter().rfold(element, wrap);
    };
    let wrap = |element, (index, range): (usize, &Die)| {
        let first = lower_bound(range, default)?.constant()? as i64;
        Some(Type::bounded(language, element, Bounds { first, rank: index + 1 }, count(range, first)))
    };
    let laid_out = match die.value(DW_AT_data_location) {
        Some(_) => described(die, element.clone(), default),
        None => dimensions(die).iter().enumerate().try_fold(element.clone(), wrap),
    };
    laid_out.unwrap_or_else(|| {
        let name = format!("an array of {} whose bounds are in variables", element.name);
        Arc::new(Type {
            name,
            size: 0,
            kind: Kind::Incomplete { tag: String::new() },
            language,
            bounds: None,
        })
    })
}

fn described(die: &Die, element: Arc<Type>, default: i64) -> Option<Arc<Type>> {
    let dimension = |range: &Die| {
        Some(Dimension {
            lower: lower_bound(range, default)?,
            upper: property(range, DW_AT_upper_bound)?,
            stride: property(range, DW_AT_byte_stride)?,
        })
    };
    let mut dimensions: Vec<Dimension> = dimensions(die).iter().map(dimension).collect::<Option<_>>()?;
    let at_null = |term: &Term| term.replaced(&|it| matches!(it, Term::Input(_)).then_some(Term::Const(0)));
    // DWARF does not say how long a descriptor is. It ends with the last bound.
    let last = at_null(&dimensions.last()?.upper);
    let size = last.loads().iter().filter_map(|(addr, _)| addr.constant()?.checked_add(8)).max()?;
    let is_allocatable = die.value(DW_AT_allocated).is_some();
    // Its stated strides go by a word that is set only after the elements' address.
    let mut stride = Term::Const(element.size);
    for dimension in dimensions.iter_mut().filter(|_| is_allocatable) {
        let count =
            Term::of_words(BinaryOp::Subtract, dimension.upper.clone(), dimension.lower.clone()).plus(1);
        dimension.stride = stride.clone();
        stride = Term::of_words(BinaryOp::Multiply, stride, count);
    }
    let name = format!("{} ({})", element.name, vec![":"; dimensions.len()].join(","));
    let descriptor =
        Descriptor { element, data: property(die, DW_AT_data_location)?, dimensions, is_allocatable };
    Some(Arc::new(Type {
        name,
        size,
        kind: Kind::Described(descriptor.into()),
        language: die.language(),
        bounds: None,
    }))
}

/// Characters that count from 1, and have no NUL at their end.
pub fn string(die: &Die) -> Arc<Type> {
    let (count, character) =
        (die.number(DW_AT_byte_size), Type::new("character", 1, Kind::Char { signed: false }));
    let count = count.filter(|_| die.value(DW_AT_string_length).is_none());
    let name = format!("character(len={})", count.map_or(":".into(), |count| count.to_string()));
    Type::bounded(die.language(), character, Bounds { first: 1, rank: 1 }, count).renamed(name)
}
