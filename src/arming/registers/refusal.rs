//! Turns the kernel's refusal of a breakpoint into an error that names the cause and the fix.
//!
//! A backend returns the bare errno, because its meaning depends on things that only [`Arming`](super::Arming) knows,
//! such as how many slots were needed.

use crate::model::{Access, Context, Error, ErrorKind, plural};
use crate::plan::Breakpoint;
use crate::target::procfs;
use nix::errno::Errno;

/// Why a backend could not set a breakpoint.
#[derive(Clone)]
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
    /// Whether the thread has ended, which is no failure.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Kernel(Errno::ESRCH))
    }

    /// Words the refusal of `breakpoint`. tripline had got `free` of the `needed` slots by then.
    pub fn explain(self, context: Context, breakpoint: &Breakpoint, free: usize, needed: usize) -> Error {
        let errno = match self {
            Self::Kernel(errno) => errno,
            Self::Explained(error) => return error,
        };
        let addr = breakpoint.slot.addr;
        let (message, hint): (String, String) = match (errno, context) {
            (Errno::ENOSPC, _) => return slots_taken(context, free, needed),
            (Errno::EMFILE | Errno::ENFILE, _) => {
                let limit = crate::sys::descriptor_limit();
                let hint = "raise it with `ulimit -n`; each thread takes a descriptor or two for each slot";
                (format!("cannot arm {context}: the limit on open files ({limit}) is used up"), hint.into())
            }
            (Errno::EINVAL | Errno::EPERM, Context::Thread(_)) if addr.is_in_kernel() => {
                (format!("{addr:#x} is a kernel address"), "watch the kernel with -k".into())
            }
            (Errno::EINVAL, Context::Cpu(_)) if breakpoint.access == Access::Execute => (
                format!(
                    "the kernel refuses a breakpoint at {addr:#x}: \
                     it protects its entry code and what kprobes may not touch"
                ),
                "choose a function that this one calls; a kernel without CONFIG_KPROBES refuses them all"
                    .into(),
            ),
            (Errno::EINVAL, Context::Cpu(_)) => (
                format!("the kernel refuses a watch at {addr:#x}: its own trap handling uses that memory"),
                "choose another variable".into(),
            ),
            (Errno::EACCES | Errno::EPERM, Context::Thread(_)) => (
                format!("perf may not watch {context}: it is another user's, setuid or not dumpable"),
                "run tripline as root".into(),
            ),
            _ => (
                format!("the kernel refuses a watch at {addr:#x} on {context}: {}", errno.desc()),
                "run `tripline doctor`".into(),
            ),
        };
        let kind = match errno {
            Errno::EMFILE | Errno::ENFILE | Errno::ENOMEM => ErrorKind::LimitReached,
            Errno::EACCES | Errno::EPERM => ErrorKind::PermissionDenied,
            _ => ErrorKind::Unsupported,
        };
        Error::new(message).with_kind(kind).with_hint(hint)
    }
}

/// The error for ENOSPC. Its hint names the processes that may hold the other slots.
fn slots_taken(context: Context, free: usize, needed: usize) -> Error {
    let mut holders = procfs::perf_users();
    if let Context::Thread(tid) = context {
        let tracer = procfs::tracer_of(tid).filter(|&tracer| tracer != procfs::own_tid());
        holders.extend(tracer.map(|pid| format!("{pid} ({})", procfs::comm(pid))));
    }
    let hint = match holders.len() {
        0 => "a debugger, perf or another tripline holds the rest; end it, or watch fewer bytes".into(),
        _ => format!(
            "the rest may be held by process {}; end that, or watch fewer bytes",
            holders[..holders.len().min(8)].join(", ")
        ),
    };
    let message =
        format!("the watches need {}, and {context} has {free} free", plural(needed as u64, "slot"));
    Error::new(message).with_kind(ErrorKind::TooFewSlots).with_hint(hint)
}

/// The error for a ring or a map that could not be made.
pub fn setup_failure(what: &str, error: &std::io::Error) -> Error {
    let hint = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files: `ulimit -n`",
        _ => {
            "raise the limit on locked memory (`ulimit -l`, or kernel.perf_event_mlock_kb), \
             or use --method ptrace"
        }
    };
    Error::new(format!("cannot set up {what}: {error}")).with_kind(ErrorKind::LimitReached).with_hint(hint)
}
