//! Builds the `tripline watch` command that stops the program at the culprit.
//!
//! A trace tells how often the culprit's instruction had run before, so the command is a breakpoint there that skips
//! those runs. Without a trace, the command watches the same bytes with a condition on the written value, and skips the
//! earlier writes of that value. It then names a global variable where it can, and otherwise gives the address.

use super::links::Narrator;
use crate::model::{Addr, Stack, Value};
use crate::why::proofs::{Link, PastWrite, little_endian};

/// A command, and a hint that says what it needs or why there is none.
type Closing = (Option<String>, Option<String>);

const HOW_TO_KEEP: &str =
    "add `--save FILE` to keep the recording, and to get a command that opens this very run there";

impl Narrator<'_> {
    /// The command for the write of `link`.
    pub(super) fn watch_command(&self, link: &Link) -> Closing {
        let Some(write) = link.write() else { return (None, None) };
        if let Some(earlier_runs) = write.earlier_runs {
            return self.command_at(write.pc, earlier_runs);
        }
        let range = link.read.load.range;
        let spec = match self.spec_by_name(link, write) {
            Some(spec) => spec,
            None if self.runs.addresses_may_vary => {
                let hint = "its address may differ from run to run, so no `tripline watch` command is given";
                return (None, Some(hint.into()));
            }
            None if range.len.is_power_of_two() && range.len <= 8 => {
                format!("mem:{:#x}/{}:w if new == {:#x}", range.addr, range.len, little_endian(&write.new))
            }
            None => return (None, None),
        };
        let (command, hint) = self.command_with(&spec, write.ordinal_of_value.saturating_sub(1));
        let needs_root = "only root sees a system call's write as a hit; give the command the same input";
        (
            command,
            if write.by_syscall && self.runs.recording.is_none() { Some(needs_root.into()) } else { hint },
        )
    }

    /// The command for the instruction at `pc`, which the failing process had run `earlier_runs` times before.
    pub(super) fn command_at(&self, pc: Addr, earlier_runs: u64) -> Closing {
        let program = self.runs.later_program.as_ref().and_then(|path| path.file_name());
        let spec = format!(
            "mem:{pc:#x}{}:x",
            program.map(|name| format!("@{}", name.to_string_lossy())).unwrap_or_default()
        );
        match self.runs.pid.filter(|_| self.runs.recording.is_some()) {
            Some(pid) => self.command_with(&format!("{spec} if pid == {pid}"), earlier_runs),
            None if self.runs.addresses_may_vary => (None, Some(HOW_TO_KEEP.into())),
            None => self.command_with(&spec, earlier_runs),
        }
    }

    /// The command for the first time that the program gets to the line of the innermost frame.
    pub(super) fn command_at_line(&self, stack: &Stack) -> Closing {
        let Some(frame) = stack.frames.first() else { return (None, None) };
        let spec = frame.line.map(|_| frame.location()).or(frame.function.clone());
        spec.map_or((None, None), |spec| self.command_with(&spec, 0))
    }

    fn command_with(&self, spec: &str, skipped: u64) -> Closing {
        let skip = (skipped > 0).then(|| format!("--skip={skipped}"));
        let start = ["tripline", "watch", spec].into_iter();
        if let Some(recording) = &self.runs.recording {
            let file = recording.to_string_lossy();
            let words = start.chain(skip.as_deref()).chain(["--on-hit", "gdb", "--replay", &file]);
            return (shlex::try_join(words).ok(), None);
        }
        let options = start.chain(["--no-aslr"]).chain(skip.as_deref()).chain(["--on-hit", "stop", "--"]);
        let needs = [
            self.runs.had_input.then_some("give the command the same standard input"),
            (self.runs.replays > 0).then_some(HOW_TO_KEEP),
        ];
        let needs = needs
            .into_iter()
            .flatten()
            .map(String::from)
            .reduce(|first, second| format!("{first}, or {second}"));
        (shlex::try_join(options.chain(self.runs.command.iter().map(String::as_str))).ok(), needs)
    }

    /// The spec and its condition, if the bytes are a global integer or pointer that `watch` finds by its name.
    fn spec_by_name(&self, link: &Link, write: &PastWrite) -> Option<String> {
        let facts = link.facts()?;
        let (home, place) = (facts.home.as_ref()?, facts.place.as_ref()?);
        let (layout, value) = (self.layout(link), self.value(link, Some(&write.new)).0);
        let is_number = matches!(value, Value::Signed(_) | Value::Unsigned(_) | Value::Pointer(_));
        if !is_number
            || layout.bits.is_some()
            || place.ty.as_ref().is_some_and(|ty| ty.name != layout.ty.name)
        {
            return None;
        }
        let is_in_command = self.runs.command_program.as_ref().is_some_and(|program| program.ends_with(home));
        let file = if is_in_command { String::new() } else { format!("@{home}") };
        Some(format!("{}{file} if new == {value}", place.name))
    }
}
