//! A script's map, from whole numbers, pointers or text to values.

use crate::model::{Error, ErrorKind, Result};
use crate::sizer::Object;
use std::collections::BTreeMap;

const MAX_ENTRIES: usize = 1_000_000;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Number(i64),
    Text(Vec<u8>),
}

impl Key {
    /// `key` must have its value by now.
    fn of(key: &Object) -> Result<Self> {
        let number = key
            .constant()
            .filter(|(_, number)| !number.is_float())
            .map(|(bits, _)| Self::Number(bits as i64));
        number.or(key.text().map(|text| Self::Text(text.to_vec()))).ok_or_else(|| {
            Error::new("a key must be a whole number, a pointer or text")
                .with_hint("cast it, or take one member")
        })
    }
}

/// A key that it does not have stands for 0, so an entry that becomes 0 is dropped.
#[derive(Default)]
pub struct Map {
    /// Each key as it was given, and its value.
    entries: BTreeMap<Key, (Object, Object)>,
}

impl Map {
    pub fn get(&self, key: &Object) -> Result<Object> {
        Ok(self.entries.get(&Key::of(key)?).map_or(Object::integer(0), |(_, value)| value.clone()))
    }

    /// `None` if the value is no whole number.
    pub fn number_at(&self, key: u64) -> Option<u64> {
        let Some((_, value)) = self.entries.get(&Key::Number(key as i64)) else { return Some(0) };
        value.constant().filter(|(_, number)| !number.is_float()).map(|(bits, _)| bits)
    }

    pub fn set(&mut self, key: Object, value: Object) -> Result<()> {
        let ordered = Key::of(&key)?;
        if value.constant().is_some_and(|(bits, number)| bits == 0 && !number.is_float()) {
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

    /// In the order of their keys.
    pub fn entries(&self) -> impl Iterator<Item = &(Object, Object)> {
        self.entries.values()
    }
}
