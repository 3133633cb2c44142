//! What each command of the session language does.

use super::interpreter::{Interpreter, Leave};
use super::watches::Watch;
use crate::arch;
use crate::model::{Error, Record, Result};
use crate::spec::{Command, CommandKind, Expression, Query, Spec, help};
use crate::target::procfs;

impl Interpreter {
    pub fn block(&mut self, commands: &[Command]) -> Result<(), Leave> {
        commands.iter().try_for_each(|command| self.execute(command))
    }

    pub fn execute(&mut self, command: &Command) -> Result<(), Leave> {
        self.perform(command).map_err(|leave| match leave {
            Leave::Failed(error) => Leave::Failed(error.at(command.span).within(&command.source)),
            exit => exit,
        })
    }

    fn perform(&mut self, command: &Command) -> Result<(), Leave> {
        match &command.kind {
            CommandKind::Watch { spec, pin, stops, block } => {
                self.add(Watch::new(Spec::clone(spec), *pin, *stops, block.clone()))?
            }
            CommandKind::Delete(number) => self.switch_off(number, true)?,
            CommandKind::Disable(number) => self.switch_off(number, false)?,
            CommandKind::Enable(number) => self.switch_on(number)?,
            CommandKind::Continue(time) => self.proceed(*time)?,
            CommandKind::Stop => self.stop_requested = true,
            CommandKind::Set { name, value } => {
                let value = self.with_scope(value, |scope, now| scope.object(&value.root)?.captured(now))?;
                self.variables.insert(name.clone(), value);
            }
            CommandKind::If { condition, then, otherwise } => {
                let branch = if self.holds(condition)? { then } else { otherwise };
                self.block(branch)?;
            }
            CommandKind::Assert(condition) => self.assert(condition)?,
            CommandKind::Exit(status) => {
                return Err(Leave::Exit(status.as_ref().map_or(Ok(0), |status| self.number(status))? as i32));
            }
            CommandKind::Core(path) => {
                let tid = self.hold_all();
                self.engine.save_core(tid, path.as_ref())?;
            }
            CommandKind::Gdb => {
                let tid = self.hold_all();
                self.debug = Some(self.engine.leave_stopped(tid)?);
                return Err(Leave::Exit(0));
            }
            CommandKind::Detach => self.detach(),
            CommandKind::Kill => self.kill()?,
            CommandKind::Show(query) => {
                let answer = self.answer(query)?;
                self.engine.out.push(answer);
            }
        }
        Ok(())
    }

    fn assert(&mut self, condition: &Expression) -> Result<(), Leave> {
        if self.holds(condition)? {
            return Ok(());
        }
        let error = condition.blame(Error::new(format!("assertion failed: {}", condition.text())));
        if self.engine.relay.has_prompt {
            return Err(error.into());
        }
        self.engine.out.push(Record::Error(error));
        Err(Leave::Exit(1))
    }

    fn detach(&mut self) {
        self.engine.disarm_all();
        self.engine.detach_threads();
        (self.engine.ended, self.halt) = (true, None);
        self.engine.out.note("detached; the target runs on");
    }

    fn kill(&mut self) -> Result<()> {
        if self.engine.is_kernel() && self.engine.child.is_none() {
            return Err(Error::new("the kernel cannot be killed").with_hint("`exit` ends the session"));
        }
        self.engine.kill();
        self.halt = None;
        self.engine.out.note("killed the target");
        Ok(())
    }

    fn answer(&mut self, query: &Query) -> Result<Record> {
        Ok(match query {
            Query::Print(expr) => self.with_scope(expr, |scope, now| {
                let object = scope.object(&expr.root)?;
                Ok(Record::Value {
                    expr: expr.text().to_owned(),
                    value: object.value(now)?,
                    text: scope.text_behind(&object, now),
                })
            })?,
            Query::Backtrace => {
                let tid = self.hold_all();
                let at_hit = self.halt.as_ref().map(|halt| halt.hit.stack.clone());
                Record::Backtrace {
                    tid,
                    comm: procfs::comm(tid),
                    stack: at_hit.map_or_else(|| self.engine.backtrace(tid), Ok)?,
                }
            }
            Query::Registers => {
                let tid = self.hold_all();
                let (_, registers) = self.engine.held_thread(tid)?;
                Record::Registers(
                    arch::REGISTER_NAMES
                        .into_iter()
                        .zip(registers.general)
                        .chain([(arch::PC_NAME, registers.pc), ("flags", registers.flags)])
                        .collect(),
                )
            }
            Query::Threads => {
                let tid = self.hold_all();
                Record::Threads(self.engine.thread_rows(tid)?)
            }
            Query::Echo(text) => Record::Echo(text.clone()),
            Query::Help(topic) => Record::Echo(help(topic.as_deref())?),
            Query::List => {
                self.engine.drain_all();
                Record::Watches(self.engine.watch_rows())
            }
        })
    }

    fn add(&mut self, mut watch: Watch) -> Result<()> {
        self.engine.freeze();
        self.fix_to_scope(&mut watch)?;
        self.engine.add_watches(vec![watch])
    }

    /// The watch that `number` names, with the target held so that it can be changed.
    fn watch_to_change(&mut self, number: &Expression) -> Result<u32> {
        let number = self.number(number).and_then(|number| self.engine.existing(number))?;
        self.engine.freeze();
        Ok(number)
    }

    fn switch_on(&mut self, number: &Expression) -> Result<()> {
        let number = self.watch_to_change(number)?;
        if self.engine.watch(number).enabled {
            return Ok(());
        }
        self.engine.arm_watches(&[number]).inspect_err(|_| self.engine.disarm(number))
    }

    fn switch_off(&mut self, number: &Expression, deleted: bool) -> Result<()> {
        let number = self.watch_to_change(number)?;
        self.engine.disarm(number);
        self.engine.halts.retain(|halt| halt.hit.place.watch != number);
        let watch = self.engine.watch_mut(number);
        (watch.deleted, watch.ever_armed) = (deleted, true);
        self.engine.announce_disarmed(number, if deleted { "deleted" } else { "disabled" }.into());
        Ok(())
    }
}
