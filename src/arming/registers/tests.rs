//! What [`Arming`] asks of its backends, and in which order.

use super::backend::{Collected, Counts, Events, HeldThread, Insertion, SlotBackend};
use super::refusal::Refusal;
use super::{Arming, Shortfall};
use crate::model::{
    Access, Addr, AddrRange, BreakpointId, Context, Hook, Modes, Purpose, Tid, Trap, WatchId,
};
use crate::plan::{Assignment, Breakpoint, Response};
use crate::target::{Memory, StopReason, ThreadInfo, Tracer};
use nix::errno::Errno;
use std::cell::RefCell;
use std::rc::Rc;

const THREAD: Context = Context::Thread(Tid(7));

#[derive(Default)]
struct Script {
    calls: Vec<String>,
    /// Each inserted breakpoint's id, by its address.
    ids: Vec<(u64, BreakpointId)>,
    refused: Option<u64>,
    fired: Vec<Trap>,
}

struct Recording(Rc<RefCell<Script>>);

impl SlotBackend for Recording {
    fn insert(&mut self, insertion: &Insertion) -> Result<Events, Refusal> {
        let (mut state, addr) = (self.0.borrow_mut(), insertion.breakpoint.slot.addr.get());
        if state.refused == Some(addr) {
            return Err(Errno::EMFILE.into());
        }
        state.calls.push(format!("insert {addr}"));
        state.ids.push((addr, insertion.id));
        Ok(Events::new())
    }

    fn remove(&mut self, _: Context, id: BreakpointId, _: u64, _: &mut Counts) {
        let mut state = self.0.borrow_mut();
        let (addr, _) = *state.ids.iter().find(|(_, other)| *other == id).unwrap();
        state.calls.push(format!("remove {addr}"));
    }

    fn drain(&mut self, traps: &mut Vec<Trap>, _: usize) -> bool {
        traps.append(&mut self.0.borrow_mut().fired);
        false
    }

    fn collect(&mut self, _: HeldThread, _: &mut Counts) -> Collected {
        Collected { traps: std::mem::take(&mut self.0.borrow_mut().fired), failure: None }
    }

    fn in_flight(&self, _: Context) -> Vec<BreakpointId> {
        self.0.borrow().fired.iter().map(|trap| trap.breakpoint).collect()
    }
}

struct Bench {
    arming: Arming,
    state: Rc<RefCell<Script>>,
    response: Response,
}

impl Bench {
    fn new(response: Response) -> Self {
        let state = Rc::<RefCell<Script>>::default();
        let backend =
            |is_used: bool| Box::new(Recording(if is_used { state.clone() } else { Rc::default() }));
        let holds = response == Response::Hold;
        Self { arming: Arming::new(Some(backend(!holds)), backend(holds), None, None), state, response }
    }

    /// Each is an address, and the number of the watch and of the site that it is for.
    fn apply(&mut self, wanted: &[(u64, u32, usize)]) -> (Vec<String>, Shortfall) {
        let assignment = |&(addr, watch, site): &(u64, u32, usize)| {
            let (slot, response) = (AddrRange { addr: Addr::new(addr), len: 8 }, self.response);
            let (access, modes) = (Access::Write, Modes::USER);
            let breakpoint = Breakpoint {
                slot,
                access,
                modes,
                response,
                capture: slot,
                filter: None,
                value: None,
                loads: vec![],
                is_kretprobe: false,
            };
            Assignment {
                breakpoint: breakpoint.into(),
                purposes: [Purpose::Hook(Hook::Entry { watch: WatchId { row: watch, number: watch }, site })]
                    .into(),
            }
        };
        let wanted: Vec<Assignment> = wanted.iter().map(assignment).collect();
        // It traces nothing, so no thread can be held.
        let shortfall = self.arming.apply(
            (THREAD, ThreadInfo::default()),
            &wanted,
            &Memory::default(),
            &mut Tracer::default(),
        );
        (std::mem::take(&mut self.state.borrow_mut().calls), shortfall)
    }

    fn fire_first(&self) {
        let mut state = self.state.borrow_mut();
        let trap = Trap { breakpoint: state.ids[0].1, ..Trap::default() };
        state.fired.push(trap);
    }

    /// The watches of the traps that wait.
    fn take_watches(&mut self) -> Vec<u32> {
        let (mut firings, _) =
            self.arming.collect((Tid(7), StopReason::Held), &Memory::default(), &mut Tracer::default());
        self.arming.drain(&mut firings, 10);
        firings.iter().map(|firing| firing.assignment.purposes[0].watch().unwrap().number).collect()
    }
}

#[test]
fn only_what_differs_is_touched_and_the_old_goes_first() {
    let mut bench = Bench::new(Response::Record);
    assert_eq!(bench.apply(&[(8, 1, 0), (16, 2, 0)]).0, ["insert 8", "insert 16"]);
    let (calls, shortfall) = bench.apply(&[(24, 3, 0), (16, 2, 0)]);
    assert_eq!((calls, shortfall.interrupted.len()), (vec!["remove 8".into(), "insert 24".into()], 0));
}

#[test]
fn a_holding_breakpoint_is_kept_for_the_same_watch_but_takes_no_earlier_trap_to_another() {
    let mut bench = Bench::new(Response::Hold);
    bench.apply(&[(8, 1, 0)]);
    assert!(bench.apply(&[(8, 1, 1)]).0.is_empty());
    bench.fire_first();
    assert_eq!(bench.apply(&[(8, 2, 0)]).0, ["remove 8", "insert 8"]);
    assert_eq!(bench.take_watches(), [1]);
}

#[test]
fn replacing_a_breakpoint_under_a_thread_that_cannot_be_held_is_owned_up_to() {
    let mut bench = Bench::new(Response::Record);
    bench.apply(&[(8, 1, 0)]);
    assert_eq!(bench.apply(&[(8, 1, 1)]).1.interrupted.len(), 1);
}

#[test]
fn a_refusal_is_explained_and_leaves_the_others_armed_and_is_tried_again() {
    let mut bench = Bench::new(Response::Record);
    bench.state.borrow_mut().refused = Some(8);
    let (calls, shortfall) = bench.apply(&[(8, 1, 0), (16, 2, 0)]);
    assert_eq!(calls, ["insert 16"]);
    assert!(matches!(&shortfall.refused[..], [(_, error)] if error.message().contains("open files")));
    bench.state.borrow_mut().refused = None;
    assert_eq!(bench.apply(&[(8, 1, 0), (16, 2, 0)]).0, ["insert 8"]);
}

#[test]
fn a_trap_on_its_way_to_a_stop_keeps_its_purpose_however_long_that_takes() {
    let mut bench = Bench::new(Response::Hold);
    bench.apply(&[(8, 1, 0)]);
    bench.fire_first();
    bench.apply(&[]);
    (0..5).for_each(|_| bench.arming.sweep());
    assert_eq!(bench.take_watches(), [1]);
}

#[test]
fn a_recorded_trap_keeps_its_purpose_for_one_sweep_and_after_that_is_lost_aloud() {
    let mut bench = Bench::new(Response::Record);
    bench.apply(&[(8, 1, 0)]);
    bench.apply(&[]);
    let after_sweep = |bench: &mut Bench| {
        bench.arming.sweep();
        bench.fire_first();
        (bench.take_watches(), bench.arming.take_counts().iter().map(|(_, counts)| counts.lost).sum::<u64>())
    };
    assert_eq!([after_sweep(&mut bench), after_sweep(&mut bench)], [(vec![1], 0), (vec![], 1)]);
}
