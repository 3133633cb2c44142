//! The whole engine against a fake target and a fake backend, with events in any order.

mod fakes;
mod tests;
mod world;

use super::start::{Opened, assemble};
use super::{Options, Output, Session, Stop, Watch};
use crate::arch::SlotRules;
use crate::arming::{Arming, Inherit, SlotBackend, Sources, Uprobes};
use crate::model::{Event, Hit, Method, Record, Summary};
use crate::plan::{Capabilities, TargetKind, Untraced};
use crate::spec::Spec;
use crate::symbols::Search;
use crate::target::Tasks;
use fakes::{FakeBackend, FakeTarget, Shared};
use std::ops::Range;
use std::rc::Rc;
use std::thread::JoinHandle;
use world::{Action, Excuse, FIRST, POINTER, State, World};

type Mode = (Method, Option<Untraced>);

/// What a watch is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    At(u64),
    BehindPointer,
}

#[derive(Clone, Copy, Debug)]
struct Request {
    place: Place,
    only_odd: bool,
    stops: bool,
}

/// What a script can do. Each number picks one of the watches so far.
#[derive(Clone, Copy, Debug)]
enum Command {
    Add(Request),
    Delete(usize),
    Disable(usize),
    Enable(usize),
    Interrupt,
}

/// A watch, and the stores that were made while the user could count on it.
#[derive(Debug)]
struct Promise {
    request: Request,
    spans: Vec<Range<usize>>,
    is_deleted: bool,
}

impl Promise {
    fn is_enabled(&self) -> bool {
        self.spans.last().is_some_and(|span| span.end == usize::MAX)
    }
}

struct Simulation {
    world: Shared,
    session: Session,
    records: JoinHandle<Vec<Record>>,
    promises: Vec<Promise>,
}

/// What was reported, beside what really happened.
struct Outcome {
    world: Shared,
    promises: Vec<Promise>,
    hits: Vec<Hit>,
    summary: Summary,
}

impl Simulation {
    fn new((method, untraced): Mode, seed: u64, script: Vec<(usize, Action)>) -> Self {
        let (inherits, streams) = (untraced.is_some(), method != Method::Ptrace);
        let can = Capabilities {
            rules: SlotRules::X86_64,
            target: untraced.map_or(TargetKind::Traced, TargetKind::Untraced),
            streams,
            filters: false,
            counts_only: false,
            sees_system_calls: false,
            slots_overlap: true,
            has_uprobes: false,
            wide: crate::plan::Wide::Off,
            may_protect: Ok(()),
        };
        let world = Rc::new(World::new(inherits, seed, script).into());
        let backend =
            |holds| Box::new(FakeBackend { world: Rc::clone(&world), holds }) as Box<dyn SlotBackend>;
        let arming = Arming::new(
            streams.then(|| backend(false)),
            backend(true),
            inherits.then_some(Inherit::ThreadsAndProcesses),
            None,
        );
        let mut tasks = Tasks::new(Box::new(FakeTarget(world.clone())), inherits);
        let space = tasks.adopt(FIRST, &[FIRST.leader()], true).unwrap();
        let opened = Opened {
            method,
            can,
            sources: Sources::new(arming, Box::<Uprobes>::default(), Vec::new()),
            tasks,
            spaces: vec![space],
            command: Some(FIRST),
            cgroup: None,
            remarks: Vec::new(),
        };
        let (out, records, _) = Output::channel();
        let mut session = assemble(opened, Search::default(), &Options::default(), out);
        session.finish_starting();
        let records = std::thread::spawn(|| records.into_iter().flatten().collect());
        Self { world, session, records, promises: Vec::new() }
    }

    fn stores(&self) -> usize {
        self.world.borrow().stores.len()
    }

    fn perform(&mut self, command: Command) {
        let known = self.world.borrow().threads.keys().next_back().copied();
        let inherited = self.world.borrow().inherits;
        self.obey(command);
        // Where nothing is held, a process that is forked during a command may miss what that arms.
        let mut world = self.world.borrow_mut();
        if inherited {
            for thread in world.threads.values_mut().filter(|thread| Some(thread.pid.leader()) > known) {
                thread.excuse.get_or_insert(Excuse::Unarmed);
            }
        }
    }

    fn obey(&mut self, command: Command) {
        let (before, count) = (self.stores(), self.promises.len());
        let pick =
            |number: usize| number.checked_rem(count).filter(|&index| !self.promises[index].is_deleted);
        let id = |index: usize| index as u64 + 1;
        match command {
            Command::Add(request) => {
                let place = match request.place {
                    Place::At(addr) => format!("mem:{addr:#x}/8:w"),
                    Place::BehindPointer => format!("**(long**){POINTER:#x}"),
                };
                let spec =
                    Spec::parse(&(place + if request.only_odd { " if new % 2 == 1" } else { "" })).unwrap();
                if self
                    .session
                    .watches()
                    .add(vec![Watch { stops: request.stops, ..Watch::new(spec) }])
                    .is_ok()
                {
                    let spans = std::iter::once(self.stores()..usize::MAX).collect();
                    self.promises.push(Promise { request, spans, is_deleted: false });
                }
            }
            Command::Enable(number) => {
                let Some(index) = pick(number).filter(|&index| !self.promises[index].is_enabled()) else {
                    return;
                };
                if self.session.watches().enable(id(index)).is_ok() {
                    let from = self.stores();
                    self.promises[index].spans.push(from..usize::MAX);
                }
            }
            Command::Delete(number) | Command::Disable(number) => {
                let Some(index) = pick(number) else { return };
                let promise = &mut self.promises[index];
                promise.is_deleted = matches!(command, Command::Delete(_));
                promise.spans.iter_mut().for_each(|span| span.end = span.end.min(before));
                if promise.is_deleted {
                    self.session.watches().delete(id(index)).unwrap()
                } else {
                    self.session.watches().disable(id(index)).unwrap()
                }
            }
            Command::Interrupt => self.session.interrupt(),
        }
    }

    /// Runs the target until at most `left` actions remain, and then for `more_ns`.
    fn run(&mut self, left: usize, more_ns: u64) {
        const STUCK_NS: u64 = 600_000_000_000;
        let (world, start, mut done_at) = (self.world.clone(), self.world.borrow().clock, None);
        let mut is_done = |_: &Session| {
            let world = world.borrow();
            assert!(world.clock - start < STUCK_NS, "the session neither runs the target nor ends");
            let has_no_more =
                world.script.len() <= left || world.threads.values().all(|it| it.state == State::Dead);
            has_no_more && world.clock >= *done_at.get_or_insert(world.clock) + more_ns
        };
        while self.session.resume(&mut is_done).unwrap() == Stop::Hit {
            self.session.take_halt();
        }
    }

    /// Runs the target to the end of its script, and ends the session.
    fn finish(mut self) -> Outcome {
        self.run(0, 2_000_000_000);
        let held = |world: &Shared| {
            let world = world.borrow();
            let is_held = |state| matches!(state, State::Held | State::Stopping);
            Vec::from_iter(
                world.threads.iter().filter(|(_, thread)| is_held(thread.state)).map(|(&tid, _)| tid),
            )
        };
        assert_eq!(held(&self.world), [], "threads stay held while the session runs");
        self.session.finish(None);
        assert_eq!(held(&self.world), [], "threads stay held after the session");
        let is_armed = |thread: &world::Thread| thread.state != State::Dead && !thread.breakpoints.is_empty();
        assert!(!self.world.borrow().threads.values().any(is_armed), "breakpoints outlive the session");
        // A session that has ended too early still answers for what comes after.
        while self.world.borrow_mut().act() {}
        // The records end when the session lets go of its output.
        drop(self.session);
        let (mut hits, mut summary) = (Vec::new(), Summary::default());
        for record in self.records.join().unwrap() {
            match record {
                Record::Event(Event::Hit(hit)) => hits.push(hit),
                Record::Event(Event::Summary(totals)) => summary = totals,
                _ => {}
            }
        }
        Outcome { world: self.world, promises: self.promises, hits, summary }
    }
}
