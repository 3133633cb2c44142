//! Translates the thread IDs in page faults into tripline's own.
//!
//! A fault names its thread by the ID in the thread's own pid namespace, which differs from tripline's for a
//! process in a container. A thread can be named only after the caller has introduced it.

use crate::arming::wide::pages::interface::{PageFault, WriteProtection};
use crate::model::Tid;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub struct FaultIds {
    introduced: FxHashSet<Tid>,
    by_inner_id: FxHashMap<i32, Tid>,
}

impl FaultIds {
    pub fn introduce(&mut self, tid: Tid, system: &dyn WriteProtection) {
        if self.introduced.insert(tid) {
            self.by_inner_id.insert(system.id_in_namespace(tid), tid);
        }
    }

    /// The thread that has made a fault, or `None` for a kernel thread or a thread of another process.
    pub fn thread_of(&self, fault: PageFault) -> Option<Tid> {
        self.by_inner_id.get(&fault.thread).copied()
    }

    pub fn forget(&mut self, tid: Tid) {
        if self.introduced.remove(&tid) {
            self.by_inner_id.retain(|_, known| *known != tid);
        }
    }
}
