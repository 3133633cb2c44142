//! Finds out what this user can do on this machine, for `doctor`.
//!
//! Nothing is watched here. Testing each method on a real process is left to the caller.

use super::{Lookup, SymbolOptions};
use crate::arch;
use crate::arming::{Abilities, kernel_memory};
use crate::model::{Error, Result};
use crate::target::procfs;

/// Each ability by name, with a sentence about it or the reason why it is lacking.
pub fn abilities() -> Vec<(&'static str, Result<String>)> {
    let abilities = match Abilities::probe() {
        Ok(abilities) => abilities,
        Err(error) => return vec![("hardware", Err(error))],
    };
    let rules = abilities.rules;
    let slots = match rules.execute_slots {
        Some(execute) => format!("{} slots for data and {execute} for execution", rules.data_slots),
        None => format!("{} slots for data and execution together", rules.data_slots),
    };
    let names = Lookup::of_kernel(&SymbolOptions::default()).and_then(|lookup| lookup.kernel_names());
    vec![
        ("replay", crate::replay::describe_checks()),
        ("perf", abilities.perf.clone().map(|()| format!("breakpoint events fire; {slots}"))),
        ("system calls", syscall_accesses(&abilities)),
        ("kernel watches", abilities.kernel().map(|()| "permitted".into())),
        ("kernel names", names),
        ("kernel values", kernel_values(&abilities)),
    ]
}

/// Whether the kernel's accesses to a process's memory, in syscalls, can trap.
fn syscall_accesses(abilities: &Abilities) -> Result<String> {
    if !arch::SEES_KERNEL_ACCESS {
        Err(Error::new("this processor's kernel does not report their accesses")
            .with_hint("they show as changes"))
    } else if !abilities.kernel_mode {
        Err(Error::new("their accesses are not seen, and show only as changes")
            .with_hint("run as root, or with CAP_PERFMON"))
    } else {
        Ok("their accesses to a watched variable are seen".into())
    }
}

fn kernel_values(abilities: &Abilities) -> Result<String> {
    if kernel_memory().is_readable() {
        Ok("kernel memory can be read".into())
    } else if procfs::is_locked_down() || abilities.kernel().is_ok() {
        Err(Error::new("lockdown forbids reading kernel memory, so kernel hits have no values")
            .with_hint("boot without lockdown=confidentiality"))
    } else {
        Err(Error::new("kernel memory cannot be read").with_hint("run as root"))
    }
}
