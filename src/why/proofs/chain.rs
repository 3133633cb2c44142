//! The tree of links that has been found so far, from the symptom's own loads backwards.

use super::history::{Finding, Written};
use super::lead::Lead;
use super::path::little_endian;
use super::slice::Role;
use super::symptom::{Kind, Symptom};
use super::targets::Target;
use super::write::{Facts, Write};

/// How far back a link is followed that does not hold the bad value itself.
const MAX_SIDE_DEPTH: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// It seems to hold the bad value. That is a heuristic, which only decides what is followed first.
    Bad,
    /// The allocator has read it as one of its own records.
    Record,
    /// It has had a part in the failure, and may well be sound.
    Side,
}

#[derive(Clone)]
pub struct Link {
    pub lead: Lead,
    /// The link whose write has read it. `None` if the symptom has.
    pub parent: Option<usize>,
    pub standing: Standing,
    /// `None` until a run has watched it.
    pub finding: Option<Finding>,
    /// What its write was made from has been added, or need not be.
    pub is_expanded: bool,
}

impl Link {
    pub fn target(&self) -> Target {
        Target { range: self.lead.load.range, owner: self.lead.owner }
    }

    pub fn written(&self) -> Option<&Written> {
        if let Some(Finding::Written(written)) = &self.finding { Some(written) } else { None }
    }

    pub fn write(&self) -> Option<&Write> {
        self.written().map(|written| &written.write)
    }

    pub fn facts(&self) -> Option<&Facts> {
        self.write()?.facts.as_deref()
    }

    /// As its writer knows it, or else as its reader does.
    pub fn place(&self) -> Option<&super::naming::Place> {
        self.facts().and_then(|facts| facts.place.as_ref()).or(self.lead.place.as_ref())
    }
}

#[derive(Clone)]
pub struct Chain {
    pub kind: Kind,
    /// The first link is the memory that `why EXPR` has asked about.
    pub is_of_asked_bytes: bool,
    pub links: Vec<Link>,
}

/// Whether the symptom's load can be what is wrong.
fn is_suspect(symptom: &Symptom, lead: &Lead) -> bool {
    let values = || symptom.leads.iter().filter(|it| it.load.role == Role::Value);
    let (is_word, slice) = (lead.load.range.len == 8, &symptom.trail.slice);
    let is_aligned =
        || lead.load.value.as_deref().is_some_and(|value| little_endian(value).is_multiple_of(16));
    lead.load.role == Role::Value
        && symptom.trail.is_whole()
        && match symptom.kind {
            Kind::Access { is_mapped } if lead.points_somewhere => is_mapped && values().count() == 1,
            // Beside a sound pointer it is an index. Otherwise the pointer is what is bad.
            Kind::Access { .. } => {
                is_word || values().all(|it| it.load.range.len != 8 || it.points_somewhere)
            }
            Kind::Heap => {
                is_word
                    && !(lead.points_somewhere && is_aligned())
                    && values().filter(|it| !it.is_metadata).count() == 1
            }
            Kind::Test => !slice.has_counter,
            _ => true,
        }
}

impl Chain {
    pub fn of(symptom: &Symptom) -> Self {
        let link = |lead: &Lead| {
            let standing = match lead.is_metadata {
                true => Standing::Record,
                false if is_suspect(symptom, lead) => Standing::Bad,
                false => Standing::Side,
            };
            Link { lead: lead.clone(), parent: None, standing, finding: None, is_expanded: false }
        };
        let is_of_asked_bytes = symptom.layout.is_some();
        Self { kind: symptom.kind, is_of_asked_bytes, links: symptom.leads.iter().map(link).collect() }
    }

    /// From the symptom's load to link `last`.
    pub fn line_to(&self, last: usize) -> Vec<usize> {
        let mut line: Vec<usize> =
            std::iter::successors(Some(last), |&index| self.links[index].parent).collect();
        line.reverse();
        line
    }

    /// From `root` on, for as long as the next link has the same standing.
    pub fn line_from(&self, root: usize) -> Vec<usize> {
        let next = |&parent: &usize| {
            self.links
                .iter()
                .position(|link| link.parent == Some(parent) && link.standing == self.links[root].standing)
        };
        std::iter::successors(Some(root), next).collect()
    }

    pub fn roots(&self, standing: Standing) -> impl Iterator<Item = usize> {
        (0..self.links.len()).filter(move |&index| {
            self.links[index].parent.is_none() && self.links[index].standing == standing
        })
    }

    /// Adds what the write of link `index` was made from.
    pub fn expand(&mut self, index: usize) {
        self.links[index].is_expanded = true;
        let link = self.links[index].clone();
        let Some((written, facts)) = link.written().zip(link.facts()).filter(|(it, _)| !it.is_leftover)
        else {
            return;
        };
        let allocator = written.write.allocator();
        // Moving a block is the one thing that the allocator does to a program's data.
        let is_move = allocator.as_deref().is_some_and(|name| name.starts_with("realloc"))
            && facts.original().is_some();
        for source in &facts.sources {
            let standing = match (link.standing, &allocator) {
                (Standing::Record, Some(_)) if source.is_metadata => Standing::Record,
                (Standing::Record, _) => continue,
                (_, Some(_)) if !is_move => continue,
                (Standing::Bad, _) if facts.original().is_some() => Standing::Bad,
                _ if self.line_to(index).len() >= MAX_SIDE_DEPTH => continue,
                _ => Standing::Side,
            };
            let mut child = Link {
                lead: source.clone(),
                parent: Some(index),
                standing,
                finding: None,
                is_expanded: false,
            };
            if source.load.range == link.lead.load.range {
                child.finding = before_updates(written, &child.lead, standing == Standing::Bad);
            }
            self.links.push(child);
        }
    }
}

/// The write before one that has only updated the same bytes, which their history has already. Unless
/// `is_exact`, earlier updates of the same kind are passed over.
fn before_updates(written: &Written, lead: &Lead, is_exact: bool) -> Option<Finding> {
    let updates = |write: &&Write| {
        write.facts.as_ref().is_some_and(|it| it.sources.iter().any(|it| it.load.range == lead.load.range))
    };
    let updaters: Vec<_> =
        written.earlier.iter().chain([&written.write]).filter(updates).map(|write| write.pc).collect();
    let mut earlier = written.earlier.clone();
    while !is_exact && earlier.pop_if(|write| updaters.contains(&write.pc)).is_some() {}
    match earlier.pop() {
        Some(write) if is_exact && lead.load.value.as_ref().is_some_and(|value| *value != write.new) => None,
        Some(write) => Some(Finding::Written(Written::new(write, earlier).into())),
        None => Some(Finding::Unwritten).filter(|_| !is_exact),
    }
}
