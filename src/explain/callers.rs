//! Gives a condition the registers and frame addresses of calls that are further out in a stack.
//!
//! A condition may name a caller's variable, in the thread of the hit or in one call of another thread. The stacks
//! that it needs are unwound once, before it is evaluated, and other threads are held for that. The caller
//! evaluates the condition, and releases the threads.

use super::{LiveFrame, TargetView};
use crate::arch;
use crate::model::{Addr, Caller, CallerDatum, Input, Registers, SpaceId, Term, Tid, WhichCall};

/// A held thread's frames, and whether the outer ones could not be found.
type ThreadFrames = (Vec<LiveFrame>, bool);

/// The stacks that one evaluation of a condition may read.
#[derive(Clone, Default)]
pub struct Callers {
    /// The frames of each thread that was unwound. The first is the thread for which the condition is evaluated.
    threads: Vec<(Tid, ThreadFrames)>,
}

impl Callers {
    /// The stacks for a condition that asks only about a thread whose frames are already known.
    pub fn of_one(tid: Tid, frames: ThreadFrames) -> Self {
        Self { threads: vec![(tid, frames)] }
    }

    /// Unwinds the threads that `condition` asks about. It is evaluated for the thread `own`, which is held with
    /// `registers`.
    pub fn for_condition(
        condition: &Term,
        (own, registers): (Tid, &Registers),
        space: SpaceId,
        target: &mut TargetView,
    ) -> Self {
        let mut callers = Self::default();
        for term in condition.subterms() {
            let Term::Input(Input::OfCaller(Caller { which, .. }, _)) = term else { continue };
            if callers.threads.is_empty() {
                callers = Self::of_one(own, target.explain(space).live_frames(registers));
            }
            if let &WhichCall::At(tid, _) = which
                && callers.threads.iter().all(|(known, _)| *known != tid)
            {
                let is_there = target.space_of_thread(tid) == Some(space);
                let frames = if is_there && let Some(registers) = target.stop_and_read_registers(tid) {
                    target.explain(space).live_frames(&registers)
                } else {
                    // A thread that has gone has no calls, and those of one that cannot be held are not known.
                    (Vec::new(), is_there)
                };
                callers.threads.push((tid, frames));
            }
        }
        callers
    }

    /// The caller of the first thread's call that has the canonical frame address `frame`.
    pub fn caller_of(&self, frame: Addr) -> Option<&LiveFrame> {
        let (_, (frames, _)) = self.threads.first()?;
        let own = frames.iter().rposition(|own| own.step.frame_address == Some(frame))?;
        frames.get(own + 1).filter(|caller| caller.step.is_return)
    }

    /// Reads `datum` from the innermost matching call of the function at `code`. `None` if the value is not known.
    /// If the whole stack has no such call, the program counter reads as 0.
    pub fn read(&self, Caller { code, which }: Caller, datum: CallerDatum) -> Option<u64> {
        let call = if let WhichCall::At(tid, address) = which { Some((tid, address)) } else { None };
        let (_, (frames, is_truncated)) =
            self.threads.iter().find(|(tid, _)| call.is_none_or(|(wanted, _)| wanted == *tid))?;
        let is_meant = |frame: &&LiveFrame| {
            code.contains(frame.step.code())
                && call.is_none_or(|(_, address)| frame.step.frame_address == Some(address))
        };
        let Some(LiveFrame { step, registers }) = frames.iter().find(is_meant) else {
            return (datum == CallerDatum::Pc && !is_truncated).then_some(0);
        };
        match datum {
            CallerDatum::Pc => Some(step.code().get()),
            CallerDatum::FrameAddress => step.frame_address.map(|address| address.get()),
            CallerDatum::Register(number, kept_until) => {
                // In a caller, a scratch register counts only where the variable's location holds across the call.
                let is_kept = !step.is_return
                    || step.pc < kept_until
                    || arch::PRESERVED.iter().any(|&preserved| u16::from(preserved) == number);
                let number = usize::from(number);
                (is_kept && number < arch::REGISTER_NAMES.len()).then(|| registers.general[number])
            }
        }
    }
}
