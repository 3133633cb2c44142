//! A script's map, from whole numbers, pointers or text to values.

use crate::model::{Error, ErrorKind, Result};
use crate::sizer::Object;
use std::collections::BTreeMap;

const MAX_ENTRIES: usize = 1_000_000;

/// A key in the form by which entries are ordered.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum MapKey {
    Number(i64),
    Text(Vec<u8>),
}

fn whole_number(object: &Object) -> Option<u64> {
    object.constant().filter(|(_, number)| !number.is_float()).map(|(bits, _)| bits)
}

impl MapKey {
    /// The key for `key`, which must already have been evaluated.
    fn of(key: &Object) -> Result<Self> {
        let number = whole_number(key).map(|bits| Self::Number(bits as i64));
        number.or(key.text().map(|text| Self::Text(text.to_vec()))).ok_or_else(|| {
            Error::new("a key must be a whole number, a pointer or text")
                .with_hint("cast it, or take one member")
        })
    }
}

/// A map in which a missing key stands for 0. An entry that becomes 0 is therefore dropped.
#[derive(Default)]
pub struct Map {
    /// Each key as it was given, and its value.
    entries: BTreeMap<MapKey, (Object, Object)>,
}

impl Map {
    pub fn get(&self, key: &Object) -> Result<Object> {
        Ok(self.entries.get(&MapKey::of(key)?).map_or(Object::integer(0), |(_, value)| value.clone()))
    }

    /// The value for a numeric key, as a condition reads it. `None` if the value is not a whole number.
    pub fn number_at(&self, key: u64) -> Option<u64> {
        let Some((_, value)) = self.entries.get(&MapKey::Number(key as i64)) else { return Some(0) };
        whole_number(value)
    }

    pub fn set(&mut self, key: Object, value: Object) -> Result<()> {
        let ordered = MapKey::of(&key)?;
        if whole_number(&value) == Some(0) {
            self.entries.remove(&ordered);
        } else if self.entries.len() < MAX_ENTRIES || self.entries.contains_key(&ordered) {
            self.entries.insert(ordered, (key, value));
        } else {
            let error = Error::new(format!("a map may have at most {MAX_ENTRIES} entries"));
            return Err(error
                .with_kind(ErrorKind::LimitReached)
                .with_hint("set those that are done with to 0"));
        }
        Ok(())
    }

    /// The keys with their values, in the order of the keys.
    pub fn entries(&self) -> impl Iterator<Item = &(Object, Object)> {
        self.entries.values()
    }
}
