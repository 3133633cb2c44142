//! Picks a method, and turns it into backends and capabilities. Nothing past here asks which it was.

use super::{Abilities, Arming, Backend, bpf, counter, hold, probe, sample};
use crate::arch;
use crate::model::{Error, ErrorKind, Method, Result};
use crate::plan::Capabilities;

/// What the user and the target ask of a method.
#[derive(Clone, Copy)]
pub struct Preferences {
    /// Without one, the best that is permitted is taken.
    pub method: Option<Method>,
    pub watches_kernel: bool,
    /// No other debugger has the target.
    pub can_trace: bool,
    pub follows_forks: bool,
    pub counts_only: bool,
    /// Traps a second past which a kernel breakpoint is switched off; 0 for no limit.
    pub max_rate: u64,
}

pub struct Choice {
    method: Method,
    abilities: Abilities,
    asked: Preferences,
}

impl Choice {
    /// Fails with the reason why the method that was asked for cannot be had.
    pub fn new(asked: Preferences) -> Result<Self> {
        let abilities = Abilities::probe()?;
        if asked.watches_kernel {
            abilities.kernel()?;
        }
        let must_trace = asked.can_trace || abilities.perf.is_err();
        let method = asked.method.unwrap_or_else(|| match (asked.watches_kernel, must_trace) {
            (true, _) | (_, true) if abilities.bpf().is_ok() => Method::Bpf,
            (false, true) => Method::Ptrace,
            _ => Method::Sample,
        });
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
        Ok(Self { method, abilities, asked })
    }

    /// For the `start` record.
    pub fn method(&self) -> Method {
        self.method
    }

    pub fn capabilities(&self) -> Capabilities {
        let (method, Preferences { watches_kernel, counts_only, .. }) = (self.method, self.asked);
        Capabilities {
            rules: self.abilities.rules,
            watches_kernel,
            can_hold: !watches_kernel && method != Method::Sample,
            streams: method != Method::Ptrace || self.counts_in_kernel(),
            filters: method == Method::Bpf && !counts_only,
            inherits: !watches_kernel && method == Method::Sample,
            counts_only,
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

    pub fn open(&self) -> Result<Arming> {
        let Preferences { watches_kernel, follows_forks, max_rate, .. } = self.asked;
        let inherit = self.capabilities().inherits.then_some(follows_forks);
        let stream: Option<Box<dyn Backend>> = match self.method {
            _ if self.counts_in_kernel() => Some(Box::new(counter::Counter::new(inherit))),
            Method::Bpf => Some(Box::new(bpf::Recorder::new(watches_kernel)?)),
            Method::Sample => Some(Box::new(sample::Sampler::new(inherit)?)),
            Method::Ptrace => None,
        };
        let hold: Box<dyn Backend> = match self.holds_by_ptrace() {
            true => Box::<hold::ByPtrace>::default(),
            false => Box::<hold::ByPerf>::default(),
        };
        Ok(Arming::new(stream, hold, (watches_kernel && max_rate > 0).then_some(max_rate)))
    }
}
