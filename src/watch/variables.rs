//! A script's variables, which its watches' conditions read at each hit.

use crate::model::{Input, Number, Term, WatchId};
use crate::sizer::{Object, ScriptScope};

#[derive(Default)]
pub struct Variables {
    /// In the order of their first setting, which is their index in a condition.
    all: Vec<(String, Object)>,
}

impl Variables {
    pub fn set(&mut self, name: &str, value: Object) {
        match self.index_of(name) {
            Some(index) => self.all[index].1 = value,
            None => self.all.push((name.to_owned(), value)),
        }
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        self.all.iter().position(|(known, _)| known == name)
    }

    /// A variable's present value as `number`. `None` if that cannot hold it.
    pub fn read(&self, index: usize, number: Number) -> Option<u64> {
        let (value, own) = self.all.get(index)?.1.constant()?;
        let converted = Term::Const(value).convert(own, number);
        let is_exact = converted.clone().convert(number, own) == Term::Const(value);
        let keeps_sign = own.is_float() || number.is_float() || converted == Term::Const(value);
        converted.constant().filter(|_| is_exact && keeps_sign)
    }

    /// Whether `condition` reads the variable at each hit, and can hold its present value.
    pub fn is_followed_by(&self, name: &str, condition: &Term) -> bool {
        condition.uses(|input| {
            matches!(input, Input::Variable { index, number }
                if self.index_of(name) == Some(index) && self.read(index, number).is_some())
        })
    }

    /// The variables as they are now. `hits` has each watch's count.
    pub fn now<'a>(&'a self, hits: &'a dyn Fn(WatchId) -> Option<u64>) -> impl ScriptScope {
        Names { variables: self, hits, at_each_hit: false }
    }

    /// The same as they will be at each hit.
    pub fn at_each_hit<'a>(&'a self, hits: &'a dyn Fn(WatchId) -> Option<u64>) -> impl ScriptScope {
        Names { variables: self, hits, at_each_hit: true }
    }
}

struct Names<'a> {
    variables: &'a Variables,
    hits: &'a dyn Fn(WatchId) -> Option<u64>,
    at_each_hit: bool,
}

impl ScriptScope for Names<'_> {
    fn variable(&self, name: &str) -> Option<Object> {
        let index = self.variables.index_of(name)?;
        let value = &self.variables.all[index].1;
        Some(match value.constant() {
            Some((_, number)) if self.at_each_hit => value.with_value_of(Input::Variable { index, number }),
            _ => value.clone(),
        })
    }

    fn hits(&self, watch: u64) -> Option<Object> {
        let watch = WatchId(u32::try_from(watch).ok().filter(|&number| number > 0)?);
        let count = Object::integer((self.hits)(watch)? as i64);
        Some(if self.at_each_hit { count.with_value_of(Input::Hits(watch)) } else { count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_read_as_another_kind_of_number_only_if_that_holds_it() {
        let read = |value: i64, number| {
            let mut variables = Variables::default();
            variables.set("n", Object::integer(value));
            variables.read(0, number)
        };
        assert_eq!(read(-3, Number::INT), Some(-3i64 as u64));
        assert_eq!(read(3, Number::Float64), Some(3f64.to_bits()));
        assert_eq!(read(1 << 40, Number::INT), None);
        assert_eq!(read(-1, Number::Int { bits: 32, signed: false }), None);
    }
}
