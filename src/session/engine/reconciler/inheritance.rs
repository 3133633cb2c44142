//! Arms a target that is not traced, whose threads keep starting meanwhile.
//!
//! perf copies a thread's breakpoints into its new threads and children, so nothing need stop. But a thread that was
//! being created while its parent was armed has all of them, none or some, and arming it again would report each access
//! twice. The kernel tells which only by how many debug registers the thread has free, so those are counted. A thread
//! that has none of the breakpoints is armed. If one has some, its whole *family* is armed afresh, which is a gap.
//!
//! The count goes wrong once the kernel has swapped the events of a parent and its child, as it may at a context switch
//! between them. An *anchor*, an event that is not inherited, keeps the parent from swapping meanwhile.
//!
//! When a watch first needs a held thread, the caller traces every thread, and this file is no longer used.

use super::step::ArmingStep;
use crate::arming::{Anchor, Arming, FreeSlots};
use crate::model::{Context, GapKind, Purpose, Remark, SpaceId, Tid, WatchId};
use crate::target::ThreadActivity;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// How often to look for new threads, and to start again, before giving up.
const ATTEMPTS: usize = 20;

/// Spaces that fork has made from one another, and that may share breakpoints.
#[derive(Default)]
struct Family {
    members: BTreeSet<SpaceId>,
    /// True if some thread has inherited breakpoints. None can then be changed for one context alone.
    has_inherited_copies: bool,
    /// How many slots a thread has left without tripline's breakpoints.
    free_when_unarmed: Option<FreeSlots>,
}

/// The last arming of a space whose threads were running.
#[derive(Clone, Copy)]
struct Armed {
    ended_at: u64,
    /// How many slots an armed thread has left.
    free: FreeSlots,
}

/// Which of its parent's breakpoints a new thread has.
#[derive(PartialEq, Eq)]
enum Inherited {
    All,
    Nothing,
    Some,
}

#[derive(Default)]
pub struct Inheritance {
    /// Each family, by its *root*, which is its first space.
    families: FxHashMap<SpaceId, Family>,
    /// The root of each space that was forked.
    roots: FxHashMap<SpaceId, SpaceId>,
    armed: FxHashMap<SpaceId, Armed>,
    /// Threads that may have been inside `clone` all the while that they were armed.
    may_be_cloning: FxHashSet<Tid>,
    /// The anchors of the threads in `may_be_cloning`, as far as there are descriptors to spare.
    anchors: FxHashMap<Tid, Anchor>,
    /// Children that may lack their parent's breakpoints.
    to_check: Vec<(SpaceId, Tid)>,
    /// Families in which a program may have the breakpoints that were meant for the one before it.
    misarmed: Vec<SpaceId>,
    /// True if a watch has been disabled since the last reconciling.
    pub(super) has_disabled: bool,
}

impl Inheritance {
    fn root(&self, space: SpaceId) -> SpaceId {
        self.roots.get(&space).copied().unwrap_or(space)
    }

    fn family(&mut self, space: SpaceId) -> &mut Family {
        let root = self.root(space);
        self.families.entry(root).or_insert_with(|| Family { members: [root].into(), ..Family::default() })
    }

    /// Notes that `child` was created at `time`, and so has whatever breakpoints `parent` had then.
    pub fn child_inherited(&mut self, time: u64, parent: (SpaceId, Tid), child: (SpaceId, Tid)) {
        let ((parent_space, parent), (space, child)) = (parent, child);
        self.roots.insert(space, self.root(parent_space));
        let family = self.family(space);
        family.members.insert(space);
        family.has_inherited_copies = true;
        let Some(&armed) = self.armed.get(&parent_space) else { return };
        self.armed.entry(space).or_insert(armed);
        // A thread that came during the arming was found by listing, but a process is known only by its record.
        if (time <= armed.ended_at && space != parent_space)
            || (time > armed.ended_at && self.take_cloning(parent))
        {
            self.to_check.push((space, child));
        }
    }

    /// Whether the thread may have been inside `clone` while it was armed. That holds for its first child only.
    fn take_cloning(&mut self, tid: Tid) -> bool {
        self.anchors.remove(&tid);
        self.may_be_cloning.remove(&tid)
    }

    /// Anchors a thread, which must not be armed yet.
    fn anchor(&mut self, tid: Tid, arming: &Arming) {
        if !self.anchors.contains_key(&tid) {
            self.anchors.extend(arming.anchor(tid, self.anchors.len()).map(|anchor| (tid, anchor)));
        }
    }

    /// Notes that the process of `space` has called exec at `time`.
    pub fn note_exec(&mut self, time: u64, space: SpaceId) {
        if self.armed.get(&space).is_some_and(|armed| time <= armed.ended_at) {
            self.misarmed.push(self.root(space));
        }
    }

    /// Forgets a context. Its events stay open as long as its family lasts, since closing them would remove their
    /// inherited copies too.
    pub fn context_ended(&mut self, space: SpaceId, context: Context, arming: &mut Arming) {
        self.family(space).has_inherited_copies = true;
        if let Some(tid) = context.tid() {
            self.take_cloning(tid);
        }
        arming.keep_for_descendants(context, self.root(space));
    }

    /// Forgets a space, and closes its family's events if it was the last member.
    pub fn space_ended(&mut self, space: SpaceId, arming: &mut Arming) {
        let root = self.root(space);
        self.roots.remove(&space);
        self.armed.remove(&space);
        let Some(family) = self.families.get_mut(&root) else { return };
        family.members.remove(&space);
        if family.members.is_empty() {
            self.families.remove(&root);
            arming.remove_orphans(root);
        }
    }

    /// Arms the `outdated` spaces. A family that needs more breakpoints than it has, as for the newly `placed`
    /// watches, is armed as a whole.
    pub fn reconcile(
        &mut self,
        outdated: &BTreeSet<SpaceId>,
        placed: &BTreeSet<(SpaceId, WatchId)>,
        step: &mut ArmingStep,
    ) {
        let table = step.table;
        if std::mem::take(&mut self.has_disabled) {
            let is_wanted = |purpose: &Purpose| purpose.watch().is_none_or(|watch| table.is_enabled(watch));
            step.sources.registers.retain(is_wanted, step.tasks.threads());
        }
        // Each family that needs more than it has, with the watches that are new in it.
        let mut growing = BTreeMap::<SpaceId, BTreeSet<WatchId>>::new();
        for &(space, watch) in placed.iter().filter(|(space, _)| table.has_space(*space)) {
            growing.entry(self.root(space)).or_default().insert(watch);
        }
        for root in self.misarmed.drain(..).filter(|root| self.families.contains_key(root)) {
            growing.entry(root).or_default();
        }
        for (space, child) in std::mem::take(&mut self.to_check) {
            let root = self.root(space);
            if table.has_space(space)
                && !growing.contains_key(&root)
                && !self.has_inherited_all(space, child, step)
            {
                growing.entry(root).or_default();
            }
        }
        for &space in outdated {
            if !growing.contains_key(&self.root(space)) && !self.family(space).has_inherited_copies {
                step.arm_space(space);
            }
        }
        for (root, new) in growing {
            self.arm_family(root, &new, step);
        }
    }

    /// Whether `child` has all its parent's breakpoints. If not, that is a gap, and the caller must arm the
    /// family afresh: by now the free slots of its other threads prove nothing.
    fn has_inherited_all(&mut self, space: SpaceId, child: Tid, step: &mut ArmingStep) -> bool {
        if step.tasks.is_in_exec(space) || self.inherited(space, child, step) == Inherited::All {
            return true;
        }
        let is_process = step.tasks.thread_info(child).is_some_and(|thread| thread.pid.leader() == child);
        let (kind, what) =
            if is_process { (GapKind::Process, "process") } else { (GapKind::Thread, "thread") };
        let cause =
            format!("A {what} was made just as the watches were armed, and ran for a moment without them");
        step.account.remarks.push(Remark::gap(None, kind, cause).about(format!("{what} {child}")));
        false
    }

    /// Arms every thread of a family, and starts again whenever one turns out to have only some of the
    /// breakpoints. `new` are the watches that the family did not have before.
    fn arm_family(&mut self, root: SpaceId, new: &BTreeSet<WatchId>, step: &mut ArmingStep) {
        let members: Vec<SpaceId> =
            self.family(root).members.iter().copied().filter(|&space| step.table.has_space(space)).collect();
        // Threads that are held cannot be in the middle of creating another.
        if !self.family(root).has_inherited_copies && !step.tasks.threads().traced().is_empty() {
            return members.iter().for_each(|&space| step.arm_space(space));
        }
        let was_armed =
            |space: &SpaceId| step.table.instances(*space).any(|instance| !new.contains(&instance.watch));
        let (had_watches, mut afresh) =
            (members.iter().any(was_armed), self.family(root).has_inherited_copies);
        for attempt in 0.. {
            if attempt == ATTEMPTS {
                let cause =
                    "Threads kept starting while the watches were armed, and some may have been missed";
                step.account.remarks.push(Remark::gap(None, GapKind::Thread, cause));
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
                step.arm_space(space);
                self.note_armed(space, step);
                is_covered &= step.account.refusal.is_some() || self.cover_newcomers(space, step);
            }
            if is_covered {
                break;
            }
            afresh = true;
        }
        if !afresh || !had_watches {
            return;
        }
        for watch in step.table.enabled().into_iter().filter(|watch| !new.contains(watch)) {
            let cause = "Every thread had to be armed afresh, and for that moment nothing was seen";
            step.account.remarks.push(Remark::gap(Some(watch), GapKind::Thread, cause));
        }
    }

    /// Takes every breakpoint from the family, and makes each of its threads a context.
    fn withdraw(&mut self, root: SpaceId, members: &[SpaceId], step: &mut ArmingStep) {
        step.sources.registers.remove_orphans(root);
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
        let free_when_unarmed = members.iter().find_map(|&space| free_slots(space, step));
        let family = self.family(root);
        family.free_when_unarmed = free_when_unarmed;
        family.has_inherited_copies = false;
    }

    fn note_armed(&mut self, space: SpaceId, step: &ArmingStep) {
        // `clone` never sleeps interruptibly. Checking a child needlessly can cost a gap, because the count of its
        // free slots goes wrong once it has children of its own.
        let is_awake = |&tid: &Tid| step.tasks.threads_ref().activity(tid) != ThreadActivity::Sleeping;
        let threads = step.tasks.contexts(space).iter().filter_map(|context| context.tid());
        self.may_be_cloning.extend(threads.filter(is_awake));
        let armed = free_slots(space, step).map(|free| Armed { ended_at: step.tasks.now(), free });
        self.armed.extend(armed.map(|armed| (space, armed)));
    }

    /// Arms the threads that have no breakpoints, until no more turn up. Returns false if a thread has only some
    /// of them, or if new threads never stop coming.
    fn cover_newcomers(&mut self, space: SpaceId, step: &mut ArmingStep) -> bool {
        let mut checked = FxHashSet::default();
        for _ in 0..ATTEMPTS {
            let (listed_at, mut armed_any) = (step.tasks.now(), false);
            for tid in step.tasks.living_non_contexts(space).into_iter().filter(|&tid| checked.insert(tid)) {
                match self.inherited(space, tid, step) {
                    Inherited::All => self.family(space).has_inherited_copies = true,
                    Inherited::Some => return false,
                    Inherited::Nothing => {
                        step.tasks.make_context(space, tid);
                        self.anchor(tid, &step.sources.registers);
                        step.arm(space, [Context::Thread(tid)]);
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

    /// Tells from its free slots what a thread has inherited. A thread that has ended needs nothing more.
    fn inherited(&mut self, space: SpaceId, tid: Tid, step: &ArmingStep) -> Inherited {
        match (step.sources.registers.free_slots(tid), self.armed.get(&space).map(|armed| armed.free)) {
            (None, _) => Inherited::All,
            (free, armed) if free == armed => Inherited::All,
            (free, _) if free == self.family(space).free_when_unarmed => Inherited::Nothing,
            _ => Inherited::Some,
        }
    }
}

/// The free slots of the first of the space's contexts that is still alive.
fn free_slots(space: SpaceId, step: &ArmingStep) -> Option<FreeSlots> {
    step.tasks.contexts(space).iter().find_map(|context| step.sources.registers.free_slots(context.tid()?))
}
