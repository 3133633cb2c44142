//! A script's variables and maps, which its watches' conditions read at each hit.
//!
//! A condition refers to a variable by its index, so a new value needs no new breakpoints. The caller places a
//! watch again only if the value no longer fits the type that the condition was built with.

use super::map::Map;
use crate::model::{Error, Input, Number, Result, Term};
use crate::sizer::{Object, ScriptScope};
use rustc_hash::FxHashMap;

/// Who has set a name. A script's own name hides a built-in one, which a command such as `find` sets.
#[derive(Clone, Copy)]
enum Owner {
    Script,
    BuiltIn,
}

/// Values by name. A value's index is its position in the order of first setting, and never changes.
struct Named<T> {
    values: Vec<T>,
    /// The index of each name, for each [`Owner`].
    indexes: [FxHashMap<String, usize>; 2],
}

impl<T> Default for Named<T> {
    fn default() -> Self {
        Self { values: Vec::new(), indexes: Default::default() }
    }
}

impl<T> Named<T> {
    fn index_for(&self, owner: Owner, name: &str) -> Option<usize> {
        self.indexes[owner as usize].get(name).copied()
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        self.index_for(Owner::Script, name).or_else(|| self.index_for(Owner::BuiltIn, name))
    }

    fn has_own(&self, name: &str) -> bool {
        self.index_for(Owner::Script, name).is_some()
    }

    fn set(&mut self, owner: Owner, name: &str, value: T) {
        match self.index_for(owner, name) {
            Some(index) => self.values[index] = value,
            None => {
                self.indexes[owner as usize].insert(name.to_owned(), self.values.len());
                self.values.push(value);
            }
        }
    }
}

/// All the `$names` of a session.
#[derive(Default)]
pub struct Variables {
    all: Named<Object>,
    maps: Named<Map>,
}

impl Variables {
    pub fn set(&mut self, name: &str, value: Object) {
        self.all.set(Owner::Script, name, value);
    }

    /// Sets `$found`, `$found_count` and the map `$found_at`.
    pub fn set_found(&mut self, addresses: &[u64]) -> Result<()> {
        let mut all = Map::default();
        for (index, &addr) in (0..).zip(addresses) {
            all.set(Object::integer(index), Object::address(addr))?;
        }
        self.maps.set(Owner::BuiltIn, "found_at", all);
        self.all.set(Owner::BuiltIn, "found", Object::address(addresses.first().copied().unwrap_or(0)));
        self.all.set(Owner::BuiltIn, "found_count", Object::integer(addresses.len() as i64));
        Ok(())
    }

    /// Makes an empty map, unless the script has that name already.
    pub fn declare_map(&mut self, name: &str) {
        if !self.all.has_own(name) && !self.has_own_map(name) {
            self.maps.set(Owner::Script, name, Map::default());
        }
    }

    pub fn has_own_map(&self, name: &str) -> bool {
        self.maps.has_own(name)
    }

    pub fn map(&self, name: &str) -> Option<&Map> {
        Some(&self.maps.values[self.index_of_map(name)?])
    }

    /// The index of the map `name`, unless a variable of the script hides it.
    fn index_of_map(&self, name: &str) -> Option<usize> {
        if self.all.has_own(name) { None } else { self.maps.index_of(name) }
    }

    pub fn set_entry(&mut self, name: &str, key: Object, value: Object) -> Result<()> {
        let index = self.index_of_map(name).ok_or_else(|| {
            Error::new(format!("`${name}` is no map, and tripline never changes the target's memory"))
                .with_hint("give the map a name of its own")
        })?;
        self.maps.values[index].set(key, value)
    }

    pub fn read_entry(&self, map: usize, key: u64) -> Option<u64> {
        self.maps.values.get(map)?.number_at(key)
    }

    /// A variable's present value, converted to `number`. `None` if the conversion would change it.
    pub fn read(&self, index: usize, number: Number) -> Option<u64> {
        let (value, own) = self.all.values.get(index)?.constant()?;
        let converted = Term::Const(value).convert(own, number);
        let is_exact = converted.clone().convert(number, own) == Term::Const(value);
        let keeps_sign = own.is_float() || number.is_float() || converted == Term::Const(value);
        if is_exact && keeps_sign { converted.constant() } else { None }
    }

    /// Whether `condition` reads the variable at each hit, and can hold its present value.
    pub fn is_followed_by(&self, name: &str, condition: &Term) -> bool {
        condition.uses(|input| {
            matches!(input, Input::Variable { index, number }
                if self.all.index_of(name) == Some(index) && self.read(index, number).is_some())
        })
    }

    /// The variables as constants, with their present values. `hits` gives each watch's count.
    pub fn now<'a>(&'a self, hits: &'a dyn Fn(u32) -> Option<u64>) -> impl ScriptScope {
        Names { variables: self, hits, read: ReadTime::Now }
    }

    /// The variables as inputs, which a condition reads anew at each hit.
    pub fn at_each_hit<'a>(&'a self, hits: &'a dyn Fn(u32) -> Option<u64>) -> impl ScriptScope {
        Names { variables: self, hits, read: ReadTime::AtEachHit }
    }
}

/// When an expression gets a variable's value.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ReadTime {
    Now,
    AtEachHit,
}

/// The variables as the sizer looks them up.
struct Names<'a> {
    variables: &'a Variables,
    hits: &'a dyn Fn(u32) -> Option<u64>,
    read: ReadTime,
}

impl ScriptScope for Names<'_> {
    fn variable(&self, name: &str) -> Option<Object> {
        let index = self.variables.all.index_of(name)?;
        let value = &self.variables.all.values[index];
        Some(match value.constant() {
            Some((_, number)) if self.read == ReadTime::AtEachHit => {
                value.with_value_of(Input::Variable { index, number })
            }
            _ => value.clone(),
        })
    }

    fn entry(&self, name: &str, key: &Object) -> Option<Result<Object>> {
        let map = self.variables.index_of_map(name)?;
        Some(match key.constant() {
            Some(_) if self.read == ReadTime::Now => self.variables.maps.values[map].get(key),
            _ => key.as_key_of(map),
        })
    }

    fn hits(&self, watch: u64) -> Option<Object> {
        let watch = u32::try_from(watch).ok()?;
        let count = Object::integer((self.hits)(watch)? as i64);
        Some(if self.read == ReadTime::AtEachHit { count.with_value_of(Input::Hits(watch)) } else { count })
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
