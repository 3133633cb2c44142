//! The table at work: runs triggers, applies their changes, and keeps the journal of them.

use super::announcer::Announcer;
use super::triggers::{self, Effects, Scene};
use super::{Change, Ending, Entry, Surroundings, Table, Trigger, Variables, Watch};
use crate::model::{Context, Error, ErrorKind, GapKind, Remark, Result, SpaceId, WatchId, plural};
use crate::plan::{Wide, admission};
use crate::sizer::{MAX_PLACES, Object};
use crate::spec::ExprKind;
use crate::target::Tasks;
use std::collections::{BTreeMap, BTreeSet};

/// What came of some triggers, beside the changes.
#[derive(Default)]
pub struct Reaction {
    pub remarks: Vec<Remark>,
    pub returns: Vec<super::Return>,
    /// The session cannot begin.
    pub failure: Option<Error>,
}

#[derive(Default)]
pub struct Watches {
    table: Table,
    variables: Variables,
    announcer: Announcer,
    journal: Vec<Entry>,
    /// The watches up to this number come from an earlier session.
    dormant: u32,
}

impl Watches {
    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn variables(&self) -> &Variables {
        &self.variables
    }

    /// For its maps and built-in names. A script's own variable goes through [`set_variable`](Self::set_variable).
    pub fn variables_mut(&mut self) -> &mut Variables {
        &mut self.variables
    }

    pub fn apply(&mut self, change: Change) {
        self.table.apply(change, &mut self.journal);
    }

    /// Runs each trigger on the table as the ones before it have left it.
    pub fn react(&mut self, triggers: Vec<Trigger>, around: &mut Surroundings) -> Reaction {
        let known = self.journal.len();
        let reaction = self.run(triggers, around);
        self.make_room(known, around);
        reaction
    }

    /// Makes wide what no longer fits, after the journal's entries from `known` on.
    fn make_room(&mut self, mut known: usize, around: &mut Surroundings) {
        while around.planner.capabilities().wide != Wide::Off && known < self.journal.len() {
            let mut grown = BTreeMap::<SpaceId, BTreeSet<Option<Context>>>::new();
            for entry in &self.journal[known..] {
                match entry {
                    // A wide instance has a slot kept for it in every thread.
                    Entry::Began { instance, .. } if instance.whole().is_none() => {
                        let owner = instance.owner().filter(|_| !instance.is_wide());
                        grown.entry(instance.space).or_default().insert(owner);
                    }
                    Entry::Placed(space, _) => drop(grown.entry(*space).or_default().insert(None)),
                    _ => {}
                }
            }
            known = self.journal.len();
            self.run(
                grown.into_iter().map(|(space, owners)| Trigger::MakeRoom(space, owners)).collect(),
                around,
            );
        }
    }

    fn run(&mut self, mut triggers: Vec<Trigger>, around: &mut Surroundings) -> Reaction {
        let mut reaction = Reaction::default();
        triggers.reverse();
        while let Some(trigger) = triggers.pop() {
            let Effects { changes, remarks, then, returns, failure } = trigger.run(&mut self.scene(around));
            for change in changes {
                self.apply(change);
            }
            triggers.extend(then.into_iter().rev());
            reaction.remarks.extend(remarks);
            reaction.returns.extend(returns);
            reaction.failure = reaction.failure.or(failure);
        }
        reaction
    }

    /// Places enabled watches in every space. It is enough that one space has the name.
    pub fn place_everywhere(
        &mut self,
        watches: &[WatchId],
        around: &mut Surroundings,
    ) -> Result<Vec<Remark>> {
        let (spaces, mut remarks) = (self.table.spaces(), Vec::new());
        if spaces.is_empty() && !around.target.awaits_processes() {
            return Err(Error::new("the target has ended, so there is nothing to watch")
                .with_hint("start a new session"));
        }
        if watches.len() as u64 > MAX_PLACES {
            let error = Error::new(format!("at most {MAX_PLACES} places can be watched"));
            return Err(error
                .with_kind(ErrorKind::LimitReached)
                .with_hint("watch what holds them, as one place"));
        }
        admission::check_wide(around.planner.capabilities())?;
        let known = self.journal.len();
        for &watch in watches {
            let request = self.table.watch(watch);
            admission::check_request(around.planner.capabilities(), &request.spec, request.stops)?;
        }
        for &space in &spaces {
            if !around.starting && !self.table.needs_loader(space) {
                around.target.catch_up_on_loader(space);
            }
            around.target.refresh_mappings(space);
            around.target.lose_track_of_loader(space);
        }
        for &watch in watches {
            let (mut refusals, mut of_the_dead) = (Vec::new(), Vec::new());
            for &space in &spaces {
                match triggers::place(&mut self.scene(around), space, watch, false) {
                    Ok(effects) => {
                        effects.changes.into_iter().for_each(|change| self.apply(change));
                        remarks.extend(effects.remarks);
                    }
                    // A process that has ended makes no more accesses, so nothing of it is missed.
                    Err(error) if around.target.has_died(space) => of_the_dead.push(error),
                    Err(error) => refusals.push(error),
                }
            }
            if refusals.len() + of_the_dead.len() == spaces.len().max(1) {
                refusals.append(&mut of_the_dead);
                return Err(refusals.swap_remove(0));
            }
            remarks.extend(refusals.into_iter().filter_map(|error| self.missed(watch, &error)));
        }
        spaces.into_iter().try_for_each(|space| triggers::check_room(&self.scene(around), space))?;
        self.make_room(known, around);
        Ok(remarks)
    }

    /// The gap for a process that has a watch's name, and still could not be given the watch.
    fn missed(&self, watch: WatchId, error: &Error) -> Option<Remark> {
        let request = self.table.watch(watch);
        let cause = format!("`{}` could not be armed in some process", request.spec.label());
        (!matches!(error.kind(), ErrorKind::UnknownName | ErrorKind::NoSuchProcess)
            && !request.lasts_one_call())
        .then(|| Remark::gap(Some(watch), GapKind::Process, cause).about(error))
    }

    /// Adds a watch of an earlier session, disabled, without a word to the user.
    pub fn add_dormant(&mut self, watch: Watch, is_deleted: bool) {
        let (id, unheard) = (self.table.next_id(), &mut Vec::new());
        self.table.apply(Change::Add(watch.into()), unheard);
        let disable = Change::Disable { watch: id, reason: None, ending: Ending::Released };
        self.table.apply(if is_deleted { Change::Delete(id) } else { disable }, unheard);
        self.dormant = id.number;
    }

    pub fn take_variables(&mut self, earlier: &mut Self) {
        self.variables = std::mem::take(&mut earlier.variables);
    }

    /// Sets a script variable. Gives the enabled watches whose conditions must be made anew to see that.
    pub fn set_variable(&mut self, name: &str, value: Object) -> Vec<WatchId> {
        self.variables.set(name, value);
        let is_variable = |kind: &ExprKind| matches!(kind, ExprKind::ScriptVariable(other) if other == name);
        let is_outdated = |&watch: &WatchId| {
            let resolved =
                self.table.spaces().into_iter().filter_map(|space| self.table.resolved(space, watch));
            let mut conditions =
                resolved.flat_map(|it| &it.place.sites).filter_map(|site| site.condition.as_ref());
            self.table.watch(watch).spec.condition.as_ref().is_some_and(|it| it.root.contains(&is_variable))
                && conditions.any(|condition| !self.variables.is_followed_by(name, condition))
        };
        self.table.enabled().into_iter().filter(is_outdated).collect()
    }

    /// What has changed since the last call.
    pub fn take_journal(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.journal)
    }

    /// What to tell the user of those changes, once they are armed.
    pub fn announce(&mut self, journal: &[Entry], tasks: &Tasks) -> Vec<super::Announcement> {
        self.announcer.announce(journal, &self.table, tasks)
    }

    /// The error for a watch on objects that has had none. `in_kernel` are the calls that only the kernel
    /// has seen, and the objects that they made.
    fn without_objects(&self, watch: WatchId, in_kernel: (u64, u64)) -> Option<Error> {
        let (spec, tally) = (&self.table.watch(watch).spec, self.table.tally(watch));
        let function =
            spec.object_function().filter(|_| !tally.has_picked && !self.table.is_deleted(watch))?;
        let (why, hint) = match tally.made.max(in_kernel.1) {
            0 if !tally.was_called && in_kernel.0 == 0 => {
                (format!("`{function}` was never called"), "check that the program gets that far")
            }
            0 => (
                format!("no call of `{function}` was seen to have an object, and a null pointer is none"),
                "check that it is the right function",
            ),
            made => (
                format!("--pick chose none of the {} of `{function}`", plural(made, "object")),
                "it is judged at that call, before the caller fills anything in",
            ),
        };
        Some(Error::new(format!("watch {watch} was never armed: {why}")).with_hint(hint))
    }

    /// An error for each watch whose 0 hits mean nothing. `in_kernel` is as for `without_objects`.
    pub fn never_armed(&self, in_kernel: impl Fn(WatchId) -> (u64, u64)) -> Vec<Error> {
        let armed =
            self.table.watches().filter(|&it| it.number > self.dormant && self.announcer.was_ever_armed(it));
        let empty = armed.filter_map(|watch| self.without_objects(watch, in_kernel(watch)));
        let unarmed = self
            .table
            .watches()
            .filter(|&watch| watch.number > self.dormant && !self.announcer.was_ever_armed(watch));
        let error = |watch| {
            let spec = self.table.watch(watch).spec.text();
            Error::new(format!("watch {watch} was never armed: `{spec}` did not come to have an address"))
                .with_hint("check the name after `@`, and that the program gets that far")
        };
        unarmed.map(error).chain(empty).collect()
    }

    fn scene<'a, 'b>(&'a self, around: &'a mut Surroundings<'b>) -> Scene<'a, 'b> {
        Scene { table: &self.table, variables: &self.variables, around }
    }
}
