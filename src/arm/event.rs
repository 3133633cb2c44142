//! The perf breakpoint event that every method starts from, and why the kernel refuses one.

use super::{Capture, Events, Occupant, Seat, Tallies, Tally};
use crate::arch;
use crate::model::{Access, Error, ErrorKind, Modes, Slot, plural};
use crate::plan::Trap;
use crate::sys::perf::{self, Attributes, PerfEvent};
use crate::target::{Memory, procfs};
use nix::errno::Errno;
use perf_event_open_sys::bindings as abi;
use std::rc::Rc;

/// perf's `bp_type`.
pub fn breakpoint_type(access: Access) -> u32 {
    match access {
        Access::Read => abi::HW_BREAKPOINT_R,
        Access::Write => abi::HW_BREAKPOINT_W,
        Access::ReadWrite => abi::HW_BREAKPOINT_RW,
        Access::Execute => abi::HW_BREAKPOINT_X,
    }
}

/// A disabled breakpoint that overflows at every hit.
pub fn breakpoint(slot: Slot, access: Access, modes: Modes) -> Attributes {
    let mut attributes = perf::attributes(abi::PERF_TYPE_BREAKPOINT);
    attributes.bp_type = breakpoint_type(access);
    attributes.__bindgen_anon_1.sample_period = 1;
    attributes.__bindgen_anon_3.bp_addr = slot.addr;
    attributes.__bindgen_anon_4.bp_len = if access == Access::Execute { arch::EXECUTE_LEN } else { slot.len };
    attributes.set_disabled(1);
    attributes.set_exclude_user((!modes.user).into());
    attributes.set_exclude_kernel((!modes.kernel).into());
    attributes
}

pub fn attributes_of(trap: &Trap) -> Attributes {
    breakpoint(trap.slot, trap.access, trap.modes)
}

/// Makes new threads, and with `follow_forks` new processes, carry the event until they call exec.
pub fn make_inherited(attributes: &mut Attributes, follow_forks: bool) {
    attributes.set_inherit(1);
    attributes.set_inherit_thread((!follow_forks).into());
    attributes.set_remove_on_exec(1);
}

pub fn open_on(seat: Seat, attributes: &Attributes) -> nix::Result<PerfEvent> {
    match seat {
        Seat::Thread(tid) => PerfEvent::open(attributes, tid, -1),
        Seat::Cpu(cpu) => PerfEvent::open(attributes, -1, cpu as i32),
    }
}

pub enum Refusal {
    Kernel(Errno),
    Explained(Error),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Kernel(errno)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Explained(error)
    }
}

impl Refusal {
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Kernel(Errno::ENOSPC))
    }

    /// The thread has ended, which is no failure.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Kernel(Errno::ESRCH))
    }

    /// `free` of the `needed` slots had been taken when `trap` was refused.
    pub fn explain(self, seat: Seat, trap: &Trap, free: usize, needed: usize) -> Error {
        let errno = match self {
            Self::Kernel(errno) => errno,
            Self::Explained(error) => return error,
        };
        let addr = trap.slot.addr;
        let whose = match seat {
            Seat::Thread(tid) => format!("thread {tid}"),
            Seat::Cpu(cpu) => format!("CPU {cpu}"),
        };
        let (message, hint): (String, String) = match (errno, seat) {
            (Errno::ENOSPC, _) => return slots_taken(&whose, seat, free, needed),
            (Errno::EMFILE | Errno::ENFILE, _) => {
                let limit = nix::sys::resource::getrlimit(nix::sys::resource::Resource::RLIMIT_NOFILE)
                    .map_or(0, |l| l.0);
                let hint = "raise it with `ulimit -n`; each thread takes a descriptor or two for each slot";
                (format!("cannot arm {whose}: the limit on open files ({limit}) is used up"), hint.into())
            }
            (Errno::EINVAL | Errno::EPERM, Seat::Thread(_)) if arch::is_kernel_address(addr) => {
                (format!("{addr:#x} is a kernel address"), "watch the kernel with -k".into())
            }
            (Errno::EINVAL, Seat::Cpu(_)) if trap.access == Access::Execute => (
                format!(
                    "the kernel refuses a breakpoint at {addr:#x}: it protects its entry code and what kprobes may not touch"
                ),
                "choose a function that this one calls; a kernel without CONFIG_KPROBES refuses them all"
                    .into(),
            ),
            (Errno::EINVAL, Seat::Cpu(_)) => (
                format!("the kernel refuses a watch at {addr:#x}: its own trap handling uses that memory"),
                "choose another variable".into(),
            ),
            (Errno::EACCES | Errno::EPERM, Seat::Thread(_)) => (
                format!("perf may not watch {whose}: it is another user's, setuid or not dumpable"),
                "run tripline as root".into(),
            ),
            _ => (
                format!("the kernel refuses a watch at {addr:#x} on {whose}: {}", errno.desc()),
                "run `tripline doctor`".into(),
            ),
        };
        Error::new(message).with_hint(hint)
    }
}

fn slots_taken(whose: &str, seat: Seat, free: usize, needed: usize) -> Error {
    let mut holders = procfs::perf_users();
    if let Seat::Thread(tid) = seat {
        let tracer = procfs::status_number(tid, "TracerPid")
            .filter(|&pid| pid > 0 && pid != nix::unistd::gettid().as_raw());
        holders.extend(tracer.map(|pid| format!("{pid} ({})", procfs::comm(pid))));
    }
    let hint = match holders.len() {
        0 => "a debugger, perf or another tripline holds the rest; end it, or watch fewer bytes".into(),
        _ => format!(
            "the rest may be held by process {}; end that, or watch fewer bytes",
            holders[..holders.len().min(8)].join(", ")
        ),
    };
    let message = format!("the watches need {}, and {whose} has {free} free", plural(needed as u64, "slot"));
    Error::new(message).with_hint(hint).with_kind(ErrorKind::NoSlots)
}

/// Counts traps and nothing else, at their bare cost.
pub struct Counter {
    /// Whether threads inherit the events, and if so whether processes do too.
    pub inherit: Option<bool>,
}

impl Capture for Counter {
    fn open(&mut self, seat: Seat, _: Occupant, trap: &Rc<Trap>, _: &Memory) -> Result<Events, Refusal> {
        let mut attributes = attributes_of(trap);
        attributes.__bindgen_anon_1.sample_period = 0;
        self.inherit.inspect(|&follow_forks| make_inherited(&mut attributes, follow_forks));
        Ok(vec![open_on(seat, &attributes)?.into()])
    }

    fn close(&mut self, _: Seat, trap: &Trap, counted: u64, tallies: &mut Tallies) {
        tallies.push((trap.id, Tally { counted, ..Tally::default() }));
    }
}
