//! Elements and sections of arrays that have bounds of their own, and lie in column order.

use super::object::Storage;
use super::{Object, Scope, expression};
use crate::model::{
    BinaryOp, Bounds, Descriptor, Dimension, Environment, Error, Field, Input, Kind, Result, Term, Type,
};
use crate::spec::{Expr, Subscript};
use std::sync::Arc;

/// An array's elements, wherever they are.
struct Grid {
    element: Arc<Type>,
    /// In the order of the subscripts.
    dimensions: Vec<Dimension>,
    /// Bytes that begin with the first element.
    start: Object,
    /// Whether a range of the first subscript is one run of bytes.
    is_contiguous: bool,
}

/// Whether `ty` takes subscripts in parentheses.
pub(super) fn has_bounds(ty: &Type) -> bool {
    ty.bounds.is_some() || matches!(ty.kind, Kind::Described(_))
}

fn minus(left: Term, right: Term) -> Term {
    Term::of_words(BinaryOp::Subtract, left, right)
}

impl Grid {
    fn of(array: &Object) -> Result<Self> {
        if let (Kind::Described(descriptor), Storage::Memory(addr)) = (&array.ty().kind, &array.storage) {
            return Ok(Self::described(descriptor, addr, array));
        }
        let (mut dimensions, mut element) = (Vec::new(), array.ty().clone());
        for _ in 0..array.ty().bounds.map_or(0, |bounds| bounds.rank) {
            let (Kind::Array { element: inner, count }, Some(Bounds { first, .. })) =
                (&element.kind, element.bounds)
            else {
                break;
            };
            let last = |count| Term::Const((first as u64).wrapping_add(count).wrapping_sub(1));
            let upper = count.map_or_else(Term::unknown, last);
            dimensions.insert(
                0,
                Dimension { lower: Term::Const(first as u64), upper, stride: Term::Const(inner.size) },
            );
            element = inner.clone();
        }
        if dimensions.is_empty() || dimensions.iter().any(|it| it.stride == Term::Const(0)) {
            let hint = match array.ty().kind {
                Kind::Function => "tripline never calls a function of the target",
                _ if dimensions.is_empty() && array.ty().size > 0 => {
                    "outside Fortran, an element is written `a[2]`"
                }
                _ => "watch it by the name that its owner has for it, or as `NAME+OFFSET/LEN`",
            };
            let error =
                Error::new(format!("the elements of {} cannot be found by subscripts", array.describe()));
            return Err(error.with_hint(hint));
        }
        Ok(Self { element, dimensions, start: array.clone(), is_contiguous: true })
    }

    fn described(descriptor: &Descriptor, addr: &Term, array: &Object) -> Self {
        let here =
            |term: &Term| term.replaced(&|it| (*it == Term::Input(Input::Object)).then(|| addr.clone()));
        let dimension = |it: &Dimension| Dimension {
            lower: here(&it.lower),
            upper: here(&it.upper),
            stride: here(&it.stride),
        };
        let start = Object::at(here(&descriptor.data), Type::void(), array.size_source);
        Self {
            element: descriptor.element.clone(),
            dimensions: descriptor.dimensions.iter().map(dimension).collect(),
            start: Object { every: array.every.clone(), ..start },
            is_contiguous: descriptor.is_allocatable,
        }
    }
}

/// `offset` with only so many words of the descriptor at `addr` watched as there are slots for: the first and
/// the last, of which one is written last. In a frame, the call's hook needs those slots.
fn with_few_pointers(offset: &Term, addr: &Term) -> (Term, bool) {
    let own = addr.loads();
    let mut words: Vec<&Term> =
        offset.loads().into_iter().filter(|it| !own.contains(it)).map(|it| it.0).collect();
    let position = |word: &Term| word.replaced(&|it| (it == addr).then_some(Term::Const(0))).constant();
    words.retain(|word| position(word).is_some());
    words.sort_by_key(|word| position(word));
    let is_fixed = addr.constant().is_some();
    let unwatched =
        if is_fixed { words.get(1..words.len().saturating_sub(1)).unwrap_or_default() } else { &words };
    let marked = offset.replaced(&|term| match term {
        Term::Load { addr, field } if unwatched.contains(&&**addr) => {
            Some(Term::Load { addr: addr.clone(), field: Field { is_unwatched: true, ..*field } })
        }
        _ => None,
    });
    (marked, !unwatched.is_empty())
}

fn checked(index: Term, dimension: &Dimension, array: &Object, written: &Expr) -> Result<Term> {
    let [at, lower, upper] =
        [&index, &dimension.lower, &dimension.upper].map(|it| it.constant().map(u64::cast_signed));
    match at {
        Some(at) if lower.is_some_and(|lower| at < lower) || upper.is_some_and(|upper| at > upper) => {
            let error = Error::new(format!("subscript {at} is outside {}", array.describe()));
            Err(error.with_hint("for bytes outside it, write `NAME+OFFSET/LEN`").at(written.span))
        }
        _ => Ok(index),
    }
}

/// The element, or the section, of `array` that `subscripts` choose.
pub(super) fn choose(scope: &Scope, array: &Object, subscripts: &[Subscript]) -> Result<Object> {
    let Grid { element, dimensions, start, is_contiguous } = Grid::of(array)?;
    if subscripts.len() != dimensions.len() {
        let example = vec!["1"; dimensions.len()].join(",");
        let error = Error::new(format!("{} has rank {}", array.describe(), dimensions.len()));
        return Err(error.with_hint(format!("give all its subscripts at once, as in `NAME({example})`")));
    }
    let is_section = subscripts.iter().any(|it| matches!(it, Subscript::Range(..)));
    let (mut offset, mut ty, mut has_gaps) = (Term::Const(0), element, !is_contiguous);
    for (rank, (subscript, dimension)) in (1..).zip(subscripts.iter().zip(&dimensions)) {
        let bound = |written: &Option<Expr>, own: &Term| match written {
            Some(written) => {
                checked(Term::Const(expression::constant(scope, written)?), dimension, array, written)
            }
            None => Ok(own.clone()),
        };
        let (first, last) = match subscript {
            Subscript::At(index) => checked(expression::index(scope, index)?, dimension, array, index)
                .map(|it| (it.clone(), it))?,
            Subscript::Range(from, to) => (bound(from, &dimension.lower)?, bound(to, &dimension.upper)?),
        };
        let distance = minus(first.clone(), dimension.lower.clone());
        offset = offset.plus_term(Term::of_words(BinaryOp::Multiply, distance, dimension.stride.clone()));
        if is_section {
            let bounds = first.constant().zip(last.constant()).map(|(a, b)| (a as i64, b as i64));
            let Some((from, to)) = bounds.filter(|(from, to)| from <= to) else {
                let error = Error::new("this section is empty, or its bounds are known only at run time");
                return Err(error.with_hint("give both as numbers, as in `(1:100)`"));
            };
            if has_gaps && from < to {
                let error = Error::new("the elements of this section may not be next to each other");
                return Err(error.with_hint("take whole columns, a part of one column, or one element"));
            }
            has_gaps |= (&first, &last) != (&dimension.lower, &dimension.upper);
            ty = Type::bounded(
                array.ty().language,
                ty,
                Bounds { first: from, rank },
                Some(to.abs_diff(from).saturating_add(1)),
            );
        }
    }
    if let (Kind::Described(_), Storage::Memory(addr)) = (&array.ty().kind, &array.storage) {
        array.check_single()?;
        let has_unwatched;
        (offset, has_unwatched) = with_few_pointers(&offset, addr);
        if has_unwatched {
            scope.blind_spot(
                "An array's bounds are read again only when the address of its elements is set.".into(),
            );
        }
    }
    start.part(offset, ty.into())
}

/// All the elements of an array with a descriptor, by the bounds that it has now.
pub(super) fn as_it_is_now(array: &Object, env: &dyn Environment) -> Result<Object> {
    let Grid { element, dimensions, start, .. } = Grid::of(array)?;
    let is_allocated = start.bytes(env).is_some_and(|(bytes, _)| !bytes.addr.is_null());
    let wrap = |inner: Arc<Type>, (index, it): (usize, &Dimension)| {
        let (first, last) = (it.lower.evaluate(env)? as i64, it.upper.evaluate(env)? as i64);
        let count = last.saturating_sub(first).saturating_add(1).max(0) as u64;
        (is_allocated && it.stride.evaluate(env)? == inner.size).then(|| {
            Type::bounded(array.ty().language, inner, Bounds { first, rank: index + 1 }, Some(count))
        })
    };
    let ty = dimensions.iter().enumerate().try_fold(element, wrap).ok_or_else(|| {
        Error::new("this array is not allocated, or its elements are not next to each other")
            .with_hint("print one element")
    })?;
    start.part(Term::Const(0), ty.into())
}
