//! Where a session's commands stand: at which stop of which thread, and in which of its frames.
//!
//! Expressions are evaluated at this position, as in gdb's selected frame. A snapshot of the thread is kept for a
//! moment, so that a script's loop does not fetch one for each statement. The caller makes a new position at each
//! stop.

use crate::model::{Addr, Error, Record, Registers, Result, Stack, Tid, plural};
use crate::session::{Crashed, Halt, Inspection, LiveFrame, Session, ThreadSnapshot};
use crate::spec::FrameMove;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a snapshot is used again. Fetching one also takes in new hits, which a loop over `hits(N)` waits for
/// where the target cannot be held.
const VIEW_LIFETIME: Duration = Duration::from_millis(2);

/// A stop and a frame. The default is the innermost frame of the first thread, wherever that is.
#[derive(Default)]
pub struct Position {
    /// The hit that has stopped the thread, if one has.
    halt: Option<Halt>,
    crashed: Option<Box<Crashed>>,
    /// The thread that was caught, with its registers then.
    caught: Option<(Tid, Option<Registers>)>,
    chosen: Option<ChosenFrame>,
    /// The view that the last statement had, and when it was fetched.
    view: Option<(Rc<ThreadSnapshot>, Instant)>,
}

/// The frame that `frame`, `up` or `down` has selected.
#[derive(Clone, Copy)]
struct ChosenFrame {
    /// The frame's number as `backtrace` counts, with inlined functions.
    number: usize,
    frame: LiveFrame,
    caller: Option<LiveFrame>,
    /// How many functions that are inlined in that frame lie further in.
    inlined_hidden: usize,
}

/// Where a thread goes on when a call returns, with its stack pointer then.
#[derive(Clone, Copy)]
pub struct ReturnPoint {
    pub tid: Tid,
    pub addr: Addr,
    pub stack_pointer: Addr,
}

impl ReturnPoint {
    /// Whether a thread at the return address has left this very call. A deeper call of the same function returns
    /// to the same address, with a lower stack pointer.
    pub fn is_reached(self, tid: Tid, registers: &Registers) -> bool {
        self.tid == tid && crate::arch::stack_pointer(registers) >= self.stack_pointer
    }
}

impl Position {
    pub fn at_hit(halt: Option<Halt>) -> Self {
        Self { halt, ..Self::default() }
    }

    pub fn at_crash(tid: Tid, crashed: Box<Crashed>) -> Self {
        Self { crashed: Some(crashed), caught: Some((tid, None)), ..Self::default() }
    }

    pub fn in_thread(tid: Tid) -> Self {
        Self { caught: Some((tid, None)), ..Self::default() }
    }

    pub fn after_return(tid: Tid, registers: Registers) -> Self {
        Self { caught: Some((tid, Some(registers))), ..Self::default() }
    }

    pub fn halt(&self) -> Option<&Halt> {
        self.halt.as_ref()
    }

    pub fn crashed(&self) -> Option<&Crashed> {
        self.crashed.as_deref()
    }

    /// The current thread.
    pub fn thread(&self, session: &mut Session) -> Tid {
        self.stopped_thread().or_else(|| session.first_thread()).unwrap_or_default()
    }

    /// The thread that has stopped by itself, if one has.
    fn stopped_thread(&self) -> Option<Tid> {
        self.caught.map(|(tid, _)| tid).or(self.halt().map(|halt| Tid(halt.hit.tid)))
    }

    /// Gives access to the target's variables at this position.
    pub fn inspect<'a>(&'a mut self, session: &'a mut Session) -> Inspection<'a> {
        let view = match &self.view {
            Some((view, fetched)) if fetched.elapsed() < VIEW_LIFETIME => view.clone(),
            _ => {
                let view = self.fetch_view(session);
                self.view = Some((view.clone(), Instant::now()));
                view
            }
        };
        session.script().inspect(view, self.halt())
    }

    /// Makes the next inspection look at the target afresh.
    pub fn forget_view(&mut self) {
        self.view = None;
    }

    fn fetch_view(&self, session: &mut Session) -> Rc<ThreadSnapshot> {
        // At a hit the other threads run on, so that a block does not cost each of them a stop.
        if self.halt.is_none() {
            session.interrupt();
        }
        let tid = self.stopped_thread().or_else(|| session.first_thread());
        let snapshot = session.script().snapshot(tid, self.halt());
        match &self.chosen {
            Some(chosen) => snapshot.in_frame(&chosen.frame, chosen.inlined_hidden).into(),
            None => snapshot.into(),
        }
    }

    /// The stack of the current thread, which must be held.
    pub fn backtrace(&self, session: &mut Session) -> Result<Arc<Stack>> {
        self.halt().map_or_else(|| Ok(self.frames(session)?.1), |halt| Ok(halt.hit.stack.clone()))
    }

    /// The thread's physical frames, and its named stack, in which inlined functions have frames too.
    fn frames(&self, session: &mut Session) -> Result<(Vec<LiveFrame>, Arc<Stack>)> {
        let tid = self.thread(session);
        let mut thread = session.stopped(tid)?;
        let then = self.halt().and_then(|halt| halt.registers).or(self.caught.and_then(|(_, at)| at));
        let (frames, truncated) = thread.frames(&then.unwrap_or(thread.registers()));
        let stack = thread.name_steps(frames.iter().map(|frame| frame.step), truncated);
        Ok((frames, self.halt().map_or(stack, |halt| halt.hit.stack.clone())))
    }

    /// Chooses a frame of the thread, which must be held, and returns the record that shows it.
    pub fn choose(&mut self, session: &mut Session, how: FrameMove, count: Option<u64>) -> Result<Record> {
        let (frames, stack) = self.frames(session)?;
        let (now, count) = (self.chosen.map_or(0, |chosen| chosen.number), count.map(|count| count as usize));
        let number = match how {
            FrameMove::To => Some(count.unwrap_or(now)),
            FrameMove::Up => now.checked_add(count.unwrap_or(1)),
            FrameMove::Down => now.checked_sub(count.unwrap_or(1)),
        };
        let named = stack.frames.shared();
        let missing = || {
            let known = plural(named.len() as u64, "frame");
            Error::new(format!("there is no such frame: this is frame {now} of {known}, which count from 0"))
                .with_hint("`backtrace` shows them")
        };
        let number = number.filter(|&number| number < named.len()).ok_or_else(missing)?;
        let outside = named[..number].iter().filter(|frame| !frame.inlined).count();
        // A hit by a call is shown from the caller on, though the thread is in the callee by then.
        let is_callee = |index: usize| {
            index > 0 && frames.get(index).is_some_and(|frame| frame.step.pc.get() != named[number].addr)
        };
        let index = outside + usize::from(is_callee(outside));
        self.chosen = Some(ChosenFrame {
            number,
            frame: *frames.get(index).ok_or_else(missing)?,
            caller: frames.get(index + 1).copied(),
            inlined_hidden: named[..number].iter().rev().take_while(|frame| frame.inlined).count(),
        });
        Ok(Record::Frame { number, stack })
    }

    /// Where the chosen frame returns to. The thread must be held.
    pub fn return_point(&mut self, session: &mut Session) -> Result<ReturnPoint> {
        if let Record::Frame { number, stack } = self.choose(session, FrameMove::To, None)?
            && let Some(frame) = stack.frames.shared().get(number).filter(|frame| frame.inlined)
        {
            let error = Error::new(format!("{} is inlined, so it never returns", frame.name()));
            return Err(error.with_hint("`up` chooses its caller"));
        }
        let caller = self.chosen.and_then(|chosen| chosen.caller).ok_or_else(|| {
            Error::new("this is the outermost frame that is known").with_hint("`continue` runs on")
        })?;
        let stack_pointer = crate::arch::stack_pointer(&caller.registers);
        Ok(ReturnPoint { tid: self.thread(session), addr: caller.step.pc, stack_pointer })
    }
}
