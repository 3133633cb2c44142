//! Switches off a kernel breakpoint that fires too often, before it makes the machine unusable.
//!
//! perf never throttles a period of 1, and the event loop may be busy reading debug files, so the guard has a thread
//! of its own. That thread reads the events' counts into a leaky bucket for each breakpoint, and disables the events
//! of a bucket that overflows. Removing the watch and telling the user are left to the caller.

use super::backend::Events;
use super::event::total_count;
use crate::model::{BreakpointId, Context, Error, Result};
use crate::sys::signals;
use crate::sys::spawn::urgent_thread;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Bucket {
    /// Each CPU's events, and their count at the last check.
    events: FxHashMap<Context, (Events, u64)>,
    /// Hits beyond the allowed rate. One second's worth may build up.
    excess: f64,
}

#[derive(Default)]
struct Buckets {
    by_id: FxHashMap<BreakpointId, Bucket>,
    tripped: Vec<BreakpointId>,
}

pub struct RateGuard(Arc<Mutex<Buckets>>);

/// Runs `work` at every `period` on a thread of the highest priority, for as long as `shared` has an owner.
pub fn repeat_urgently<T: Send + Sync + 'static>(
    shared: &Arc<T>,
    period: Duration,
    mut work: impl FnMut(&T) + Send + 'static,
) -> Result<()> {
    let shared = Arc::downgrade(shared);
    let repeat = move || {
        while shared.upgrade().map(|shared| work(&shared)).is_some() {
            std::thread::sleep(period);
        }
    };
    urgent_thread(repeat).map_err(|error| Error::no_task("a thread", &error))
}

/// Locks `mutex`, even if a thread has panicked while it held the lock.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RateGuard {
    /// Starts the guard's thread. Each breakpoint may fire `rate` times a second, on all CPUs together.
    pub fn start(rate: u64) -> Result<Self> {
        let (buckets, mut last) = (Arc::<Mutex<Buckets>>::default(), Instant::now());
        repeat_urgently(&buckets, PERIOD, move |buckets| {
            let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
            lock(buckets).check(rate as f64, elapsed);
        })?;
        Ok(Self(buckets))
    }

    pub fn add(&self, id: BreakpointId, context: Context, events: &Events) {
        lock(&self.0).by_id.entry(id).or_default().events.insert(context, (events.clone(), 0));
    }

    pub fn remove(&self, id: BreakpointId, context: Context) {
        let by_id = &mut lock(&self.0).by_id;
        by_id.entry(id).or_default().events.remove(&context);
        by_id.retain(|_, bucket| !bucket.events.is_empty());
    }

    /// Takes the breakpoints that have been switched off.
    pub fn take_tripped(&self) -> Vec<BreakpointId> {
        std::mem::take(&mut lock(&self.0).tripped)
    }
}

impl Buckets {
    fn check(&mut self, rate: f64, elapsed: Duration) {
        for (&breakpoint, bucket) in &mut self.by_id {
            let mut hits = 0;
            for (events, seen) in bucket.events.values_mut() {
                let now = total_count(events);
                hits += now.saturating_sub(std::mem::replace(seen, now));
            }
            bucket.excess = (bucket.excess + hits as f64 - rate * elapsed.as_secs_f64()).max(0.0);
            if bucket.excess > rate {
                for event in bucket.events.drain().flat_map(|(_, (events, _))| events) {
                    let _ = event.disable();
                }
                bucket.excess = 0.0;
                self.tripped.push(breakpoint);
                signals::wake();
            }
        }
    }
}
