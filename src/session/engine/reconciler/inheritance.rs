//! Arming a target that is not traced, whose threads keep starting and get their parent's breakpoints.
//!
//! A thread that was being made while its parent was armed has all of them, none or some. The kernel
//! tells which only by how many slots the thread has left. Arming it again would report each access twice.

use super::programmer::Programmer;
use super::step::ArmingStep;
use crate::arming::{Anchor, Arming, FreeSlots};
use crate::model::{Context, GapKind, Remark, SpaceId, Tid, WatchId};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// How often to look for new threads, and to start again, before giving up.
const ATTEMPTS: usize = 20;

/// Spaces that fork has made from one another, and that may share breakpoints.
#[derive(Default)]
struct Family {
    members: BTreeSet<SpaceId>,
    /// Some thread has breakpoints that are not its own, so none can be changed for one context alone.
    has_heirs: bool,
    /// How many slots a thread has left without tripline's breakpoints.
    bare: Option<FreeSlots>,
}

/// The last arming of a space whose threads were running.
#[derive(Clone, Copy)]
struct Armed {
    ended_at: u64,
    free: FreeSlots,
}

#[derive(PartialEq, Eq)]
enum Inherited {
    All,
    Nothing,
    Some,
}

#[derive(Default)]
pub struct Inheritance {
    /// Each family under its first space.
    families: FxHashMap<SpaceId, Family>,
    roots: FxHashMap<SpaceId, SpaceId>,
    armed: FxHashMap<SpaceId, Armed>,
    /// Threads that may have been inside `clone` all the while that they were armed.
    may_be_cloning: FxHashSet<Tid>,
    /// Of those threads, as far as there are descriptors to spare.
    anchors: FxHashMap<Tid, Anchor>,
    /// Children that may lack their parent's breakpoints.
    doubtful: Vec<(SpaceId, Tid)>,
    /// Families in which a program may have the breakpoints that were meant for the one before it.
    misarmed: Vec<SpaceId>,
    has_disabled: bool,
}

impl Inheritance {
    fn root(&self, space: SpaceId) -> SpaceId {
        self.roots.get(&space).copied().unwrap_or(space)
    }

    fn family(&mut self, space: SpaceId) -> &mut Family {
        let root = self.root(space);
        self.families.entry(root).or_insert_with(|| Family { members: [root].into(), ..Family::default() })
    }

    pub fn note_disabled(&mut self) {
        self.has_disabled = true;
    }

    pub fn add_heir(
        &mut self,
        time: u64,
        (parent_space, parent): (SpaceId, Tid),
        (space, child): (SpaceId, Tid),
    ) {
        self.roots.insert(space, self.root(parent_space));
        let family = self.family(space);
        family.members.insert(space);
        family.has_heirs = true;
        let Some(&armed) = self.armed.get(&parent_space) else { return };
        self.armed.entry(space).or_insert(armed);
        // A thread that came before the end was found by listing, but a process is known only by its record.
        let is_doubtful =
            if time <= armed.ended_at { space != parent_space } else { self.take_cloning(parent) };
        self.doubtful.extend(is_doubtful.then_some((space, child)));
    }

    fn take_cloning(&mut self, tid: Tid) -> bool {
        self.anchors.remove(&tid);
        self.may_be_cloning.remove(&tid)
    }

    /// Must come before the thread is armed.
    fn anchor(&mut self, tid: Tid, arming: &Arming) {
        if !self.anchors.contains_key(&tid) {
            self.anchors.extend(arming.anchor(tid, self.anchors.len()).map(|anchor| (tid, anchor)));
        }
    }

    pub fn note_exec(&mut self, time: u64, space: SpaceId) {
        if self.armed.get(&space).is_some_and(|armed| time <= armed.ended_at) {
            self.misarmed.push(self.root(space));
        }
    }

    /// Its events stay open, for the sake of the threads that have inherited them.
    pub fn context_ended(&mut self, space: SpaceId, context: Context, arming: &mut Arming) {
        self.family(space).has_heirs = true;
        context.tid().inspect(|&tid| _ = self.take_cloning(tid));
        arming.bequeath(context, self.root(space));
    }

    pub fn space_ended(&mut self, space: SpaceId, arming: &mut Arming) {
        let root = self.root(space);
        self.roots.remove(&space);
        self.armed.remove(&space);
        let Some(family) = self.families.get_mut(&root) else { return };
        family.members.remove(&space);
        if family.members.is_empty() {
            self.families.remove(&root);
            arming.remove_bequests(root);
        }
    }

    pub fn reconcile(
        &mut self,
        outdated: &BTreeSet<SpaceId>,
        placed: &BTreeSet<(SpaceId, WatchId)>,
        programmer: &mut Programmer,
        step: &mut ArmingStep,
    ) {
        let table = step.table;
        if std::mem::take(&mut self.has_disabled) {
            step.sources.registers.retain(
                |purpose| purpose.watch().is_none_or(|it| table.is_enabled(it)),
                step.tasks.threads(),
            );
        }
        // Each family that needs more than it has, with the watches that are new in it.
        let mut growing = BTreeMap::<SpaceId, BTreeSet<WatchId>>::new();
        for &(space, watch) in placed.iter().filter(|(space, _)| table.has_space(*space)) {
            growing.entry(self.root(space)).or_default().insert(watch);
        }
        for root in self.misarmed.drain(..).filter(|root| self.families.contains_key(root)) {
            growing.entry(root).or_default();
        }
        for (space, child) in
            std::mem::take(&mut self.doubtful).into_iter().filter(|(space, _)| table.has_space(*space))
        {
            if !growing.contains_key(&self.root(space))
                && !self.has_inherited_all(space, child, programmer, step)
            {
                growing.entry(self.root(space)).or_default();
            }
        }
        for &space in outdated {
            if !growing.contains_key(&self.root(space)) && !self.family(space).has_heirs {
                programmer.arm_space(space, step);
            }
        }
        for (root, new) in growing {
            self.arm_family(root, &new, programmer, step);
        }
    }

    /// Otherwise its family must start afresh: by now the slots of its other threads prove nothing.
    fn has_inherited_all(
        &mut self,
        space: SpaceId,
        child: Tid,
        programmer: &mut Programmer,
        step: &mut ArmingStep,
    ) -> bool {
        if step.tasks.is_in_exec(space) || self.inherited(space, child, step) == Inherited::All {
            return true;
        }
        let is_process = step.tasks.thread_info(child).is_some_and(|thread| thread.pid.leader() == child);
        let (kind, what) =
            if is_process { (GapKind::Process, "process") } else { (GapKind::Thread, "thread") };
        let cause =
            format!("A {what} was made just as the watches were armed, and ran for a moment without them");
        programmer.remark(Remark::gap(None, kind, cause).about(format!("{what} {child}")));
        false
    }

    fn arm_family(
        &mut self,
        root: SpaceId,
        new: &BTreeSet<WatchId>,
        programmer: &mut Programmer,
        step: &mut ArmingStep,
    ) {
        let members: Vec<SpaceId> =
            self.family(root).members.iter().copied().filter(|&it| step.table.has_space(it)).collect();
        // Threads that are held have nothing in progress.
        if !self.family(root).has_heirs && !step.tasks.threads().traced().is_empty() {
            return members.iter().for_each(|&space| programmer.arm_space(space, step));
        }
        let was_armed =
            |space: &SpaceId| step.table.instances(*space).any(|instance| !new.contains(&instance.watch));
        let (had_watches, mut afresh) = (members.iter().any(was_armed), self.family(root).has_heirs);
        for attempt in 0.. {
            if attempt == ATTEMPTS {
                let cause =
                    "Threads kept starting while the watches were armed, and some may have been missed";
                programmer.remark(Remark::gap(None, GapKind::Thread, cause));
                break;
            }
            if afresh || !had_watches {
                self.withdraw(root, &members, step);
            }
            let mut is_covered = true;
            for &space in &members {
                for tid in step.tasks.contexts(space).iter().filter_map(|context| context.tid()) {
                    self.anchor(tid, &step.sources.registers);
                }
                programmer.arm_space(space, step);
                self.note_armed(space, step);
                is_covered &= programmer.has_failed() || self.cover_newcomers(space, programmer, step);
            }
            if is_covered {
                break;
            }
            afresh = true;
        }
        for watch in
            step.table.enabled().into_iter().filter(|watch| afresh && had_watches && !new.contains(watch))
        {
            let cause = "Every thread had to be armed afresh, and for that moment nothing was seen";
            programmer.remark(Remark::gap(Some(watch), GapKind::Thread, cause));
        }
    }

    /// Takes every breakpoint from the family, and makes each of its threads a context.
    fn withdraw(&mut self, root: SpaceId, members: &[SpaceId], step: &mut ArmingStep) {
        step.sources.registers.remove_bequests(root);
        for &space in members {
            for context in step.tasks.contexts(space).clone() {
                let (memory, threads) = step.tasks.memory_and_threads(space);
                step.sources.registers.apply((context, Default::default()), &[], memory, threads);
            }
        }
        for &space in members {
            for tid in step.tasks.living_non_contexts(space) {
                step.tasks.make_context(space, tid);
            }
        }
        let bare = members.iter().find_map(|&space| free_slots(space, step));
        let family = self.family(root);
        family.bare = bare;
        family.has_heirs = false;
    }

    fn note_armed(&mut self, space: SpaceId, step: &ArmingStep) {
        self.armed
            .extend(free_slots(space, step).map(|free| (space, Armed { ended_at: step.tasks.now(), free })));
        self.may_be_cloning.extend(step.tasks.contexts(space).iter().filter_map(|context| context.tid()));
    }

    /// Arms the threads that have nothing, until no more turn up. Tells whether none had only a part.
    fn cover_newcomers(
        &mut self,
        space: SpaceId,
        programmer: &mut Programmer,
        step: &mut ArmingStep,
    ) -> bool {
        let mut heirs = FxHashSet::default();
        for _ in 0..ATTEMPTS {
            let (listed_at, mut armed_any) = (step.tasks.now(), false);
            for tid in step.tasks.living_non_contexts(space).into_iter().filter(|&tid| heirs.insert(tid)) {
                match self.inherited(space, tid, step) {
                    Inherited::All => self.family(space).has_heirs = true,
                    Inherited::Some => return false,
                    Inherited::Nothing => {
                        step.tasks.make_context(space, tid);
                        self.anchor(tid, &step.sources.registers);
                        programmer.arm(space, [Context::Thread(tid)], step);
                        self.may_be_cloning.insert(tid);
                        armed_any = true;
                    }
                }
            }
            if !armed_any {
                self.armed.entry(space).and_modify(|armed| armed.ended_at = listed_at);
                return true;
            }
        }
        false
    }

    /// A thread that has ended needs nothing more.
    fn inherited(&mut self, space: SpaceId, tid: Tid, step: &ArmingStep) -> Inherited {
        match (step.sources.registers.free_slots(tid), self.armed.get(&space).map(|armed| armed.free)) {
            (None, _) => Inherited::All,
            (free, armed) if free == armed => Inherited::All,
            (free, _) if free == self.family(space).bare => Inherited::Nothing,
            _ => Inherited::Some,
        }
    }
}

/// Of the first of the space's contexts that is still there.
fn free_slots(space: SpaceId, step: &ArmingStep) -> Option<FreeSlots> {
    step.tasks.contexts(space).iter().find_map(|context| step.sources.registers.free_slots(context.tid()?))
}
