//! What a run is waited for: a crash, the arrival at `--at`, or the end. And whether two runs have failed alike.

use super::Request;
use super::code::Decoded;
use super::path::Step;
use super::scene::Scene;
use super::symptom::Symptom;
use crate::model::{Error, Pid, Record, Registers, Result, Tid};
use crate::session::{Crashed, Session, Whereabouts};
use crate::spec::Expression;
use crate::target::procfs;
use std::path::PathBuf;
use std::rc::Rc;

/// What the registers can hold.
const MAX_VALUE_BYTES: u64 = 32;

/// A thread that is held at a failure.
pub struct Failure {
    pub pid: Pid,
    pub tid: Tid,
    pub crashed: Option<Box<Crashed>>,
    /// At an arrival, as its hit has them.
    pub registers: Option<Registers>,
}

/// Equal for runs that have failed in the same way.
#[derive(Clone, Debug, PartialEq)]
pub struct Signature {
    pub program: PathBuf,
    details: String,
}

fn ended() -> Error {
    Error::new("the process was killed while it was being looked at")
}

impl Failure {
    /// `trace` has the steps that led to it, if they were seen.
    pub fn symptom(
        &self,
        session: &mut Session,
        request: &Request,
        decoded: &Decoded,
        trace: &[Rc<Step>],
    ) -> Result<Symptom> {
        let mut thread = session.held(self.tid).ok_or_else(ended)?;
        let (frames, _) = thread.frames(&self.registers.unwrap_or(thread.registers()));
        let frames =
            &frames[self.crashed.as_ref().map_or(0, |crashed| crashed.frame).min(frames.len() - 1)..];
        let Some(expr) = &request.expr else {
            let crashed = self.crashed.as_ref().ok_or_else(ended)?;
            return Ok(Symptom::of_crash(
                &mut Scene::new(thread, &frames[0].registers, decoded, trace),
                crashed,
            ));
        };
        // At a crash or at the end, the innermost frames are often the C library's.
        let in_view = if self.registers.is_some() { &frames[..1] } else { frames };
        let mut answers = in_view.iter().enumerate().map(|(index, frame)| {
            let inspection = thread.inspect(frame);
            Ok((inspection.print(expr, false)?, (index, checked(expr, inspection.whereabouts(expr)?)?)))
        });
        let first: Result<_> = answers.next().ok_or_else(ended)?;
        let (record, whereabouts) = first.or_else(|error| answers.find(is_final).unwrap_or(Err(error)))?;
        Ok(Symptom::of_value(
            &mut Scene::new(thread, &frames[0].registers, decoded, trace),
            record,
            whereabouts,
        ))
    }

    /// `symptom` must come from the code alone, as in the first run.
    pub fn signature(&self, symptom: &Symptom) -> Signature {
        let places: Vec<_> = symptom
            .leads
            .iter()
            .map(|lead| lead.load.range)
            .filter(|_| symptom.trail.is_whole())
            .take(1)
            .collect();
        let details = match &symptom.record {
            Record::Crash(crash) => {
                let addresses: Vec<u64> =
                    crash.stack.iter().flat_map(|it| it.frames.iter()).map(|it| it.addr).collect();
                format!("{:?}", (&crash.note, crash.ip, crash.fault_addr, addresses, places))
            }
            value => format!("{:?}", (value, self.crashed.as_ref().map(|it| it.crash.ip), places)),
        };
        Signature { program: procfs::program(self.tid).unwrap_or_default(), details }
    }
}

/// Whether a frame further out need not be asked.
fn is_final<T>(answer: &Result<T>) -> bool {
    !matches!(answer, Err(error) if error.kind() == crate::model::ErrorKind::UnknownName)
}

fn checked(expr: &Expression, whereabouts: Whereabouts) -> Result<Whereabouts> {
    match whereabouts {
        Whereabouts::Memory(range, _) if !(1..=MAX_VALUE_BYTES).contains(&range.len) => {
            let error = Error::new(format!(
                "this is {} bytes, and `why` follows at most {MAX_VALUE_BYTES}",
                range.len
            ));
            Err(expr.blame(error.with_hint("ask about a member, an element, or a slice such as `[0..8]`")))
        }
        fitting => Ok(fitting),
    }
}
