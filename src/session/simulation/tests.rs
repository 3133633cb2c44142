//! The scripts: random ones for each source, and some by hand that pin down what a user sees.

use super::check::{Outcome, check, value_of};
use super::driver::{Mode, Simulation};
use super::request::{Command, Request, Subject};
use super::world::Action;
use super::world::calls::Function::{Free, Make};
use super::world::space::{BLOCKS, BUFFER_PAGES, BUFFERS, NEIGHBOUR, POINTEES, SHAREABLE, VARIABLES};
use super::world::syscalls::SyscallKind::{Discard, LockFutex, MapOver, Read};
use crate::model::{GapKind, Method};
use crate::plan::{Untraced, Wide};
use crate::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

const BPF: Mode = Mode { method: Method::Bpf, untraced: None, wide: Wide::Off };
const PTRACE: Mode = Mode { method: Method::Ptrace, ..BPF };
const SAMPLE: Mode = Mode { method: Method::Sample, untraced: Some(Untraced::Sampling), ..BPF };
const METHODS: [Mode; 4] = [BPF, PTRACE, SAMPLE, Mode { untraced: Some(Untraced::NotNeeded), ..BPF }];
const PAGES: [Mode; 3] = [with(Wide::Auto, BPF), with(Wide::Auto, PTRACE), with(Wide::Auto, METHODS[3])];
const SCAN: [Mode; 3] = [with(Wide::Scan, BPF), with(Wide::Scan, PTRACE), with(Wide::Auto, SAMPLE)];

const FIXED: [u64; 3] = [VARIABLES[0], VARIABLES[1], SHAREABLE];
/// Some words of the buffers, on both pages. They lie so far apart that each is a change of its own.
const IN_BUFFERS: [u64; 4] = [BUFFERS[0], BUFFER_PAGES[1], BUFFER_PAGES[1] + 64, BUFFERS[1] + 8];
const TRACE: Request = Request { subject: Subject::At(VARIABLES[0]), only_odd: false, stops: false };
const BUFFER: Request = Request { subject: Subject::Buffer(BUFFERS[0]), ..TRACE };
const OBJECTS: Request = Request { subject: Subject::Objects, ..TRACE };
const WRITE: Action = Action::Write(VARIABLES[0]);
const WRITE_BUFFER: Action = Action::Write(BUFFERS[0]);

const fn with(wide: Wide, mode: Mode) -> Mode {
    Mode { wide, ..mode }
}

fn word_action() -> impl Strategy<Value = Action> {
    prop_oneof![
        12 => select(&FIXED).prop_map(Action::Write),
        5 => select(&POINTEES).prop_map(Action::Write),
        3 => select(&[POINTEES[0], POINTEES[1], 0]).prop_map(Action::Repoint),
        6 => select(&[Action::Fork, Action::StartThread]),
        4 => select(&[Action::Exec, Action::ExitThread, Action::ExitProcess, Action::MapShared]),
        1 => select(&[Action::Escape, Action::RefuseArming, Action::FillRing]),
    ]
}

fn buffer_action() -> impl Strategy<Value = Action> {
    let on_page =
        |kind: fn(u64) -> _| select(&BUFFER_PAGES).prop_map(move |page| Action::Syscall(kind(page)));
    let rare = prop_oneof![
        on_page(LockFutex),
        select(&[Action::RefuseProtection, Action::RefuseArming, Action::FillRing]),
    ];
    prop_oneof![
        30 => select(&IN_BUFFERS).prop_map(Action::Write),
        4 => Just(Action::Write(NEIGHBOUR)),
        10 => select(&IN_BUFFERS).prop_map(|addr| Action::Syscall(Read(addr))),
        6 => prop_oneof![on_page(Discard), on_page(MapOver)],
        3 => prop_oneof![
            select(&IN_BUFFERS).prop_map(Action::WritePinned),
            select(&BUFFER_PAGES).prop_map(Action::LoseProtection),
        ],
        8 => select(&[Action::Fork, Action::StartThread, Action::StartThread]),
        3 => select(&[Action::Exec, Action::ExitThread, Action::ExitProcess]),
        1 => rare,
    ]
}

fn object_action() -> impl Strategy<Value = Action> {
    let refusals = [Action::RefuseUprobe, Action::RefuseProtection, Action::RefuseArming, Action::FillRing];
    prop_oneof![
        24 => select(&BLOCKS).prop_map(Action::Write),
        14 => select(&BLOCKS).prop_map(|block| Action::Call(Make, block)),
        6 => select(&BLOCKS).prop_map(|block| Action::Call(Free, block)),
        5 => select(&[Action::Fork, Action::StartThread]),
        2 => select(&[Action::Exec, Action::ExitThread, Action::ExitProcess]),
        2 => select(refusals.to_vec()),
        1 => select(&[Make, Free]).prop_map(Action::Patch),
    ]
}

/// One run: the mode, the seed, the first watch, the target's script, and the commands with the number of actions
/// before each.
type Case = (Mode, u64, Request, Vec<(usize, Action)>, Vec<(usize, Command)>);

/// Runs in any of `modes`, with watches on `subjects`.
fn cases(
    modes: &[Mode],
    subjects: &[Subject],
    action: impl Strategy<Value = Action>,
) -> impl Strategy<Value = Case> {
    let request = (select(subjects.to_vec()), any::<bool>(), prop::bool::weighted(0.2))
        .prop_map(|(subject, only_odd, stops)| Request { subject, only_odd, stops });
    let command = prop_oneof![
        3 => request.clone().prop_map(Command::Add),
        1 => (0..4usize).prop_map(Command::Delete),
        1 => (0..4usize).prop_map(Command::Disable),
        2 => (0..4usize).prop_map(Command::Enable),
        1 => Just(Command::Interrupt),
    ];
    (
        select(modes.to_vec()),
        any::<u64>(),
        request,
        vec((0..12usize, action), 0..60),
        vec((0..12usize, command), 0..8),
    )
}

fn run_and_check((mode, seed, first, script, commands): Case) -> Outcome {
    let mut left = script.len();
    let mut simulation = Simulation::new(mode, seed, script);
    simulation.perform(Command::Add(first));
    for (delay, command) in commands {
        left = left.saturating_sub(delay);
        simulation.run(left, 0);
        simulation.perform(command);
    }
    let outcome = simulation.finish();
    check(&outcome);
    outcome
}

const WORD_SUBJECTS: [Subject; 4] =
    [Subject::At(FIXED[0]), Subject::At(FIXED[1]), Subject::At(FIXED[2]), Subject::BehindPointer];
const BUFFER_SUBJECTS: [Subject; 4] =
    [BUFFER.subject, BUFFER.subject, Subject::Buffer(BUFFERS[1]), Subject::At(NEIGHBOUR)];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_write_is_accounted_for_and_no_thread_stays_held(case in cases(&METHODS, &WORD_SUBJECTS, word_action())) {
        run_and_check(case);
    }

    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "the world's store is an x86-64 instruction")]
    fn every_write_to_protected_pages_is_accounted_for(case in cases(&PAGES, &BUFFER_SUBJECTS, buffer_action())) {
        run_and_check(case);
    }

    #[test]
    fn every_lasting_write_to_a_scanned_place_is_found(case in cases(&SCAN, &BUFFER_SUBJECTS, buffer_action())) {
        run_and_check(case);
    }

    #[test]
    #[cfg_attr(not(target_arch = "x86_64"), ignore = "the world's store is an x86-64 instruction")]
    fn every_write_to_a_live_object_is_accounted_for(
        case in cases(&[PAGES[0], PAGES[1], PAGES[2], SCAN[0]], &[Subject::Objects], object_action()),
    ) {
        run_and_check(case);
    }
}

/// The outcomes of one script under many orders of delivery.
fn in_many_orders(modes: &[Mode], request: Request, script: &[(usize, Action)]) -> Vec<Outcome> {
    let runs = modes.iter().flat_map(|&mode| (0..30).map(move |seed| (mode, seed)));
    runs.map(|(mode, seed)| run_and_check((mode, seed, request, script.to_vec(), Vec::new()))).collect()
}

/// The same, for a script that one thread runs.
fn in_one_thread(modes: &[Mode], request: Request, script: &[Action]) -> Vec<Outcome> {
    in_many_orders(modes, request, &Vec::from_iter(script.iter().map(|&action| (0, action))))
}

fn gap_kinds(outcome: &Outcome) -> Vec<GapKind> {
    let mut kinds: Vec<_> = outcome.summary.gaps.iter().map(|gap| gap.kind.clone()).collect();
    kinds.dedup();
    kinds
}

#[test]
fn a_child_is_watched_though_its_parent_ends_before_its_first_stop() {
    let outcomes = in_many_orders(
        &METHODS,
        TRACE,
        &[(0, Action::Fork), (0, Action::ExitProcess), (0, WRITE), (0, WRITE)],
    );
    assert!(outcomes.iter().all(|outcome| outcome.hits.len() == 2 && outcome.summary.complete));
}

#[test]
fn a_thread_that_cannot_be_armed_is_a_gap_of_its_watch_and_runs_on() {
    let script = [(0, Action::RefuseArming), (0, Action::StartThread), (0, WRITE)];
    for Outcome { summary, .. } in in_many_orders(&[BPF, PTRACE], TRACE, &script) {
        let gaps: Vec<_> = summary.gaps.iter().map(|gap| (gap.watch, &gap.kind)).collect();
        assert_eq!((gaps, summary.threads), (vec![(Some(1), &GapKind::Thread)], Some(1)));
    }
}

#[test]
fn old_follows_a_shared_page_from_one_process_to_the_next() {
    let (write, request) = (Action::Write(SHAREABLE), Request { subject: Subject::At(SHAREABLE), ..TRACE });
    let script = [(0, Action::MapShared), (0, write), (0, Action::Fork), (1, write), (0, write), (1, write)];
    for Outcome { hits, summary, .. } in in_many_orders(&[BPF, SAMPLE], request, &script) {
        let olds: Vec<_> = hits[1..].iter().map(|hit| hit.old.word()).collect();
        assert_eq!((olds, summary.complete), (vec![Some(1), Some(2), Some(3)], true));
    }
}

#[test]
fn a_childs_private_page_is_not_the_one_that_its_parent_has_since_shared() {
    let (write, request) = (Action::Write(SHAREABLE), Request { subject: Subject::At(SHAREABLE), ..TRACE });
    let script = [(0, Action::Fork), (0, Action::MapShared), (0, WRITE), (0, WRITE), (1, write)];
    for Outcome { hits, summary, .. } in in_many_orders(&[SAMPLE], request, &script) {
        assert_eq!((hits.len(), summary.changes), (1, 0));
    }
}

#[test]
fn no_value_is_carried_across_a_lost_trap() {
    let script = [(0, WRITE), (0, Action::FillRing), (0, WRITE), (0, WRITE)];
    for Outcome { hits, summary, .. } in in_many_orders(&[BPF], TRACE, &script) {
        assert_eq!((hits[1].old.word(), value_of(&hits[1]), summary.lost), (None, Some(3), 1));
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the world's store is an x86-64 instruction")]
fn a_page_stays_watched_when_it_is_discarded_or_mapped_over() {
    let [discard, map_over] = [Discard, MapOver].map(|kind| Action::Syscall(kind(BUFFER_PAGES[0])));
    let script = [WRITE_BUFFER, discard, WRITE_BUFFER, map_over, Action::Syscall(Read(BUFFERS[0]))];
    for outcome in in_one_thread(&PAGES, BUFFER, &script) {
        let values: Vec<_> = outcome.hits.iter().map(|hit| hit.old.word().zip(hit.new.word())).collect();
        assert_eq!(values, [(0, 1), (0, 3), (0, 5)].map(Some));
        assert_eq!((outcome.changes.len(), gap_kinds(&outcome)), (1, vec![]));
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the world's store is an x86-64 instruction")]
fn a_write_past_the_protection_is_a_change_and_a_gap() {
    for outcome in in_one_thread(&PAGES, BUFFER, &[Action::WritePinned(BUFFERS[0]), WRITE_BUFFER]) {
        assert_eq!(
            (outcome.hits.len(), outcome.changes.len(), gap_kinds(&outcome)),
            (1, 1, vec![GapKind::Scan])
        );
    }
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "the world's store is an x86-64 instruction")]
fn a_place_beside_a_priority_inheriting_futex_is_scanned() {
    let script = [WRITE_BUFFER, Action::Syscall(LockFutex(BUFFER_PAGES[0])), WRITE_BUFFER];
    for outcome in in_one_thread(&PAGES, BUFFER, &script) {
        assert_eq!(
            (outcome.hits.len(), outcome.changes.len(), gap_kinds(&outcome)),
            (1, 1, vec![GapKind::Scan])
        );
    }
}

#[test]
fn a_debug_register_takes_over_from_a_uprobe_that_is_refused() {
    let (make, free, write) =
        (Action::Call(Make, BLOCKS[0]), Action::Call(Free, BLOCKS[0]), Action::Write(BLOCKS[0]));
    let script = [Action::RefuseUprobe, make, write, free, write, make, write];
    for Outcome { hits, summary, .. } in in_one_thread(&[BPF, PTRACE], OBJECTS, &script) {
        let seen: Vec<_> =
            hits.iter().map(|hit| (value_of(hit), hit.object().map(|object| object.nth))).collect();
        assert_eq!(seen, [(Some(1), Some(1)), (Some(3), Some(2))]);
        assert!(summary.gaps.iter().all(|gap| gap.kind != GapKind::Call), "{summary:?}");
    }
}
