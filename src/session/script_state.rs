//! A script's maps, and the search that sets its built-in variables.

use super::Halt;
use super::engine::Engine;
use super::inspect::{self, Inspection, View};
use crate::model::{Error, Record, Result, Tid, plural};
use crate::sizer::Object;
use crate::target::search;
use std::rc::Rc;

const MAX_FOUND: usize = 1000;

pub struct ScriptState<'a>(pub(super) &'a mut Engine);

impl<'a> ScriptState<'a> {
    /// Inspects the target through the view of an earlier inspection, which takes no system call.
    /// The target must not have been resumed since.
    pub fn inspect_again(self, view: Rc<View>, halt: Option<&'a Halt>) -> Inspection<'a> {
        inspect::with_view(self.0, halt, view)
    }

    /// Makes an empty map, unless the script has that name already.
    pub fn declare_map(self, name: &str) {
        self.0.watches.variables_mut().declare_map(name);
    }

    pub fn set_entry(self, map: &str, key: Object, value: Object) -> Result<()> {
        self.0.watches.variables_mut().set_entry(map, key, value)
    }

    /// In their order.
    pub fn keys(self, map: &str) -> Result<Vec<Object>> {
        let missing = || {
            Error::new(format!("`${map}` is no map")).with_hint(format!("`set ${map}[KEY] = ...` makes one"))
        };
        let map = self.0.watches.variables().map(map).ok_or_else(missing)?;
        Ok(map.entries().map(|(key, _)| key.clone()).collect())
    }

    /// Reports where `needle` lies in the process of `tid`, for as long as `goes_on`.
    pub fn find(self, tid: Tid, needle: &[u8], goes_on: impl Fn() -> bool) -> Result<()> {
        let activity = self.0.activity().clone();
        let Engine { tasks, explainers, reporter, watches, .. } = self.0;
        let space = tasks.space_of_thread(tid).ok_or_else(|| {
            Error::new("there is no process whose memory could be searched")
                .with_hint("search at a stop of a program")
        })?;
        tasks.refresh_mappings(space);
        let (mut found, mut is_whole) = (Vec::new(), true);
        let look = || {
            search(tid, tasks.space(space).memory(), needle, |more| {
                found.extend(more);
                is_whole = found.len() <= MAX_FOUND && goes_on();
                is_whole
            })
        };
        activity.during("searching memory".into(), look).map_err(|error| {
            Error::new(format!("cannot search the memory of process {tid}: {error}"))
                .with_hint("it may have ended")
        })?;
        found.truncate(MAX_FOUND);
        for &addr in &found {
            let (symbol, part) =
                (explainers.name_symbol(tasks, space, addr), explainers.name_data(tasks, space, addr));
            reporter.output().push(Record::Found { addr, symbol, part });
        }
        let count = plural(found.len() as u64, "place");
        let rest = if is_whole { "" } else { ", and the search stopped there; there may be more" };
        reporter.output().note(format!("found in {count}{rest}"));
        watches.variables_mut().set_found(&Vec::from_iter(found.iter().map(|addr| addr.get())))
    }
}
