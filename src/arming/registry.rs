//! What each breakpoint id stands for, for as long as one of its traps may still be read.

use crate::model::BreakpointId;
use crate::plan::Assignment;
use rustc_hash::FxHashMap;

struct Entry {
    assignment: Assignment,
    /// How many contexts have it.
    users: usize,
    /// It had none at the last sweep.
    was_unused: bool,
}

#[derive(Default)]
pub struct Registry {
    by_id: FxHashMap<BreakpointId, Entry>,
    shared: FxHashMap<Assignment, BreakpointId>,
    made: u32,
}

impl Registry {
    pub fn get(&self, id: BreakpointId) -> Option<&Assignment> {
        self.by_id.get(&id).map(|entry| &entry.assignment)
    }

    pub fn all(&self) -> impl Iterator<Item = &Assignment> {
        self.by_id.values().map(|entry| &entry.assignment)
    }

    /// An id that every context with an equal assignment shares.
    pub fn acquire_shared(&mut self, assignment: &Assignment) -> BreakpointId {
        if let Some(&id) = self.shared.get(assignment)
            && let Some(entry) = self.by_id.get_mut(&id)
        {
            (entry.users, entry.was_unused) = (entry.users + 1, false);
            return id;
        }
        let id = self.acquire_own(assignment);
        self.shared.insert(assignment.clone(), id);
        id
    }

    /// An id for one context alone, which can be [reassigned](Self::reassign).
    pub fn acquire_own(&mut self, assignment: &Assignment) -> BreakpointId {
        self.made = self.made.wrapping_add(1);
        let entry = Entry { assignment: assignment.clone(), users: 1, was_unused: false };
        self.by_id.insert(BreakpointId(self.made), entry);
        BreakpointId(self.made)
    }

    pub fn reassign(&mut self, id: BreakpointId, assignment: &Assignment) {
        self.by_id.entry(id).and_modify(|entry| entry.assignment = assignment.clone());
    }

    pub fn release(&mut self, id: BreakpointId) {
        self.by_id.entry(id).and_modify(|entry| entry.users -= 1);
    }

    /// Forgets what has been unused since the last sweep. Every trap up to then must have been read.
    pub fn sweep(&mut self) {
        let is_over = |_: &BreakpointId, entry: &mut Entry| {
            std::mem::replace(&mut entry.was_unused, entry.users == 0) && entry.users == 0
        };
        for (id, entry) in self.by_id.extract_if(is_over) {
            if self.shared.get(&entry.assignment) == Some(&id) {
                self.shared.remove(&entry.assignment);
            }
        }
    }
}
