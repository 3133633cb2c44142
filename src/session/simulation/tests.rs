use super::world::{Action, OBJECTS, SHAREABLE, Store, VARIABLES};
use super::{Command, Mode, Outcome, Place, Promise, Request, Simulation};
use crate::model::{GapKind, Hit, Method};
use crate::plan::Untraced;
use crate::testing::seeded;
use proptest::prelude::*;
use proptest::sample::select;

const BPF: Mode = (Method::Bpf, None);
const PTRACE: Mode = (Method::Ptrace, None);
const SAMPLE: Mode = (Method::Sample, Some(Untraced::Sampling));
const METHODS: [Mode; 4] = [BPF, PTRACE, SAMPLE, (Method::Bpf, Some(Untraced::NotNeeded))];
const FIXED: [u64; 3] = [VARIABLES[0], VARIABLES[1], SHAREABLE];
const TRACE: Request = Request { place: Place::At(VARIABLES[0]), only_odd: false, stops: false };
const WRITE: Action = Action::Write(VARIABLES[0]);

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        12 => select(&FIXED).prop_map(Action::Write),
        5 => select(&OBJECTS).prop_map(Action::Write),
        3 => select(&[OBJECTS[0], OBJECTS[1], 0]).prop_map(Action::Repoint),
        6 => select(&[Action::Fork, Action::StartThread]),
        4 => select(&[Action::Exec, Action::ExitThread, Action::ExitProcess, Action::MapShared]),
        1 => select(&[Action::Escape, Action::RefuseArming, Action::FillRing]),
    ]
}

fn request() -> impl Strategy<Value = Request> {
    let place = prop_oneof![3 => select(&FIXED).prop_map(Place::At), 1 => Just(Place::BehindPointer)];
    (place, any::<bool>(), prop::bool::weighted(0.2)).prop_map(|(place, only_odd, stops)| Request {
        place,
        only_odd,
        stops,
    })
}

fn command() -> impl Strategy<Value = Command> {
    prop_oneof![
        3 => request().prop_map(Command::Add),
        1 => (0..4usize).prop_map(Command::Delete),
        1 => (0..4usize).prop_map(Command::Disable),
        2 => (0..4usize).prop_map(Command::Enable),
        1 => Just(Command::Interrupt),
    ]
}

/// The value that the hit's store wrote. The hit's own may be unknown, so the fake gives it as the CPU too.
fn value_of(hit: &Hit) -> u64 {
    let stored = hit.cpu.into();
    assert!(hit.new.word().is_none_or(|new| new == stored), "{hit:?} has the value of another store");
    stored
}

/// The stores that the user was promised to hear of.
fn promised<'a>(promise: &'a Promise, stores: &'a [Store]) -> impl Iterator<Item = &'a Store> {
    let in_time =
        stores.iter().enumerate().filter(|(index, _)| promise.spans.iter().any(|span| span.contains(index)));
    in_time.map(|(_, store)| store).filter(|store| match promise.request.place {
        Place::At(addr) => store.addr == addr,
        Place::BehindPointer => store.pointee == Some(store.addr),
    })
}

/// Each promised store is a hit, filtered, counted as lost or inside a gap; and each hit is a store.
fn check(Outcome { world, promises, hits, summary }: &Outcome) {
    let stores = &world.borrow().stores;
    for (promise, totals) in promises.iter().zip(&summary.watches) {
        let own: Vec<&Hit> = hits.iter().filter(|hit| hit.watch() == totals.watch).collect();
        for (index, hit) in own.iter().enumerate() {
            let store = &stores[value_of(hit) as usize - 1];
            assert_eq!(
                (hit.tid, hit.addr()),
                (store.tid.0, store.addr),
                "a hit is not the store that it shows"
            );
            assert!(
                own[..index].iter().all(|earlier| value_of(earlier) != store.value),
                "{store:?} is two hits"
            );
            let is_undecided = hit.undecided && !hit.new.is_complete();
            assert!(
                !promise.request.only_odd || store.value % 2 == 1 || is_undecided,
                "{store:?} passed the condition"
            );
        }
        let is_inside_gap = |store: &Store| store.excuse.is_some() && !summary.gaps.is_empty();
        let unreported =
            promised(promise, stores).filter(|store| !own.iter().any(|hit| value_of(hit) == store.value));
        let (ruled_out, missing): (Vec<_>, Vec<_>) = unreported
            .filter(|store| !is_inside_gap(store))
            .partition(|store| promise.request.only_odd && store.value % 2 == 0);
        assert!(
            missing.len() as u64 <= totals.lost
                && (missing.len() + ruled_out.len()) as u64 <= totals.lost + totals.filtered,
            "watch {} says nothing of some of {missing:?} and {ruled_out:?}: {summary:?}",
            totals.watch
        );
        assert_eq!(totals.hits, own.len() as u64);
    }
    let may_be_unseen = stores.iter().any(|store| store.excuse.is_some() || store.pointee.is_none());
    assert!(summary.changes == 0 || may_be_unseen, "a change was made up: {summary:?}");
    assert_eq!(summary.complete, summary.lost + summary.changes == 0 && summary.gaps.is_empty());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_write_is_accounted_for_and_no_thread_stays_held(
        method in select(&METHODS),
        seed in any::<u64>(),
        first in request(),
        script in prop::collection::vec((0..12usize, action()), 0..60),
        commands in prop::collection::vec((0..12usize, command()), 0..8),
    ) {
        let mut left = script.len();
        let mut simulation = Simulation::new(method, seed, script);
        simulation.perform(Command::Add(first));
        for (delay, command) in commands {
            left = left.saturating_sub(delay);
            simulation.run(left, 0);
            simulation.perform(command);
        }
        check(&simulation.finish());
    }
}

/// The outcomes of one script under many orders of delivery.
fn in_many_orders(methods: &[Mode], request: Request, script: &[(usize, Action)]) -> Vec<Outcome> {
    let run = |(method, seed)| {
        let mut simulation = Simulation::new(method, seed, script.to_vec());
        simulation.perform(Command::Add(request));
        simulation.finish()
    };
    methods
        .iter()
        .flat_map(|&method| (0..30).map(move |seed| (method, seed)))
        .map(run)
        .inspect(check)
        .collect()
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
    let (write, request) = (Action::Write(SHAREABLE), Request { place: Place::At(SHAREABLE), ..TRACE });
    let script = [(0, Action::MapShared), (0, write), (0, Action::Fork), (1, write), (0, write), (1, write)];
    for Outcome { hits, summary, .. } in in_many_orders(&[BPF, SAMPLE], request, &script) {
        let olds: Vec<_> = hits[1..].iter().map(|hit| hit.old.word()).collect();
        assert_eq!((olds, summary.complete), (vec![Some(1), Some(2), Some(3)], true));
    }
}

#[test]
fn a_childs_private_page_is_not_the_one_that_its_parent_has_since_shared() {
    let (write, request) = (Action::Write(SHAREABLE), Request { place: Place::At(SHAREABLE), ..TRACE });
    let script = [(0, Action::Fork), (0, Action::MapShared), (0, WRITE), (0, WRITE), (1, write)];
    for Outcome { hits, summary, .. } in in_many_orders(&[SAMPLE], request, &script) {
        assert_eq!((hits.len(), summary.changes), (1, 0));
    }
}

#[test]
fn no_value_is_carried_across_a_lost_trap() {
    let script = [(0, WRITE), (0, Action::FillRing), (0, WRITE), (0, WRITE)];
    for Outcome { hits, summary, .. } in in_many_orders(&[BPF], TRACE, &script) {
        assert_eq!((hits[1].old.word(), value_of(&hits[1]), summary.lost), (None, 3, 1));
    }
}
