//! Picks a method, and turns it into backends and capabilities. Nothing past here asks which it was.

use super::bpf::Uprobes;
use super::source::WideSource;
use super::wide::{PageSource, Pages};
use super::{Abilities, Arming, Backend, Inherit, Sources, bpf, counter, hold, probe, sample};
use crate::arch;
use crate::model::{Error, ErrorKind, Method, Pid, Result};
use crate::plan::{Capabilities, Obstacle, TargetKind, Untraced, Wide};
use crate::target::procfs;

/// Whether the target is under ptrace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trace {
    /// A launched program is. A process that is attached to is from when a watch first needs a held thread.
    #[default]
    Auto,
    /// From the start.
    Always,
    /// A launched program is held only until its watches are armed, and what needs more is refused.
    Never,
}

/// What the user and the target ask of a method.
#[derive(Clone, Copy)]
pub struct Preferences {
    /// Without one, the best that is permitted is taken.
    pub method: Option<Method>,
    pub watches_kernel: bool,
    /// The process, if it runs already.
    pub attached: Option<Pid>,
    pub trace: Trace,
    pub wide: Wide,
    pub follows_forks: bool,
    pub counts_only: bool,
    /// Traps a second past which a kernel breakpoint is switched off; 0 for no limit.
    pub max_rate: u64,
}

pub struct Choice {
    method: Method,
    untraced: Option<Untraced>,
    abilities: Abilities,
    may_protect: Result<(), Obstacle>,
    has_uprobes: bool,
    asked: Preferences,
}

impl Choice {
    /// Fails with the reason why the method that was asked for cannot be had.
    pub fn new(asked: Preferences) -> Result<Self> {
        let abilities = Abilities::probe()?;
        if asked.watches_kernel {
            abilities.kernel()?;
        }
        let is_taken = asked.attached.is_some_and(|pid| procfs::tracer_of(pid.leader()).is_some());
        let stays_out =
            asked.trace == Trace::Never || asked.trace == Trace::Auto && is_taken && abilities.perf.is_ok();
        let bpf_can_stay_out = asked.attached.is_none_or(bpf::can_name_threads_of);
        let method = asked.method.unwrap_or_else(|| {
            if (bpf_can_stay_out || !stays_out) && abilities.bpf().is_ok() {
                Method::Bpf
            } else if stays_out || asked.watches_kernel {
                Method::Sample
            } else {
                Method::Ptrace
            }
        });
        let untraced = match (method, asked.trace) {
            _ if asked.watches_kernel => None,
            (Method::Ptrace, Trace::Never) => {
                let error =
                    Error::new("--method ptrace holds the thread at each hit, which --trace never forbids");
                return Err(error.with_kind(ErrorKind::Unsupported).with_hint("use --method bpf or sample"));
            }
            (Method::Bpf, Trace::Never) if !bpf_can_stay_out => {
                let error = Error::new(
                    "BPF cannot tell the threads of a nested pid namespace apart, unless they are traced",
                );
                return Err(error
                    .with_kind(ErrorKind::Unsupported)
                    .with_hint("use --method sample, or run tripline on the host"));
            }
            (_, Trace::Never) => Some(Untraced::Forbidden),
            (Method::Sample, Trace::Auto) => Some(Untraced::Sampling),
            (Method::Bpf, Trace::Auto) if asked.attached.is_some() && bpf_can_stay_out => {
                Some(if is_taken { Untraced::Taken } else { Untraced::NotNeeded })
            }
            _ => None,
        };
        match (method, &abilities.perf) {
            (Method::Ptrace, _) if asked.watches_kernel => {
                let error = Error::new("the kernel cannot be held, so --method ptrace cannot watch it");
                Err(error.with_kind(ErrorKind::Unsupported).with_hint("use bpf or sample"))
            }
            (Method::Ptrace, Err(refusal)) => probe::test_debug_registers().map_err(|error| {
                let hint = error.hint().into_iter().chain(refusal.hint()).collect::<Vec<_>>().join("\n");
                Error::new(format!("{error}; and {refusal}")).with_kind(refusal.kind()).with_hint(hint)
            }),
            (Method::Bpf, _) if asked.method.is_some() => abilities.bpf(),
            _ => abilities.perf.clone(),
        }?;
        let may_protect = super::wide::may_protect(abilities.perf.is_ok());
        let has_uprobes = Uprobes::are_permitted() && (method == Method::Bpf || abilities.bpf().is_ok());
        Ok(Self { method, untraced, abilities, may_protect, has_uprobes, asked })
    }

    /// For the `start` record.
    pub fn method(&self) -> Method {
        self.method
    }

    pub fn capabilities(&self) -> Capabilities {
        let (method, Preferences { watches_kernel, counts_only, .. }) = (self.method, self.asked);
        Capabilities {
            rules: self.abilities.rules,
            target: if watches_kernel {
                TargetKind::Kernel
            } else {
                self.untraced.map_or(TargetKind::Traced, TargetKind::Untraced)
            },
            streams: method != Method::Ptrace || self.counts_in_kernel(),
            filters: method == Method::Bpf && !counts_only,
            counts_only,
            slots_overlap: crate::sys::overlapping_slots_report(),
            has_uprobes: !watches_kernel && self.has_uprobes,
            wide: self.asked.wide,
            may_protect: self.may_protect,
            sees_system_calls: self.abilities.kernel_mode && arch::SEES_KERNEL_ACCESS,
        }
    }

    pub fn has_perf(&self) -> bool {
        self.abilities.perf.is_ok()
    }

    /// Where the trap comes before the access, the thread must be stepped, and only a debug register
    /// that ptrace owns allows that.
    pub fn holds_by_ptrace(&self) -> bool {
        !self.has_perf() || arch::TRAPS_BEFORE_ACCESS
    }

    /// What the user should know of this choice.
    pub fn warning(&self) -> Option<Error> {
        let refusal = self.abilities.perf.as_ref().err()?;
        let message = format!(
            "{refusal}; so ptrace sets the debug registers, and a kill -9 of tripline is not safe for the target"
        );
        Some(Error::new(message).with_hint(refusal.hint().unwrap_or_default()))
    }

    fn counts_in_kernel(&self) -> bool {
        self.asked.counts_only && self.has_perf()
    }

    pub fn open(&self) -> Result<Sources> {
        let Preferences { watches_kernel, follows_forks, max_rate, .. } = self.asked;
        let inherit = self
            .untraced
            .map(|_| if follows_forks { Inherit::ThreadsAndProcesses } else { Inherit::Threads });
        let stream: Option<Box<dyn Backend>> = match self.method {
            _ if self.counts_in_kernel() => Some(Box::new(counter::Counter)),
            Method::Bpf => Some(Box::new(bpf::Recorder::new(watches_kernel)?)),
            Method::Sample => Some(Box::new(sample::Sampler::new()?)),
            // Only for the accesses of system calls, which holding would cut short.
            Method::Ptrace if !self.capabilities().sees_system_calls => None,
            Method::Ptrace if self.abilities.bpf().is_ok() => Some(Box::new(bpf::Recorder::new(false)?)),
            Method::Ptrace => Some(Box::new(sample::Sampler::new()?)),
        };
        let hold: Box<dyn Backend> = match self.holds_by_ptrace() {
            true => Box::<hold::ByPtrace>::default(),
            false => Box::<hold::ByPerf>::default(),
        };
        let guard =
            (watches_kernel && max_rate > 0).then(|| super::RateGuard::start(max_rate)).transpose()?;
        let exact: Vec<Box<dyn WideSource>> = vec![Box::new(PageSource::new(Pages::default()))];
        Ok(Sources::new(Arming::new(stream, hold, inherit, guard), Box::<Uprobes>::default(), exact))
    }
}
