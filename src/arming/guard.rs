//! Switches off a kernel breakpoint that fires too often. perf never throttles a period of 1, and the
//! event loop may be busy reading debug files, so this has a thread of its own.

use super::backend::Events;
use super::total;
use crate::model::{BreakpointId, Context, Error, Result};
use crate::sys::signals;
use crate::sys::spawn::urgent_thread;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};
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
struct State {
    buckets: FxHashMap<BreakpointId, Bucket>,
    tripped: Vec<BreakpointId>,
}

pub struct RateGuard(Arc<Mutex<State>>);

impl RateGuard {
    pub fn start(rate: u64) -> Result<Self> {
        let state = Arc::<Mutex<State>>::default();
        let weak = Arc::downgrade(&state);
        urgent_thread(move || {
            let mut last = Instant::now();
            while let Some(state) = weak.upgrade() {
                let elapsed = std::mem::replace(&mut last, Instant::now()).elapsed();
                if let Ok(mut state) = state.lock() {
                    state.check(rate as f64, elapsed);
                }
                drop(state);
                std::thread::sleep(PERIOD);
            }
        })
        .map_err(|error| Error::no_task("a thread", &error))?;
        Ok(Self(state))
    }

    pub fn add(&self, id: BreakpointId, context: Context, events: &Events) {
        if let Ok(mut state) = self.0.lock() {
            state.buckets.entry(id).or_default().events.insert(context, (events.clone(), 0));
        }
    }

    pub fn remove(&self, id: BreakpointId, context: Context) {
        if let Ok(mut state) = self.0.lock() {
            state.buckets.entry(id).or_default().events.remove(&context);
            state.buckets.retain(|_, bucket| !bucket.events.is_empty());
        }
    }

    pub fn take_tripped(&self) -> Vec<BreakpointId> {
        self.0.lock().map(|mut state| std::mem::take(&mut state.tripped)).unwrap_or_default()
    }
}

impl State {
    fn check(&mut self, rate: f64, elapsed: Duration) {
        for (&breakpoint, bucket) in &mut self.buckets {
            let mut hits = 0;
            for (events, seen) in bucket.events.values_mut() {
                let now = total(events);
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
