//! Builds the `tripline watch` command that stops the program at the culprit's write.
//!
//! The command watches the same bytes with a condition on the written value, and skips the earlier writes of that
//! value. It names a global variable where it can, and otherwise gives the address.

use super::links::Narrator;
use crate::model::Value;
use crate::why::proofs::{Link, PastWrite, little_endian};

impl Narrator<'_> {
    /// The command for the write of `link`, and a hint that says what it needs or why there is none.
    pub(super) fn watch_command(&self, link: &Link) -> (Option<String>, Option<&'static str>) {
        let Some(write) = link.write() else { return (None, None) };
        let range = link.read.load.range;
        let spec = match self.spec_by_name(link, write) {
            Some(spec) => spec,
            None if self.runs.addresses_may_vary => {
                let hint = "its address may differ from run to run, so no `tripline watch` command is given";
                return (None, Some(hint));
            }
            None if range.len.is_power_of_two() && range.len <= 8 => {
                format!("mem:{:#x}/{}:w if new == {:#x}", range.addr, range.len, little_endian(&write.new))
            }
            None => return (None, None),
        };
        let skip = (write.ordinal_of_value > 1).then(|| format!("--skip={}", write.ordinal_of_value - 1));
        let start = ["tripline", "watch", &spec].into_iter();
        if let Some(recording) = &self.runs.recording {
            let file = recording.to_string_lossy();
            let words = start.chain(skip.as_deref()).chain(["--on-hit", "gdb", "--replay", &file]);
            return (shlex::try_join(words).ok(), None);
        }
        let options = start.chain(["--no-aslr"]).chain(skip.as_deref()).chain(["--on-hit", "stop", "--"]);
        let needs = if write.by_syscall {
            Some("only root sees a system call's write as a hit; give the command the same input")
        } else if self.runs.had_input {
            Some("give the command the same standard input")
        } else if self.runs.replays > 0 {
            Some(
                "a new run may store other values; after `why --save FILE`, the command below replays this very run",
            )
        } else {
            None
        };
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
