//! What the chosen method can do for this user on this machine.

use crate::arch::SlotRules;
use crate::model::{Access, Modes};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untraced {
    /// No watch has needed a held thread so far. Tracing starts when one does.
    NotNeeded,
    /// The method is `sample`.
    Sampling,
    /// By `--trace never`.
    Forbidden,
    /// Another debugger has the target.
    Taken,
}

/// What takes the places that the debug registers cannot hold.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Wide {
    /// `Pages` where that is permitted, and otherwise `Scan`.
    #[default]
    Auto,
    /// Write protection, which sees every write with its writer.
    Pages,
    /// Comparing with a copy.
    Scan,
    /// Nothing: they are refused.
    Off,
}

/// Why something cannot be had, and what would allow it.
#[derive(Clone, Copy, Debug)]
pub struct Obstacle {
    pub why: &'static str,
    pub fix: &'static str,
}

/// The rest of the engine asks these, and never which method gave them.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    pub rules: SlotRules,
    /// The target is the kernel, and not processes.
    pub watches_kernel: bool,
    /// Why the processes are not traced, if they are not.
    pub untraced: Option<Untraced>,
    /// A trap can be recorded while its thread runs on, and so can be lost.
    pub streams: bool,
    /// The kernel can drop traps by a condition, and read what a condition needs.
    pub filters: bool,
    /// Traps are only counted.
    pub counts_only: bool,
    /// A system call's access to a process's memory traps.
    pub sees_system_calls: bool,
    /// Two slots can watch the same bytes.
    pub slots_overlap: bool,
    /// A function can be hooked without a debug register.
    pub has_uprobes: bool,
    pub wide: Wide,
    /// Whether this user, on this kernel, can protect the pages of a traced process.
    pub may_protect: Result<(), Obstacle>,
}

impl Capabilities {
    /// Whether a thread can be held at a trap.
    pub fn can_hold(&self) -> bool {
        !self.watches_kernel && self.untraced.is_none()
    }

    /// Whether a hook's traps are heard of: in the kernel a moment later, and otherwise with the thread held.
    pub fn hears_hooks(&self) -> bool {
        self.can_hold() || self.watches_kernel && !self.counts_only
    }

    /// Whether new threads and processes get their parent's breakpoints from the kernel.
    pub fn inherits(&self) -> bool {
        self.untraced.is_some()
    }

    pub fn can_start_tracing(&self) -> bool {
        self.untraced == Some(Untraced::NotNeeded)
    }

    /// Whether what does not fit the registers has its pages protected.
    pub fn protects_pages(&self) -> Result<(), Obstacle> {
        let (why, fix) = match self.untraced {
            _ if self.watches_kernel => {
                ("the kernel's own pages cannot be protected", "watch a smaller part")
            }
            _ if matches!(self.wide, Wide::Scan | Wide::Off) => ("--wide asks for it", "use --wide auto"),
            _ if self.may_protect.is_err() => return self.may_protect,
            None => return Ok(()),
            Some(Untraced::Forbidden) => ("with --trace never, no thread is held", "use --trace auto"),
            Some(Untraced::Sampling) => ("--method sample holds no thread", "use --method bpf or ptrace"),
            Some(Untraced::Taken) => ("another debugger has the process", "detach that debugger first"),
            Some(Untraced::NotNeeded) => ("the process is not traced", "use --trace always"),
        };
        Err(Obstacle { why, fix })
    }

    /// Every privilege level in which an access of this kind can be seen.
    pub fn widest_modes(&self, access: Access) -> Modes {
        match access {
            _ if self.watches_kernel => Modes::KERNEL,
            Access::Execute => Modes::USER,
            _ => Modes { user: true, kernel: self.sees_system_calls },
        }
    }

    /// The levels in which a watch counts, if its spec asks for `asked`.
    pub fn modes(&self, access: Access, asked: Option<Modes>) -> Modes {
        asked
            .filter(|_| access != Access::Execute || self.watches_kernel)
            .unwrap_or(self.widest_modes(access))
    }

    /// Whether every write to a place that is watched for `access` traps.
    pub fn traps_writes(&self, access: Access) -> bool {
        access.writes() || access.reads() && !self.rules.read_only
    }
}
