//! Checkpoints: copies of a replay's past, from which it can be run again.
//!
//! A checkpoint is a fork of every host, so it costs little at first, and at most the hosts' memory in the end. Their
//! number and that memory are bounded. The recent past is asked about most, so the checkpoints that are dropped are
//! those that lie close together for their age. The start of the recording needs none.
//!
//! Every checkpoint lies before the replay's present moment. Going back drops the later ones.

use super::replayer::Replayer;
use super::shared::SharedCopy;
use super::source::no_memory_file;
use super::world::World;
use crate::model::Result;
use crate::replay::format::EntryCursor;
use crate::replay::memory::PAGE;
use std::time::{Duration, Instant};

const MAX_COUNT: usize = 24;
const MAX_HOSTS: usize = 200;
/// The checkpoints take at most one in so many bytes of the machine's memory.
const MEMORY_SHARE: u64 = 8;
/// The shortest time of running between two checkpoints, and how many times as long as one took that must be.
const PAUSE: (Duration, u32) = (Duration::from_millis(200), 50);

pub struct Checkpoint {
    world: World,
    shared: SharedCopy,
    /// Checkpoints are numbered as they are made.
    pub serial: u64,
    /// How long the replay runs from its start to here.
    pub time: Duration,
    /// The most memory that the checkpoint can come to hold.
    bytes: u64,
}

impl Checkpoint {
    pub fn take(replayer: &mut Replayer, serial: u64, time: Duration) -> Result<Self> {
        replayer.clear_stub();
        let (world, shared) = (replayer.world.fork()?, replayer.shared.copy().map_err(no_memory_file)?);
        let resident = |host| {
            std::fs::read_to_string(format!("/proc/{host}/statm"))
                .ok()?
                .split(' ')
                .nth(1)?
                .parse::<u64>()
                .ok()
        };
        let pages: u64 = world.spaces.values().filter_map(|space| resident(space.host.tid)).sum();
        Ok(Self { bytes: pages * *PAGE + shared.bytes(), world, shared, serial, time })
    }

    pub fn world(&self) -> &World {
        &self.world
    }

    /// Puts the replayer where the checkpoint is, or with `None` before the first entry.
    pub fn restore(checkpoint: Option<&mut Self>, replayer: &mut Replayer) -> Result<()> {
        // The old hosts go first, so that their memory is free.
        replayer.replace_world(World::new(EntryCursor::new(replayer.source.recording.clone())));
        let nothing = SharedCopy::default();
        let shared = checkpoint.as_ref().map_or(&nothing, |checkpoint| &checkpoint.shared);
        replayer.shared.restore(shared, &replayer.source).map_err(no_memory_file)?;
        if let Some(checkpoint) = checkpoint {
            replayer.replace_world(checkpoint.world.fork()?);
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Checkpoints {
    /// Oldest first.
    pub list: Vec<Checkpoint>,
    /// The number of checkpoints that have been made.
    pub made: u64,
    /// How long the replay runs from its start to its present moment.
    pub time: Duration,
    next_due: Duration,
}

impl Checkpoints {
    /// Takes in that the replay has run for `elapsed`, and makes a checkpoint if one is due. One that cannot be made,
    /// as at the limit on processes, only makes going back slower.
    pub fn note_running(&mut self, elapsed: Duration, replayer: &mut Replayer) {
        self.time += elapsed;
        if self.time < self.next_due.max(PAUSE.0) || !matches!(replayer.next_to_run(), Ok(Some(_))) {
            return;
        }
        let start = Instant::now();
        if let Ok(checkpoint) = Checkpoint::take(replayer, self.made, self.time) {
            self.made += 1;
            self.list.push(checkpoint);
            self.thin_out();
        }
        self.next_due = self.time + PAUSE.0.max(start.elapsed() * PAUSE.1);
    }

    fn thin_out(&mut self) {
        let budget = nix::sys::sysinfo::sysinfo().map_or(0, |info| info.ram_total()) / MEMORY_SHARE;
        let is_too_much = |list: &[Checkpoint]| {
            list.len() > MAX_COUNT
                || list.iter().map(|checkpoint| checkpoint.bytes).sum::<u64>() > budget
                || list.iter().map(|checkpoint| checkpoint.world.spaces.len()).sum::<usize>() > MAX_HOSTS
        };
        while is_too_much(&self.list) {
            let times = Vec::from_iter(self.list.iter().map(|checkpoint| checkpoint.time));
            self.list.remove(least_needed(&times, self.time));
        }
    }

    /// Goes back to the checkpoint with this index, or with `None` to the start, and drops the later ones.
    pub fn restore(&mut self, index: Option<usize>, replayer: &mut Replayer) -> Result<()> {
        self.list.truncate(index.map_or(0, |index| index + 1));
        self.time = self.list.last().map_or(Duration::ZERO, |checkpoint| checkpoint.time);
        self.next_due = self.time + PAUSE.0;
        Checkpoint::restore(self.list.last_mut(), replayer)
    }
}

/// The index of the checkpoint whose loss leaves the smallest hole for its age. The newest goes only if it is alone.
fn least_needed(times: &[Duration], now: Duration) -> usize {
    let loss = |&index: &usize| {
        let before = index.checked_sub(1).map_or(Duration::ZERO, |before| times[before]);
        (times[index + 1] - before).as_micros() * 1000 / (now - before).as_micros().max(1)
    };
    (0..times.len() - 1).min_by_key(loss).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_long_run_no_moment_is_much_further_from_a_checkpoint_than_from_the_present() {
        let (mut times, end) = (Vec::new(), 20_000);
        for now in (1..=end).map(|count| PAUSE.0 * count) {
            times.push(now);
            if times.len() > MAX_COUNT {
                times.remove(least_needed(&times, now));
            }
        }
        times.insert(0, Duration::ZERO);
        for pair in times.windows(2) {
            assert!(pair[1] - pair[0] <= 2 * (PAUSE.0 * end - pair[1]) + PAUSE.0, "{times:?}");
        }
    }
}
