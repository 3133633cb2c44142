//! The debug registers of one run: a watch for each target, and the waypoints of those that wait for a call.

use super::lead::Owner;
use crate::model::{Addr, AddrRange, Error, Pid, Result, WatchId};
use crate::session::{Session, Watch};
use crate::spec::Spec;
use std::collections::BTreeSet;
use std::path::Path;

/// After this many writes by other calls, bytes on a stack wait for their own function again.
const MAX_STRAYS: u32 = 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    pub range: AddrRange,
    pub owner: Option<Owner>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// For its owner's next call. Bytes on a stack are written all the time by others.
    Waiting,
    Watched {
        strays: u32,
    },
    Dropped,
}

#[derive(Default)]
pub struct Targets {
    all: Vec<(Target, WatchId, State)>,
    processes: BTreeSet<Pid>,
    /// The stepper's.
    other_waypoints: Vec<Addr>,
}

impl Targets {
    /// Watches `targets` in every process that runs `program`, of which there is one now.
    pub fn arm(session: &mut Session, targets: &[Target], program: &Path) -> Result<Self> {
        let mut all = Vec::new();
        for &target in targets {
            let spec = Spec::parse(&format!("mem:{:#x}/{}:w:u", target.range.addr, target.range.len))?;
            let watch = session.add(vec![Watch {
                stops: true,
                program: Some(program.into()),
                ..Watch::new(spec)
            }])?;
            target.owner.inspect(|_| session.disable(watch));
            all.push((
                target,
                watch,
                if target.owner.is_some() { State::Waiting } else { State::Watched { strays: 0 } },
            ));
        }
        Ok(Self { all, ..Self::default() })
    }

    pub fn index_of(&self, watch: WatchId) -> Option<usize> {
        self.all.iter().position(|(_, its, state)| *its == watch && *state != State::Dropped)
    }

    pub fn is_watched(&self, index: usize) -> bool {
        matches!(self.all[index].2, State::Watched { .. })
    }

    pub fn is_dropped(&self, index: usize) -> bool {
        self.all[index].2 == State::Dropped
    }

    pub fn add_process(&mut self, session: &mut Session, pid: Pid) -> Result<()> {
        self.processes.insert(pid);
        session.set_waypoints(pid, self.waypoints())
    }

    pub fn remove_process(&mut self, pid: Pid) {
        self.processes.remove(&pid);
    }

    pub fn has_process(&self, pid: Pid) -> bool {
        self.processes.contains(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = Pid> {
        self.processes.iter().copied()
    }

    fn waypoints(&self) -> Vec<Addr> {
        let waiting = self.all.iter().filter(|(.., state)| *state == State::Waiting);
        let entries = waiting.filter_map(|(target, ..)| target.owner).map(|owner| owner.entry);
        entries.chain(self.other_waypoints.iter().copied()).collect::<BTreeSet<_>>().into_iter().collect()
    }

    fn renew_waypoints(&self, session: &mut Session) -> Result<()> {
        self.processes.iter().try_for_each(|&pid| session.set_waypoints(pid, self.waypoints()))
    }

    pub fn set_other_waypoints(&mut self, session: &mut Session, addresses: Vec<Addr>) -> Result<()> {
        if self.other_waypoints == addresses {
            return Ok(());
        }
        self.other_waypoints = addresses;
        self.renew_waypoints(session)
    }

    /// Whether some target waits for the function that begins at `pc`.
    pub fn awaits(&self, pc: Addr) -> bool {
        self.all.iter().any(|(target, _, state)| {
            *state == State::Waiting && target.owner.is_some_and(|it| it.entry == pc)
        })
    }

    /// A call has begun. Gives the targets that are watched from now on.
    pub fn open(&mut self, session: &mut Session, owner: Owner) -> Result<Vec<usize>> {
        let is_its =
            |&index: &usize| self.all[index].2 == State::Waiting && self.all[index].0.owner == Some(owner);
        let opened: Vec<usize> = (0..self.all.len()).filter(is_its).collect();
        opened.iter().for_each(|&index| self.all[index].2 = State::Watched { strays: 0 });
        self.renew_waypoints(session)?;
        opened.iter().try_for_each(|&index| session.enable(self.all[index].1)).map(|()| opened)
    }

    /// Some other call has written the target's bytes.
    pub fn note_stray(&mut self, session: &mut Session, index: usize) -> Result<()> {
        let (_, watch, state) = &mut self.all[index];
        match state {
            State::Watched { strays } if *strays < MAX_STRAYS => *strays += 1,
            _ => {
                *state = State::Waiting;
                session.disable(*watch);
                return self.renew_waypoints(session);
            }
        }
        Ok(())
    }

    pub fn drop_target(&mut self, session: &mut Session, index: usize) -> Result<()> {
        self.all[index].2 = State::Dropped;
        session.disable(self.all[index].1);
        self.renew_waypoints(session)
    }
}

pub fn too_few_registers() -> Error {
    Error::new("there are too few debug registers for this value")
        .with_hint("ask about a smaller part, or give --at a place that is not inlined so often")
}
