//! The world's uprobes, as a [`HookSource`].
//!
//! Like the real source, this one sets a uprobe once its function is awaited, and gives the function up if the
//! uprobe is refused or is found overwritten. The engine must then have debug registers carry that hook.

use super::Shared;
use crate::arming::{HookSource, Observation, Report, Reports, Source, WantedHooks};
use crate::model::{Error, GapKind, Remark, SpaceId, Tid, Trap, WatchId};
use crate::session::simulation::world::calls::{Probe, Uprobes};
use crate::session::simulation::world::space::Space;
use crate::session::simulation::world::take_refusal;
use crate::target::{Memory, Tasks};
use std::collections::BTreeMap;
use std::rc::Rc;

pub struct FakeHooks {
    world: Shared,
    spaces: BTreeMap<SpaceId, Rc<Space>>,
    /// How many objects a forked child's parent had made.
    inherited: BTreeMap<(SpaceId, WatchId), u64>,
}

fn give_up((space, watch): (SpaceId, WatchId), uprobes: &mut Uprobes, function: usize, out: &mut Reports) {
    uprobes.probes[function] = Probe::GivenUp;
    out.push(Report::HookFailed { space, watch, function, made: uprobes.made });
}

impl FakeHooks {
    pub fn new(world: Shared) -> Self {
        Self { world, spaces: BTreeMap::new(), inherited: BTreeMap::new() }
    }

    /// Gives up the overwritten uprobes of one space, or of all.
    fn check(&self, only: Option<SpaceId>, out: &mut Reports) {
        for (&id, space) in self.spaces.iter().filter(|&(&id, _)| only.is_none_or(|only| only == id)) {
            for (&watch, uprobes) in space.uprobes.borrow_mut().iter_mut() {
                while let Some(function) =
                    uprobes.probes.iter().position(|&probe| probe == Probe::Overwritten)
                {
                    out.push(Report::Remark(Remark::gap(
                        Some(watch),
                        GapKind::Call,
                        "A uprobe was overwritten",
                    )));
                    give_up((id, watch), uprobes, function, out);
                }
            }
        }
    }

    /// Sets the uprobes of one watch that are awaited now.
    fn follow(&self, id: SpaceId, wanted: &WantedHooks, uprobes: &mut Uprobes, out: &mut Reports) {
        let mut world = self.world.borrow_mut();
        uprobes.census = wanted.census;
        for (function, hooked) in wanted.lifecycle.hooked.iter().enumerate() {
            if uprobes.probes[function] != Probe::Unset
                || wanted.unprobed.is_some_and(|unprobed| unprobed.contains(&function))
                || !wanted.lifecycle.is_awaited(hooked, wanted.census)
            {
                continue;
            }
            if take_refusal(&mut world.refusals.uprobes) {
                world.allow_missed_calls();
                give_up((id, wanted.watch), uprobes, function, out);
            } else {
                uprobes.probes[function] = Probe::Set;
            }
        }
    }
}

impl Source for FakeHooks {
    fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks, out: &mut Reports) {
        let (Some(space), mut world) = (tasks.space_of_thread(tid), self.world.borrow_mut()) else { return };
        let (time_ns, pid) = (world.clock, world.thread(tid).pid);
        for (hook, trap) in world.thread(tid).hooks_fired.drain(..) {
            let trap = Trap { time_ns, pid, tid, held: true, ..trap };
            out.push(Report::Observed(Observation::Hook(space, hook, trap.into())));
        }
    }

    fn space_ended(&mut self, space: SpaceId, out: &mut Reports) {
        self.apply(space, None, &[], out);
    }

    fn tick(&mut self, _: &mut Tasks, out: &mut Reports) {
        self.check(None, out);
    }

    fn check_finally(&mut self, only: Option<SpaceId>, _: &Tasks, out: &mut Reports) {
        self.check(only, out);
    }
}

impl HookSource for FakeHooks {
    fn apply(
        &mut self,
        id: SpaceId,
        anchor: Option<(Tid, &Memory)>,
        wanted: &[WantedHooks],
        out: &mut Reports,
    ) -> Vec<(WatchId, Error)> {
        if let Some((_, memory)) = anchor
            && !wanted.is_empty()
        {
            self.spaces.insert(id, self.world.borrow().space_behind(memory));
        }
        self.check(Some(id), out);
        let Some(space) = self.spaces.get(&id) else { return Vec::new() };
        let mut all = space.uprobes.borrow_mut();
        all.retain(|&watch, _| wanted.iter().any(|hooks| hooks.watch == watch));
        for hooks in wanted {
            let made = self.inherited.remove(&(id, hooks.watch)).unwrap_or(0);
            self.follow(
                id,
                hooks,
                all.entry(hooks.watch).or_insert(Uprobes { made, ..Uprobes::default() }),
                out,
            );
        }
        Vec::new()
    }

    fn forked(&mut self, parent: SpaceId, child: SpaceId) {
        let Some(space) = self.spaces.get(&parent) else { return };
        self.inherited
            .extend(space.uprobes.borrow().iter().map(|(&watch, uprobes)| ((child, watch), uprobes.made)));
    }

    fn totals(&self, _: WatchId) -> (u64, u64) {
        (0, 0)
    }

    fn take_traps(&mut self) -> Vec<(WatchId, u64)> {
        Vec::new()
    }
}
