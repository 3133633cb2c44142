//! The backend `replay` as a [`WideSource`]: has the target check each instance, and passes its findings on.
//!
//! A check is on addresses. Shared memory can also be written at other addresses, so such an instance is compared with a
//! copy too, and what differs is a change. Judging the findings is left to `hits`.

use crate::arming::source::{
    AccessedInstance, Observation, ObservedAccess, Report, Reports, Source, WideSource,
};
use crate::model::{Access, Backend, Error, Instance, InstanceId, Patch, Result, SpaceId, Tid, ValueId};
use crate::plan::{Capabilities, Planner, Wanted};
use crate::target::{Check, CheckChannel, CheckRequest, CheckedAccess, Finding, Tasks};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// The shortest time between two comparisons of shared memory, and how many times as long as one took that must be.
const COMPARISON_PAUSE: (u64, u64) = (50_000_000, 20);

/// Some shared memory, as the accesses that were found account for it.
struct SharedCopy {
    /// The instances on it, each in another space.
    instances: Vec<Rc<Instance>>,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct CheckSource {
    channels: FxHashMap<InstanceId, Rc<CheckChannel>>,
    shared: FxHashMap<ValueId, SharedCopy>,
    next_comparison_ns: u64,
}

fn shared_value(instance: &Instance) -> Option<ValueId> {
    instance.value_id().filter(|value| matches!(value, ValueId::Shared { .. }))
}

impl SharedCopy {
    fn note_write(&mut self, instance: &Instance, write: &CheckedAccess) {
        let range = instance.range.unwrap_or_default();
        for patch in &write.patches {
            for run in
                write.runs.iter().filter_map(|run| run.intersection(range)?.intersection(patch.range()))
            {
                let new = &patch.new[(run.addr - patch.addr) as usize..][..run.len as usize];
                self.bytes[(run.addr - range.addr) as usize..][..new.len()].copy_from_slice(new);
            }
        }
    }

    /// Reports the bytes that differ from the copy, as `instance` sees them.
    fn compare(&mut self, instance: &Rc<Instance>, tasks: &Tasks) -> Option<Report> {
        let range = instance.range?;
        let new =
            tasks.find_space(instance.space)?.memory().vector(range).filter(|new| *new != self.bytes)?;
        let patch = Patch { addr: range.addr, old: std::mem::replace(&mut self.bytes, new.clone()), new };
        let changed = patch.changed_runs().collect();
        let instances = vec![AccessedInstance { instance: instance.clone(), accessed: Vec::new(), changed }];
        Some(Report::Observed(Observation::Access(ObservedAccess::unseen(instances, Box::new(patch)).into())))
    }
}

impl CheckSource {
    fn compare(&mut self, only: Option<SpaceId>, tasks: &Tasks, out: &mut Reports) {
        for copy in self.shared.values_mut() {
            let viewer =
                copy.instances.iter().find(|instance| only.is_none_or(|space| instance.space == space));
            out.extend(viewer.cloned().and_then(|instance| copy.compare(&instance, tasks)));
        }
    }
}

impl Source for CheckSource {
    fn thread_stopped(&mut self, tid: Tid, tasks: &mut Tasks, out: &mut Reports) {
        let Some((space, channel)) = tasks.space_of_thread(tid).zip(tasks.inferior_ref().checks(tid)) else {
            return;
        };
        let findings = channel.take_findings();
        for finding in &findings {
            let (Finding::Access(found), false) = (finding, self.shared.is_empty()) else { continue };
            for instance in found.instances.iter().filter(|_| found.access.writes()) {
                let copy = shared_value(instance).and_then(|value| self.shared.get_mut(&value));
                copy.into_iter().for_each(|copy| copy.note_write(instance, found));
            }
        }
        if !findings.is_empty() {
            out.push(Report::Observed(Observation::Findings(space, findings)));
        }
        if !self.shared.is_empty() && tasks.now() >= self.next_comparison_ns {
            let start = tasks.now();
            self.compare(None, tasks, out);
            self.next_comparison_ns =
                start + COMPARISON_PAUSE.0.max((tasks.now() - start) * COMPARISON_PAUSE.1);
        }
    }

    fn check_finally(&mut self, only: Option<SpaceId>, tasks: &Tasks, out: &mut Reports) {
        self.compare(only, tasks, out);
    }
}

impl WideSource for CheckSource {
    fn backend(&self) -> Backend {
        Backend::Replay
    }

    fn check(&self, can: &Capabilities) -> Result<()> {
        if can.checks_code { Ok(()) } else { Err(Error::new("the target is no replay")) }
    }

    fn add(&mut self, wanted: &Wanted, planner: &Planner, tasks: &mut Tasks) -> Result<()> {
        let instance = &wanted.instance;
        let Some(channel) = tasks.checks_of(instance.space) else { return Ok(()) };
        let (holds, filter) = planner.check_for(wanted);
        channel.request(CheckRequest::Add(Check { instance: instance.clone(), holds, filter }));
        self.channels.insert(instance.id, channel);
        if let Some(value) = shared_value(instance).filter(|_| instance.access() != Access::Read)
            && let Some(bytes) =
                instance.range.and_then(|range| tasks.space(instance.space).memory().vector(range))
        {
            let copy = self.shared.entry(value).or_insert(SharedCopy { instances: Vec::new(), bytes });
            copy.instances.push(instance.clone());
        }
        Ok(())
    }

    fn has(&self, instance: &Instance) -> bool {
        self.channels.contains_key(&instance.id)
    }

    fn remove(&mut self, instance: &Instance, tasks: &Tasks, out: &mut Reports) {
        let Some(channel) = self.channels.remove(&instance.id) else { return };
        channel.request(CheckRequest::Remove(instance.id));
        let Some(value) = shared_value(instance) else { return };
        let Some(copy) = self.shared.get_mut(&value) else { return };
        let own = copy.instances.extract_if(.., |other| **other == *instance).next();
        if copy.instances.is_empty() {
            out.extend(own.and_then(|own| copy.compare(&own, tasks)));
            self.shared.remove(&value);
        }
    }
}
