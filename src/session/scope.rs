//! What a session's expressions see: the stopped thread, its hit, and the script's variables.

use super::actions::register_value;
use super::bindings::LOWEST_ADDRESS;
use super::calls::in_call;
use super::engine::Halt;
use super::interpreter::Interpreter;
use super::watches::Watch;
use crate::arch;
use crate::model::{self, Environment, Error, Moment, Registers, Result, Term};
use crate::sizer::{self, Object, Place, Scope, ScriptScope};
use crate::spec::{Expression, Spec};
use crate::target::{Memory, Program, procfs, thread};

/// How far outside a frame its variables may lie: below the stack pointer, or as arguments above it.
const RED_ZONE: u64 = 128;

/// What `print` and `if` see.
pub struct Now<'a> {
    tid: Option<i32>,
    halt: Option<&'a Halt>,
    registers: Option<Registers>,
    frame: Option<u64>,
    memory: Memory,
    cpu_offset: Option<u64>,
}

impl Environment for Now<'_> {
    fn input(&self, input: model::Input) -> Option<u64> {
        use model::Input::*;
        let stat = || procfs::Stat::read(self.tid?);
        match input {
            Tid => self.tid.map(|tid| tid as u64),
            Pid => procfs::status_number(self.tid?, "Tgid").map(|pid| pid as u64),
            Cpu => stat().map(|stat| stat.cpu.into()),
            CommWord(half) => Some(model::comm_word(stat()?.comm, half)),
            ThreadPointer => thread::thread_pointer(self.tid?),
            FrameAddress => self.frame,
            Register(number) => register_value(self.tid?, self.registers.as_ref()?, number),
            CpuOffset => self.cpu_offset,
        }
    }

    fn load(&self, addr: u64, len: u8) -> Option<u128> {
        self.memory.number(addr, len)
    }

    fn watched(&self, moment: Moment) -> Option<&[Option<u8>]> {
        self.halt.map(|Halt { hit, .. }| if moment == Moment::Old { &hit.old } else { &hit.new }.as_slice())
    }
}

impl ScriptScope for Interpreter {
    fn variable(&self, name: &str) -> Option<Object> {
        let exit =
            self.engine.exit_status.filter(|_| name == "exit").map(|status| Object::integer(status.into()));
        exit.or_else(|| self.variables.get(name).cloned())
    }

    fn hits(&self, watch: u64) -> Option<u64> {
        self.engine.watches.get((watch as usize).checked_sub(1)?).map(|watch| watch.totals.hits)
    }
}

impl Interpreter {
    pub fn current_thread(&self) -> Option<i32> {
        let first = || self.engine.tracer.threads().first().map(|&(_, tid)| tid);
        self.halt.as_ref().map(|halt| halt.hit.tid).or_else(first).or(self.engine.pid())
    }

    /// Runs `work` with the names and the values of this moment.
    fn in_scope<T>(&mut self, work: impl FnOnce(&Scope, &Now) -> Result<T>) -> Result<T> {
        if self.halt.is_none() {
            self.engine.freeze();
        }
        let tid = self.current_thread();
        if let Some(tid) = tid {
            self.engine.tracer.halt(tid);
        }
        let held = tid.and_then(|tid| self.engine.held_thread(tid).ok());
        // Where the hit comes before the instruction, the thread has since been stepped past it.
        let registers =
            self.halt.as_ref().and_then(|halt| halt.registers).or(held.map(|(_, registers)| registers));
        let frame =
            held.zip(registers).and_then(|((id, _), registers)| self.engine.frame_address(id, &registers));
        let id = held.map(|(id, _)| id).or(self.engine.watched_spaces().first().copied());
        let program = id.map_or_else(Program::ended, |id| self.engine.program(id));
        let halt = self.halt.as_ref();
        let mut scope = Scope::new(&program);
        scope.script = Some(&*self);
        (scope.pc, scope.has_thread) = (registers.map(|registers| registers.pc), true);
        scope.watched = halt
            .filter(|halt| halt.hit.access != model::Access::Execute)
            .map(|halt| halt.hit.place.layout.clone());
        let cpu_offset = program.kernel.as_ref().and_then(|kernel| kernel.cpu_offset(0));
        work(&scope, &Now { tid, halt, registers, frame, memory: program.memory.clone(), cpu_offset })
    }

    pub fn with_scope<T>(
        &mut self,
        expr: &Expression,
        work: impl FnOnce(&Scope, &Now) -> Result<T>,
    ) -> Result<T> {
        self.in_scope(work).map_err(|error| expr.blame(error))
    }

    /// If `watch` names variables of the stopped function or of the script, fixes its place now.
    pub fn fix_to_scope(&mut self, watch: &mut Watch) -> Result<()> {
        let spec = watch.spec.clone();
        self.in_scope(|scope, now| {
            // What is wrong with a spec is said when it is placed in the usual way.
            let Ok(mut place) = sizer::place(
                &Scope { has_thread: false, watched: None, ..scope.clone() },
                &spec,
                watch.stops,
            ) else {
                return Ok(());
            };
            let is_data = place.access != model::Access::Execute && !place.is_in_frames();
            let uses_frame = is_data
                && place.sites.iter().any(|site| site.condition.iter().chain([&site.addr]).any(is_of_frame));
            if uses_frame {
                watch.scoped_call = leave_frame(&mut place, &spec, scope, now)?;
            }
            if uses_frame || spec.text().contains('$') || spec.text().contains("hits(") {
                watch.scoped = Some(place.into());
            }
            Ok(())
        })
    }

    pub fn holds(&mut self, condition: &Expression) -> Result<bool> {
        let unreadable = || {
            Error::new("this cannot be evaluated now").with_hint("a pointer may be null, or a divisor zero")
        };
        self.with_scope(condition, |scope, now| {
            Ok(scope.condition(condition)?.evaluate(now).ok_or_else(unreadable)? != 0)
        })
    }

    pub fn number(&mut self, expr: &Expression) -> Result<u64> {
        self.with_scope(expr, |scope, now| match scope.object(&expr.root)?.value(now)? {
            model::Value::Signed(number) => Ok(number as u64),
            model::Value::Unsigned(number) => Ok(number as u64),
            model::Value::Bool(truth) => Ok(truth.into()),
            _ => {
                Err(Error::new("expected a whole number here").with_hint("`list` shows the watches' numbers"))
            }
        })
    }
}

fn is_of_frame(term: &Term) -> bool {
    term.uses(|input| matches!(input, model::Input::FrameAddress | model::Input::Register(_)))
}

/// Makes a place independent of the stopped function's registers. If the place is in that function's
/// frame, gives the thread and the frame address of the one call that it lasts for.
fn leave_frame(place: &mut Place, spec: &Spec, scope: &Scope, now: &Now) -> Result<Option<(i32, u64)>> {
    let (site, registers) = (&mut place.sites[0], now.registers.unwrap_or_default());
    let frame = arch::stack_pointer(&registers).wrapping_sub(RED_ZONE)..now.frame.unwrap_or(0) + RED_ZONE;
    let is_local = is_of_frame(&site.addr)
        && site.addr.loads().is_empty()
        && site.addr.evaluate(now).is_some_and(|addr| frame.contains(&addr));
    // A place that outlives the call takes the function's variables at their present values.
    let present_value = |part: &Term| match part {
        Term::Load { addr, .. } if !addr.loads().is_empty() => None,
        Term::Load { .. } | Term::Input(_) if is_of_frame(part) => part.evaluate(now).map(Term::Const),
        _ => None,
    };
    site.condition = site.condition.as_ref().map(|term| {
        if is_local { in_call(term, &registers, now.frame) } else { term.replaced(&present_value) }
    });
    if is_of_frame(&site.addr) {
        let unset = || {
            Error::new("a pointer on the way is null or unreadable here")
                .with_hint("arm this watch later, when it is set")
        };
        site.addr = Term::Const(
            site.addr
                .evaluate(now)
                .filter(|&addr| addr >= LOWEST_ADDRESS)
                .ok_or_else(|| spec.blame(unset()))?,
        );
    }
    site.call = scope.pc.and_then(|pc| scope.call_at(pc)).filter(|_| is_local);
    Ok(now.tid.zip(now.frame).filter(|_| is_local))
}
