//! What a condition asks of calls that are further out in a stack.

use super::{Explainers, LiveFrame};
use crate::arch;
use crate::model::{Addr, Caller, CallerDatum, Input, Registers, SpaceId, Term, Tid, WhichCall};
use crate::target::Tasks;

/// A held thread's frames, and whether the outer ones could not be found.
type Frames = (Vec<LiveFrame>, bool);

#[derive(Clone, Default)]
pub struct Callers {
    /// The first is the thread that asks.
    threads: Vec<(Tid, Frames)>,
}

impl Callers {
    pub fn of_one(tid: Tid, frames: Frames) -> Self {
        Self { threads: vec![(tid, frames)] }
    }

    /// Unwinds the threads that `condition` asks about, for the thread `own`, which is held with `registers`.
    pub fn for_condition(
        condition: &Term,
        (own, registers): (Tid, &Registers),
        space: SpaceId,
        (tasks, explainers): (&mut Tasks, &mut Explainers),
    ) -> Self {
        let mut callers = Self::default();
        for term in condition.subterms() {
            let Term::Input(Input::OfCaller(Caller { which, .. }, _)) = term else { continue };
            if callers.threads.is_empty() {
                callers = Self::of_one(own, explainers.live_frames(tasks, space, registers));
            }
            if let &WhichCall::At(tid, _) = which
                && callers.threads.iter().all(|(known, _)| *known != tid)
            {
                let is_there = tasks.space_of_thread(tid) == Some(space);
                let held =
                    (is_there && tasks.threads().hold(tid)).then(|| tasks.threads().registers(tid)).flatten();
                let frames = held.map(|registers| explainers.live_frames(tasks, space, &registers));
                callers.threads.push((tid, frames.unwrap_or((Vec::new(), is_there))));
            }
        }
        callers
    }

    /// The frame that the asking thread's call with this frame address returns to.
    pub fn caller_of(&self, frame: Addr) -> Option<&LiveFrame> {
        let (_, (frames, _)) = self.threads.first()?;
        let own = frames.iter().rposition(|it| it.step.frame_address == Some(frame))?;
        frames.get(own + 1).filter(|caller| caller.step.is_return)
    }

    pub fn read(&self, Caller { code, which }: Caller, datum: CallerDatum) -> Option<u64> {
        let call = if let WhichCall::At(tid, address) = which { Some((tid, address)) } else { None };
        let (_, (frames, is_cut)) =
            self.threads.iter().find(|(tid, _)| call.is_none_or(|it| it.0 == *tid))?;
        let is_meant = |frame: &&LiveFrame| {
            code.contains(frame.step.code()) && call.is_none_or(|it| frame.step.frame_address == Some(it.1))
        };
        let Some(LiveFrame { step, registers }) = frames.iter().find(is_meant) else {
            return (datum == CallerDatum::Pc && !is_cut).then_some(0);
        };
        match datum {
            CallerDatum::Pc => Some(step.code().get()),
            CallerDatum::FrameAddress => step.frame_address.map(|address| address.get()),
            CallerDatum::Register(number, kept_until) => {
                let is_kept = !step.is_return
                    || step.pc < kept_until
                    || arch::PRESERVED.iter().any(|&it| u16::from(it) == number);
                registers
                    .general
                    .get(usize::from(number))
                    .copied()
                    .filter(|_| is_kept && usize::from(number) < arch::REGISTER_NAMES.len())
            }
        }
    }
}
