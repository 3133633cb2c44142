//! Orders of writes and traps that real threads produce only by chance.

#![cfg(target_arch = "x86_64")]

use super::Rivals::{self, *};
use super::Ruling::{self, *};
use crate::arch::{self, SIGN_FLAG};
use crate::explain::{Accessor, observe};
use crate::hits::values::history::History;
use crate::model::{Access, Addr, AddrRange, Bytes, Modes, Registers, Tid, Trap};
use crate::plan::{Breakpoint, Response};

const PLACE: AddrRange = AddrRange { addr: Addr::new(0x1000), len: 1 };
const MICROSECOND: u64 = 1000;
const START: u64 = 1_000_000 * MICROSECOND;

/// An instruction that writes the byte at rbx.
#[derive(Clone, Copy)]
enum Write {
    Store(i8),
    /// What it adds, and the result that its flags describe.
    Add(i8, i8),
    /// An `xadd` that has found this value, and whose flags describe a positive result of odd parity.
    ExchangeAdd(i8),
    /// A store from a vector register, which is not known.
    Vector,
}

/// The thread, the time in microseconds, its instruction, and the byte in memory at its trap.
type Step = (i32, u64, Write, Option<i8>);

/// The rulings on traps of a place that holds 10 at first.
fn rulings(rivals: impl Fn(usize) -> Rivals, steps: &[Step]) -> Vec<Ruling> {
    let breakpoint = Breakpoint {
        slot: PLACE,
        access: Access::Write,
        modes: Modes::USER,
        response: Response::Record,
        is_kretprobe: false,
        capture: PLACE,
        filter: None,
        value: None,
        loads: Vec::new(),
    };
    let mut history = History::default();
    history.restart_at(Bytes::known(&[10]));
    let rule = |(index, &(tid, time, write, memory)): (usize, &Step)| {
        let mut registers = Registers::default();
        registers.general[3] = PLACE.addr.get();
        let code = match write {
            Write::Store(value) => vec![0xc6, 0x03, value as u8],
            Write::Add(added, result) => {
                registers.flags = if result < 0 { SIGN_FLAG } else { 0 }
                    | if result.count_ones() % 2 == 0 { arch::PARITY_FLAG } else { 0 };
                vec![0xf0, 0x80, 0x03, added as u8]
            }
            Write::ExchangeAdd(found) => {
                registers.general[0] = found as u64;
                vec![0xf0, 0x0f, 0xc0, 0x03]
            }
            Write::Vector => vec![0x66, 0x0f, 0x3a, 0x14, 0x03, 0],
        };
        let instruction = arch::instruction_at(&code, Addr::NULL, Addr::NULL).map(Into::into);
        let trap = Trap {
            tid: Tid(tid),
            time_ns: START + time * MICROSECOND,
            registers: Some(registers),
            memory: memory.into_iter().map(|byte| byte as u8).collect(),
            ..Trap::default()
        };
        let accessor = Accessor { instruction, ..Accessor::default() };
        let mut seen = observe(&trap, &accessor, &breakpoint, PLACE, history.value());
        history.record(&trap, &mut seen, rivals(index), rivals(index) != Unknown)
    };
    steps.iter().enumerate().map(rule).collect()
}

/// Whether the ruling takes the values from a trap at this time.
fn reaches_back_to(ruling: Ruling, time: u64) -> bool {
    matches!(ruling, Raced { since_ns } if since_ns < START + time * MICROSECOND)
}

#[test]
fn writes_that_memory_bears_out_are_plausible_however_close() {
    let steps = [
        (1, 0, Write::Add(1, 11), Some(11)),
        (2, 1, Write::Store(5), Some(5)),
        (1, 2, Write::Vector, Some(6)),
    ];
    assert_eq!(rulings(|_| Unknown, &steps), [Plausible; 3]);
}

#[test]
fn a_store_whose_trap_comes_late_puts_the_earlier_traps_old_value_in_doubt() {
    let found =
        rulings(|_| Unknown, &[(2, 0, Write::Store(12), Some(12)), (1, 5000, Write::Store(11), Some(12))]);
    assert!(found[0] == Plausible && reaches_back_to(found[1], 0), "{found:?}");
}

#[test]
fn a_write_that_was_undone_before_its_trap_is_a_race_and_so_is_the_undoing() {
    let steps = [(1, 0, Write::Add(-100, -90), Some(10)), (2, 1, Write::Add(100, 10), Some(10))];
    assert!(rulings(|_| Unknown, &steps).iter().all(|ruling| matches!(ruling, Raced { .. })));
}

#[test]
fn threads_that_stay_one_write_ahead_of_each_others_traps_are_doubted_until_they_pause() {
    // The second trap finds 15 after 14, as if by its own addition. That made 12, whose flags are the same.
    let steps = [
        (1, 0, Write::Add(1, 11), Some(14)),
        (2, 1, Write::Add(1, 12), Some(15)),
        (2, 20_000, Write::Add(1, 16), Some(16)),
    ];
    assert_eq!(rulings(|_| Unknown, &steps)[1..], [Doubted, Plausible]);
}

#[test]
fn a_value_from_memory_is_doubted_if_the_next_threads_store_changes_nothing() {
    let ruling = |time| {
        rulings(|_| Unknown, &[(1, 0, Write::Vector, Some(7)), (2, time, Write::Store(7), Some(7))])[1]
    };
    assert!(reaches_back_to(ruling(3), 0) && ruling(5000) == Plausible);
}

#[test]
fn without_memory_any_two_close_writes_are_a_race() {
    let ruling =
        |time| rulings(|_| Unknown, &[(1, 0, Write::Store(1), None), (2, time, Write::Store(2), None)])[1];
    assert!(reaches_back_to(ruling(3), 0) && ruling(15_000) == Plausible);
}

#[test]
fn held_threads_are_doubted_up_to_the_trap_that_was_in_flight() {
    let steps = [
        (1, 0, Write::Store(2), Some(2)),
        (2, 1, Write::Store(1), Some(2)),
        (1, 2, Write::Store(3), Some(3)),
    ];
    assert_eq!(rulings(|index| if index == 0 { InFlight } else { Idle }, &steps), [Doubted, Doubted, Alone]);
}

#[test]
fn an_update_that_only_memory_gives_is_doubted_if_some_thread_has_no_breakpoint() {
    let steps = [(1, 0, Write::ExchangeAdd(10), Some(13)), (1, 1, Write::Store(3), Some(3))];
    assert_eq!(rulings(|_| Idle, &steps), [Alone, Alone]);
    assert_eq!(rulings(|_| Unarmed, &steps), [Doubted, Plausible]);
}
