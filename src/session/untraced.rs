//! Keeps up with the target through the kernel's notices, which is all there is where nothing is traced.

use super::engine::Engine;
use super::space::{Space, SpaceId};
use crate::arming::Context;
use crate::model::{Error, Method};
use crate::target::{Mappings, Memory, SidebandRecord, procfs};

impl Engine {
    /// Under `sample`, the session ends with the first process.
    pub fn end_untraced(&mut self) {
        self.drain_all();
        self.ended = true;
        if self.space_of.keys().any(|&pid| Some(pid) != self.pid() && procfs::live_thread(pid).is_some()) {
            self.blind_spot("Child processes that outlived the first one were not watched after its end.");
        }
    }

    /// The space of a hit's process. For the kernel, any process may turn up.
    pub fn space_of_process(&mut self, pid: i32) -> SpaceId {
        self.space_of.get(&pid).copied().unwrap_or_else(|| {
            let space = Space::for_naming(Mappings::read(&self.images, pid));
            self.add_space(pid, space)
        })
    }

    pub fn apply_notices(&mut self, time: u64) {
        while let Some(notice) = self.notices.next_until(time) {
            match notice {
                SidebandRecord::Mapped { pid, mapping } => {
                    if let Some(&id) = self.space_of.get(&pid) {
                        self.space_mut(id).mappings.add(mapping);
                    }
                }
                SidebandRecord::Overflowed => {
                    let pids: Vec<_> = self.space_of.iter().map(|(&pid, &id)| (pid, id)).collect();
                    for (pid, id) in pids {
                        self.space_mut(id).mappings.refresh(pid);
                    }
                }
                notice if self.is_kernel() || self.method == Method::Sample => self.follow_untraced(notice),
                _ => {}
            }
        }
    }

    /// Keeps up with processes that ptrace does not report on.
    fn follow_untraced(&mut self, notice: SidebandRecord) {
        match notice {
            SidebandRecord::Spawned { pid, tid, parent_pid, parent_tid } => {
                self.comms.extend(self.comms.get(&parent_tid).map(|&comm| (tid, comm)));
                let is_followed = self.is_kernel()
                    || self.space_of.contains_key(&parent_pid)
                        && (pid == parent_pid || self.options.follow_forks);
                self.counts.seats_covered += u64::from(is_followed && !self.is_kernel());
                if pid != parent_pid && is_followed {
                    let parent = self.space_of_process(parent_pid);
                    // By now the child may have run on, or into another program; its memory tells nothing.
                    let space =
                        self.spaces[&parent].forked(Context::Thread(parent_tid), pid, Memory::default());
                    self.add_space(pid, space);
                }
            }
            SidebandRecord::Renamed { pid, tid, comm, by_exec } => {
                self.comms.insert(tid, comm);
                if by_exec && self.is_kernel() {
                    self.add_space(pid, Space::for_naming(Mappings::empty(&self.images, pid)));
                } else if by_exec && self.space_of.contains_key(&pid) {
                    self.lose_to_exec(pid, &procfs::comm_text(&comm));
                }
            }
            SidebandRecord::Ended { pid, tid } => {
                self.comms.remove(&tid);
                if pid == tid
                    && self.pid() != Some(pid)
                    && (self.is_kernel() || procfs::live_thread(pid).is_none())
                {
                    self.leave_space(pid);
                }
            }
            SidebandRecord::Mapped { .. } | SidebandRecord::Overflowed => {}
        }
    }

    fn lose_to_exec(&mut self, pid: i32, name: &str) {
        self.blind_spot(
            "--method sample cannot follow exec, so the programs that the target ran were not watched.",
        );
        if self.pid() != Some(pid) {
            return self.leave_space(pid);
        }
        self.flush_unfinished(|_| true);
        let id = self.space_of[&pid];
        self.space_mut(id).memory = Memory::default();
        self.warn(
            Error::new(format!("the process now runs {name}, where --method sample cannot follow"))
                .with_hint("use --method bpf or ptrace"),
        );
        for number in self.enabled_watches() {
            self.announce_disarmed(number, format!("the process now runs {name}"));
        }
    }
}
