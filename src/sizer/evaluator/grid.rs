//! The geometry of a Fortran array, which has its own lower bounds and lies in column-major order.
//!
//! The bounds are either fixed in the type or kept in a run-time *descriptor* beside the data pointer. [`Grid`]
//! gives both kinds one form, with terms for the bounds and strides. Applying subscripts is left to `subscripts`.

use super::object::{Object, Storage, with_input};
use crate::model::{Bounds, Descriptor, Dimension, Environment, Error, Input, Kind, Result, Term, Type};
use std::sync::Arc;

/// The elements of an array with bounds.
pub struct Grid {
    pub element: Arc<Type>,
    /// The dimensions, in the order of the subscripts.
    pub dimensions: Vec<Dimension>,
    /// An object that begins at the first element.
    pub start: Object,
    /// Whether the elements along the first dimension are known to be next to each other.
    pub is_contiguous: bool,
}

/// Whether `ty` is an array with bounds, which takes its subscripts in parentheses.
pub fn has_bounds(ty: &Type) -> bool {
    ty.bounds.is_some() || matches!(ty.kind, Kind::Described(_))
}

impl Grid {
    pub fn of(array: &Object) -> Result<Self> {
        if let (Kind::Described(descriptor), Storage::Memory(addr)) = (&array.ty().kind, &array.storage) {
            return Ok(Self::described(descriptor, addr, array));
        }
        let (mut dimensions, mut element) = (Vec::new(), array.ty().clone());
        for _ in 0..array.ty().bounds.map_or(0, |bounds| bounds.rank) {
            let Kind::Array { element: inner, count } = &element.kind else { break };
            let Some(Bounds { first, .. }) = element.bounds else { break };
            let last = |count| Term::Const((first as u64).wrapping_add(count).wrapping_sub(1));
            let upper = count.map_or_else(Term::unknown, last);
            let (lower, stride) = (Term::Const(first as u64), Term::Const(inner.size));
            dimensions.insert(0, Dimension { lower, upper, stride });
            element = inner.clone();
        }
        if dimensions.is_empty() || dimensions.iter().any(|dimension| dimension.stride == Term::Const(0)) {
            let is_plain = dimensions.is_empty() && array.ty().size > 0;
            let hint = match array.ty().kind {
                Kind::Function => "tripline never calls a function of the target",
                _ if is_plain => "outside Fortran, an element is written `a[2]`",
                _ => "watch it by the name that its owner has for it, or as `NAME+OFFSET/LEN`",
            };
            let cause = format!("the elements of {} cannot be found by subscripts", array.describe());
            return Err(Error::new(cause).with_hint(hint));
        }
        Ok(Self { element, dimensions, start: array.clone(), is_contiguous: true })
    }

    /// All the elements, as a plain array with the bounds that the descriptor has at present.
    pub fn with_present_bounds(self, array: &Type, env: &dyn Environment) -> Result<Object> {
        let is_allocated = self.start.bytes(env).is_some_and(|(bytes, _)| !bytes.addr.is_null());
        let wrap = |inner: Arc<Type>, (rank, Dimension { lower, upper, stride }): (usize, &Dimension)| {
            let (first, last) = (lower.evaluate(env)? as i64, upper.evaluate(env)? as i64);
            let count = last.saturating_sub(first).saturating_add(1).max(0) as u64;
            let is_dense = is_allocated && stride.evaluate(env)? == inner.size;
            is_dense.then(|| Type::bounded(array.language, inner, Bounds { first, rank }, Some(count)))
        };
        let ty = (1..).zip(&self.dimensions).try_fold(self.element, wrap).ok_or_else(|| {
            Error::new("this array is not allocated, or its elements are not next to each other")
                .with_hint("print one element")
        })?;
        self.start.part(Term::Const(0), ty.into())
    }

    /// The grid of an array whose descriptor is at `addr`. In the descriptor's terms, `Input::Object` stands for
    /// that address.
    fn described(descriptor: &Descriptor, addr: &Term, array: &Object) -> Self {
        let here = |term: &Term| with_input(term, Input::Object, addr);
        let dimension = |dimension: &Dimension| Dimension {
            lower: here(&dimension.lower),
            upper: here(&dimension.upper),
            stride: here(&dimension.stride),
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
