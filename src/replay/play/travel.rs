//! Moves a replay to an earlier moment, or to just before the latest write to some bytes.
//!
//! Going back is running forward from a checkpoint. A [`ReplayMoment`] is the number of entries before it and, if a
//! thread has run since the latest, that thread's state. The latest write is found by running from a recent checkpoint
//! to the present with the bytes watched, and from ever older ones until there is a write on the way.
//!
//! Nothing is reported meanwhile. Afterwards the caller must take in all the threads anew.

use super::checkpoints::{Checkpoint, Checkpoints};
use super::replayer::{Happening, Replayer};
use super::world::SpaceKey;
use crate::arch;
use crate::model::{Addr, Error, Result, Tid};
use crate::replay::format::Point;
use crate::replay::point::Draft;
use crate::sys::debug_registers::DebugRegister;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// How long a thread runs before the search looks up, and how often it keeps a checkpoint of its own.
const STRIDE: Duration = Duration::from_millis(50);
/// Each further attempt begins this many times as far back, and at least a second further.
const BACK_FACTOR: u32 = 4;

#[derive(Clone)]
pub struct ReplayMoment {
    pub entries: u64,
    /// The thread that had run on from there, its state, and the debug register that had just fired if one had.
    within: Option<(Tid, Rc<Point>, Option<DebugRegister>)>,
    /// The checkpoints with a lower serial number, as far as they still exist, lie before the moment.
    checkpoints_made: u64,
}

impl ReplayMoment {
    /// The moment right after an entry.
    pub fn after(entries: u64) -> Self {
        Self { entries, within: None, checkpoints_made: 0 }
    }

    /// The debug register by which the moment is found.
    pub fn trigger(&self) -> Option<DebugRegister> {
        self.within.as_ref()?.2
    }
}

/// The bytes whose writes are looked for.
struct Quarry<'a> {
    slots: &'a [DebugRegister],
    /// The space that they are in, after those that it was forked from. Each counts until the next is made.
    lineage: Vec<SpaceKey>,
    /// The file and the offset of the first, if they lie in shared memory.
    shared: Option<(u64, u64)>,
}

/// A write, by the number of entries before it, and by the number of writes between the latest of those, or a
/// checkpoint, and itself.
#[derive(Clone, Copy)]
struct LocatedWrite {
    entries: u64,
    earlier: u64,
}

pub struct Travel<'a> {
    pub replayer: &'a mut Replayer,
    pub checkpoints: &'a mut Checkpoints,
    /// Returns false to give up.
    pub goes_on: &'a dyn Fn() -> bool,
}

fn shared_place(replayer: &Replayer, space: SpaceKey, slots: &[DebugRegister]) -> Option<(u64, u64)> {
    let addr = Addr::new(slots.first()?.addr);
    let mapping = replayer.world.spaces.get(&space)?.maps.at(addr).filter(|mapping| mapping.shared)?;
    Some((mapping.file.inode, mapping.offset.wrapping_add(addr - mapping.range.addr)))
}

impl Quarry<'_> {
    /// Whether a write in `space`, at the replayer's present moment, would be to the bytes.
    fn is_in(&self, replayer: &Replayer, space: SpaceKey) -> bool {
        let present = self.lineage.iter().rfind(|&&key| key <= replayer.world.cursor.passed);
        present == Some(&space)
            || self.shared.is_some() && shared_place(replayer, space, self.slots) == self.shared
    }
}

impl Travel<'_> {
    /// The present moment. `trigger` is the debug register that has just fired, if one has.
    pub fn here(&mut self, trigger: Option<DebugRegister>) -> Result<ReplayMoment> {
        let (entries, checkpoints_made) = (self.replayer.world.cursor.passed, self.checkpoints.made);
        let mut moment = ReplayMoment { entries, within: None, checkpoints_made };
        if let (Some(tid), true) = (self.replayer.next_to_run()?, self.replayer.world.is_between_entries) {
            self.replayer.clear_stub();
            self.replayer.world.load(tid)?;
            let point = self.describe(tid).ok_or_else(|| super::host::host_failure(nix::Error::ESRCH))?;
            moment.within = Some((tid, point.into(), trigger));
        }
        Ok(moment)
    }

    fn describe(&self, tid: Tid) -> Option<Point> {
        let (thread, space) = (self.replayer.world.threads.get(&tid)?, self.replayer.world.space_of(tid)?);
        let draft = Draft::begin(space.host.tid, &thread.general, &space.host.memory)?;
        // What has changed since an earlier checkpoint is what tells one turn of a loop from another.
        let is_earlier =
            |checkpoint: &&Checkpoint| checkpoint.time + Duration::from_millis(1) < self.checkpoints.time;
        let earlier = self
            .checkpoints
            .list
            .iter()
            .rfind(is_earlier)
            .and_then(|checkpoint| checkpoint.world().spaces.get(&thread.space));
        let older =
            earlier.map_or_else(|| draft.sample_of_zeros(), |earlier| draft.sample_in(&earlier.host.memory));
        let holes = Vec::from_iter(space.checks.arena_range().into_iter().chain([space.program.stub]));
        Some(draft.finish((space.host.tid, &thread.general), &space.host.memory, &older, &holes)?.point)
    }

    /// The index of the latest checkpoint that is known to lie before `moment`.
    fn latest_before(&self, moment: &ReplayMoment) -> Option<usize> {
        self.checkpoints.list.iter().rposition(|checkpoint| {
            match checkpoint.world().cursor.passed.cmp(&moment.entries) {
                std::cmp::Ordering::Equal if checkpoint.world().is_between_entries => {
                    moment.within.is_some() && checkpoint.serial < moment.checkpoints_made
                }
                order => order.is_le(),
            }
        })
    }

    pub fn go_to(&mut self, moment: &ReplayMoment) -> Result<()> {
        self.checkpoints.restore(self.latest_before(moment), self.replayer)?;
        self.run_to(moment, None, |_, _| Ok(true))
    }

    /// Goes to just before the latest write to `slots`, as the thread `tid` sees them from the present moment `now`.
    /// Returns false, and stays at `now`, if there is none.
    pub fn go_before_last_write(
        &mut self,
        now: &ReplayMoment,
        tid: Tid,
        slots: &[DebugRegister],
    ) -> Result<bool> {
        let world = &self.replayer.world;
        let (Some(thread), Some(lineage)) = (world.threads.get(&tid), world.lineage_of(tid)) else {
            return Ok(false);
        };
        let quarry = Quarry { slots, lineage, shared: shared_place(self.replayer, thread.space, slots) };
        let (end, mut start) = (self.checkpoints.time, self.latest_before(now));
        loop {
            let begin = start.map_or(Duration::ZERO, |index| self.checkpoints.list[index].time);
            if let Some((write, mut from)) = self.find_last_write(start, now, &quarry)? {
                self.checkpoints.restore(start, self.replayer)?;
                if let Some(from) = &mut from {
                    Checkpoint::restore(Some(from), self.replayer)?;
                    self.checkpoints.time = from.time;
                }
                self.run_to(&ReplayMoment::after(write.entries), None, |_, _| Ok(true))?;
                let mut left = write.earlier;
                if left > 0 {
                    self.run_to(&ReplayMoment::after(u64::MAX), Some(&quarry), |_, written| {
                        left -= u64::from(written.is_some());
                        Ok(left > 0)
                    })?;
                }
                return Ok(true);
            } else if start.is_none() {
                return Ok(false);
            }
            let distance = (end.saturating_sub(begin) * BACK_FACTOR)
                .max(end.saturating_sub(begin) + Duration::from_secs(1));
            start = self.checkpoints.list.iter().rposition(|checkpoint| checkpoint.time + distance <= end);
        }
    }

    /// Runs from the checkpoint `start` to `now`. Returns the last write on the way, with a checkpoint shortly before
    /// it, unless `start` is that.
    fn find_last_write(
        &mut self,
        start: Option<usize>,
        now: &ReplayMoment,
        quarry: &Quarry,
    ) -> Result<Option<(LocatedWrite, Option<Checkpoint>)>> {
        let time = start.map_or(Duration::ZERO, |index| self.checkpoints.list[index].time);
        Checkpoint::restore(start.map(|index| &mut self.checkpoints.list[index]), self.replayer)?;
        let (began, mut pause) = (Instant::now(), STRIDE);
        // The checkpoint before the last write, a newer one if there is one, and the count of writes since the newest.
        let (mut found, mut before_it, mut newer, mut count) =
            (None, None, None, LocatedWrite { entries: 0, earlier: 0 });
        self.run_to(now, Some(quarry), |replayer, written| {
            if let Some(entries) = written {
                let earlier = if count.entries == entries { count.earlier } else { 0 };
                (found, count) =
                    (Some(LocatedWrite { entries, earlier }), LocatedWrite { entries, earlier: earlier + 1 });
                before_it = newer.take().or(before_it.take());
            }
            if began.elapsed() > pause && replayer.next_to_run()?.is_some() {
                let at = Instant::now();
                if let Ok(checkpoint) = Checkpoint::take(replayer, 0, time + began.elapsed()) {
                    (newer, count.earlier) = (Some(checkpoint), 0);
                }
                pause = began.elapsed() + STRIDE.max(at.elapsed() * 20);
            }
            Ok(true)
        })?;
        Ok(found.map(|write| (write, before_it)))
    }

    /// Runs forward to `moment`. After each piece of work, `visit` is told whether that has written the `quarry`, and
    /// after how many entries. It returns false to stop there. A write that is the moment itself is not told of.
    fn run_to(
        &mut self,
        moment: &ReplayMoment,
        quarry: Option<&Quarry>,
        mut visit: impl FnMut(&mut Replayer, Option<u64>) -> Result<bool>,
    ) -> Result<()> {
        let (mut is_seeking, mut by_kernel) = (false, None);
        loop {
            let (start, entries) = (Instant::now(), self.replayer.world.cursor.passed);
            let within = match &moment.within {
                None if entries >= moment.entries => break,
                within => within.as_ref().filter(|_| entries == moment.entries),
            };
            if !(self.goes_on)() {
                return Err(Error::new("interrupted on the way back"));
            } else if entries > moment.entries {
                return Err(Error::new("the replay has not found its way back to this stop")
                    .with_hint("`restart` begins it anew"));
            } else if let Some((tid, point, None)) =
                within.filter(|_| !std::mem::replace(&mut is_seeking, true))
            {
                self.replayer.seek(*tid, point.clone());
            }
            let trigger = within.and_then(|(.., trigger)| *trigger);
            self.arm(quarry, trigger)?;
            let (tid, happening) = self.replayer.advance(start + STRIDE, false)?;
            let is_here = |replayer: &Replayer| {
                let (Some((_, point, Some(_))), Some(space)) = (within, replayer.world.space_of(tid)) else {
                    return false;
                };
                point.has_registers(&replayer.world.threads[&tid].general)
                    && point.has_state(space.host.tid, &space.host.memory)
            };
            let mut written = None;
            match happening {
                Some(Happening::Arrived) => break,
                Some(Happening::RecordingEnded) => {
                    return Err(self.replayer.source.recording.damaged("it has become shorter"));
                }
                Some(Happening::Trap(_)) => {
                    let fired = self
                        .replayer
                        .world
                        .get(tid)
                        .map(|(thread, _)| std::mem::take(&mut thread.fired))
                        .unwrap_or_default();
                    if arch::TRAPS_BEFORE_ACCESS {
                        self.arm(None, None)?;
                        self.replayer.advance(start + STRIDE, true)?;
                    }
                    if is_here(self.replayer) {
                        break;
                    }
                    written = quarry
                        .filter(|quarry| fired.iter().any(|slot| quarry.slots.contains(slot)))
                        .and(Some(entries));
                }
                // A syscall's writes count once it has returned, as they do for a watch.
                Some(
                    Happening::SyscallExit { .. } | Happening::HandlerEntered | Happening::Exiting { .. },
                ) => {
                    written =
                        by_kernel.take().filter(|_| moment.within.is_some() || entries + 1 < moment.entries);
                }
                _ => {
                    let has_written = self.replayer.world.get(tid).is_some_and(|(thread, _)| {
                        std::mem::take(&mut thread.by_kernel).iter().any(|(_, access)| access.writes())
                    });
                    by_kernel = by_kernel.or(has_written.then_some(entries));
                }
            }
            if quarry.is_none() {
                self.checkpoints.note_running(start.elapsed(), self.replayer);
            }
            if !visit(self.replayer, written)? {
                break;
            }
        }
        self.replayer.world.threads.values_mut().for_each(|thread| thread.debug_registers.clear());
        Ok(())
    }

    /// Sets the debug registers of the thread of the next entry.
    fn arm(&mut self, quarry: Option<&Quarry>, trigger: Option<DebugRegister>) -> Result<()> {
        let Some(entry) = self.replayer.world.cursor.peek()? else { return Ok(()) };
        let Some(space) = self.replayer.world.threads.get(&Tid(entry.tid)).map(|thread| thread.space) else {
            return Ok(());
        };
        let mut registers = Vec::from(
            quarry.filter(|quarry| quarry.is_in(self.replayer, space)).map_or(&[][..], |quarry| quarry.slots),
        );
        registers.extend(trigger.filter(|trigger| !registers.contains(trigger)));
        if let Some((thread, _)) = self.replayer.world.get(Tid(entry.tid)) {
            thread.debug_registers = registers;
        }
        Ok(())
    }
}
