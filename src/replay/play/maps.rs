//! The mappings of a replayed address space, as the recorded process had them.
//!
//! The host's own list will not do: its files may be copies in memory, and it has no names such as `[heap]`. This list
//! follows the recording's entries, and makes no syscall.

use crate::model::{Addr, AddrRange};
use crate::target::Mapping;
use std::collections::BTreeMap;

/// Mappings by their start address. They never overlap.
#[derive(Clone, Default)]
pub struct RecordedMappings(BTreeMap<Addr, Mapping>);

impl RecordedMappings {
    pub fn at(&self, addr: Addr) -> Option<&Mapping> {
        self.0
            .range(..=addr)
            .next_back()
            .map(|(_, mapping)| mapping)
            .filter(|mapping| mapping.range.contains(addr))
    }

    pub fn overlapping(&self, range: AddrRange) -> impl Iterator<Item = &Mapping> {
        let first = self.at(range.addr).map_or(range.addr, |mapping| mapping.range.addr);
        self.0.range(first..range.end()).map(|(_, mapping)| mapping)
    }

    /// Takes `range` out, and returns the parts that lay in it.
    pub fn remove(&mut self, range: AddrRange) -> Vec<Mapping> {
        let first = self.at(range.addr).map_or(range.addr, |mapping| mapping.range.addr);
        let overlapping = Vec::from_iter(self.0.extract_if(first..range.end(), |_, _| true));
        let mut removed = Vec::new();
        for (_, mapping) in overlapping {
            self.0.extend(mapping.parts_outside(range).map(|part| (part.range.addr, part)));
            if let Some(inside) = mapping.range.intersection(range) {
                removed.push(Mapping {
                    range: inside,
                    offset: mapping.offset.wrapping_add(inside.addr - mapping.range.addr),
                    ..mapping
                });
            }
        }
        removed
    }

    pub fn insert(&mut self, mapping: Mapping) {
        self.remove(mapping.range);
        self.0.insert(mapping.range.addr, mapping);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mapping> {
        self.0.values()
    }

    /// The list that `/proc` would show, in which anonymous neighbours of one kind are merged.
    pub fn merged(&self) -> Vec<Mapping> {
        let mut list: Vec<Mapping> = Vec::new();
        for mapping in self.iter() {
            let kind = |mapping: &Mapping| (mapping.writable, mapping.executable, mapping.has_backing());
            match list.last_mut() {
                Some(last)
                    if last.range.end() == mapping.range.addr
                        && !mapping.has_backing()
                        && (kind(last), &last.path) == (kind(mapping), &mapping.path) =>
                {
                    last.range.len += mapping.range.len;
                }
                _ => list.push(mapping.clone()),
            }
        }
        list
    }
}
