//! A value is right or unknown, and a condition on an unknown value is undecided: when threads race, when a
//! mask decides what is written, and when the kernel writes unseen.

use crate::support::*;
use nix::sys::signal::Signal;
use std::collections::HashMap;

const RACES: Recipe = Recipe("races.c", "-g -O2");

/// How often each race is run.
fn runs() -> u64 {
    repeats("TRIPLINE_RACES", 1)
}

/// The instructions in the program are x86-64's.
fn can_race() -> bool {
    has_feature("an x86-64 processor", "test $(uname -m) = x86_64")
}

fn watch_as_nobody(method: &str, arguments: &[&str], scene: &[&str]) -> Run {
    let scratch = Scratch::new();
    std::fs::copy(RACES.build(), scratch.path("races")).unwrap();
    let tripline = as_nobody(&scratch, &["watch", "--method", method, "--wide", "scan"]);
    launch(tripline, arguments, &[&[&*scratch.path("races")], scene].concat())
}

/// The scene under each method that loses nothing, and as a plain user, each with a name for messages.
fn under_every_method(arguments: &[&str], scene: &[&str]) -> Vec<(&'static str, Run)> {
    let mut all = Vec::new();
    if !can_race() {
        return all;
    }
    let program = RACES.build();
    for _ in 0..runs() {
        for method in lossless_methods() {
            all.push((method, watch(method, arguments, &[&[&*program], scene].concat()).clean()));
        }
        all.push(("a plain user", watch_as_nobody("ptrace", arguments, scene).clean()));
    }
    all
}

#[track_caller]
fn assert_right_or_unknown(hit: &Json, old: i64, new: i64, method: &str) {
    let is_fine = |field: &str, right: i64| hit[field].is_null() || hit[field] == right;
    assert!(is_fine("old", old) && is_fine("new", new), "{method}: {old} -> {new} is shown as {hit}");
}

/// Each hit with the value that its write has found, by the program's own account.
fn with_truth(ran: &Run) -> Vec<(&Json, i64)> {
    let numbers =
        |line: &str| Vec::from_iter(line.split(' ').map(|it| it.parse::<i64>().unwrap())).into_iter();
    let mut found: HashMap<i64, _> =
        ran.stdout.lines().map(numbers).map(|mut it| (it.next().unwrap(), it)).collect();
    let mut next = |hit: &Json| found.get_mut(&hit["tid"].as_i64().unwrap()).unwrap().next().unwrap();
    let hits = ran.all("hit").into_iter().map(|hit| (hit, next(hit))).collect();
    assert!(found.values().all(|left| left.len() == 0), "writes are missing from {ran:#?}");
    hits
}

#[test]
fn the_flags_decide_a_condition_when_another_thread_has_already_undone_the_write() {
    for (method, ran) in under_every_method(&["balance if new < 0"], &["overdraw", "30"]) {
        assert_eq!(ran.each("undecided"), json!(vec![false; 30]), "{method}: {ran:#?}");
        for hit in ran.all("hit") {
            assert_right_or_unknown(hit, 10, -90, method);
        }
    }
}

#[test]
fn a_count_reaches_zero_as_often_as_the_program_sees_it() {
    for spec in ["refs if new == 0", "refs if old == 1 && new < 1"] {
        for (method, ran) in under_every_method(&[spec], &["refs", "150"]) {
            let zeros: usize = ran.stdout.trim().parse().unwrap();
            let hits =
                ran.all("hit").into_iter().map(|hit| json!([hit["old"], hit["new"], hit["undecided"]]));
            assert_eq!(Json::from_iter(hits), json!(vec![json!([1, 0, false]); zeros]), "{spec}, {method}");
        }
    }
}

#[test]
fn racing_writes_of_every_kind_have_values_that_are_right_or_unknown() {
    for scene in [["turns", "144"], ["tickets", "100"]] {
        for (method, ran) in under_every_method(&["word"], &scene) {
            for (hit, old) in with_truth(&ran) {
                assert_right_or_unknown(hit, old, old + 1, method);
                assert!(scene[0] != "tickets" || hit["old"] == old, "xadd gives the old value: {hit}");
            }
        }
    }
}

#[test]
fn a_race_makes_no_true_condition_false() {
    let cases: [(&[&str], _, usize); 4] = [
        (&["word if new == old + 1"], ["turns", "72"], 144),
        (&["word if new > 1000"], ["turns", "72"], 144),
        (&["word", "--changed"], ["flag", "50"], 100),
        (&["balance", "--changed"], ["overdraw", "30"], 60),
    ];
    for (arguments, scene, writes) in cases {
        for (method, ran) in under_every_method(arguments, &scene) {
            assert_eq!(ran.all("hit").len(), writes, "{arguments:?}, {method}: {ran:#?}");
        }
    }
}

#[test]
fn writes_that_do_not_race_keep_their_values() {
    for (method, ran) in under_every_method(&["word"], &["locked", "50"]) {
        for (hit, old) in with_truth(&ran) {
            assert_right_or_unknown(hit, old, old + 1, method);
            assert!(method == "sample" || hit["old"] == old && hit["new"] == old + 1, "{method}: {hit}");
        }
    }
    for (method, ran) in under_every_method(&["apart"], &["apart", "100"]) {
        let mut counts = [0, 0];
        for hit in ran.all("hit").into_iter().filter(|_| method != "sample") {
            let own = usize::from(hit["part"] == "apart.own[1]");
            let values = json!([hit["old"]["own"][own], hit["new"]["own"][own]]);
            assert_eq!(values, json!([counts[own], counts[own] + 1]), "{method}: {hit}");
            counts[own] += 1;
        }
    }
}

#[test]
fn every_read_modify_write_of_a_single_thread_has_its_exact_values() {
    for arguments in [&["word"][..], &["word if new != 12345"]] {
        for (method, ran) in under_every_method(arguments, &["forms"]) {
            let after = ran.stdout.split_whitespace().map(|it| it.parse().unwrap());
            let values: Vec<i64> = std::iter::once(1000).chain(after).collect();
            assert_eq!(ran.all("hit").len(), values.len() - 1, "{method}: {ran:#?}");
            for (hit, step) in ran.all("hit").into_iter().zip(values.windows(2)) {
                assert_right_or_unknown(hit, step[0], step[1], method);
                assert!(
                    method == "sample" || json!([hit["old"], hit["new"]]) == json!(step),
                    "{method}: {hit}"
                );
            }
        }
    }
}

fn assert_masked_stores_hit(scene: &str, values: [u32; 2]) {
    for (method, ran) in under_every_method(&["lanes[1]"], &[scene]) {
        if method == "sample" {
            // A sample has no vector registers.
            assert!(ran.all("hit").len() >= 2, "{ran:#?}");
            assert!(ran.all("hit").iter().all(|hit| hit["undecided"] == true), "{ran:#?}");
        } else {
            let expected = (json!(values), json!([false, false]));
            assert_eq!((ran.each("new"), ran.each("undecided")), expected, "{method}: {ran:#?}");
        }
    }
}

#[test]
fn a_masked_store_is_a_hit_only_where_its_mask_lets_it_write() {
    if has_feature("a processor with avx2", "grep -qw avx2 /proc/cpuinfo") {
        assert_masked_stores_hit("avx", [7, 7]);
    }
}

#[test]
#[ignore = "needs AVX-512; tests/run.sh runs it on a processor that has that"]
fn with_avx512_a_masked_store_is_a_hit_only_where_its_mask_lets_it_write() {
    assert_masked_stores_hit("avx512", [7, 8]);
}

#[test]
#[ignore = "needs AVX-512; tests/run.sh runs it on a processor that has that"]
fn with_avx512_a_short_memset_of_a_neighbour_is_no_hit_even_where_no_thread_is_held() {
    for (method, ran) in under_every_method(&["lanes[1]", "lanes[0]"], &["short"]) {
        assert_eq!((ran.each("watch"), ran.each("undecided")), (json!([2]), json!([false])), "{method}");
    }
}

#[test]
fn one_step_of_a_string_instruction_writes_where_its_register_was() {
    for (method, ran) in under_every_method(&["lanes[1]"], &["steps"]) {
        assert_eq!(ran.each("new"), json!([0x4400_0000, 5]), "{method}");
    }
}

#[test]
fn a_store_does_not_take_the_blame_for_an_unseen_write_beside_it() {
    if can_race() {
        let ran = watch_as_nobody("ptrace", &["lanes[0..2]"], &["beside"]);
        assert_eq!(ran.parts("change"), json!([["lanes[0]", [0, 0], [0x0101_0101, 0]]]));
        assert_eq!(ran.parts("hit"), json!([["lanes[1]", [0x0101_0101, 0], [0x0101_0101, 2]]]));
    }
}

#[test]
fn a_vector_load_of_a_neighbour_has_a_note_and_a_plain_read_has_none() {
    for (method, ran) in under_every_method(&["account.key:r:u"], &["neighbour"]) {
        let notes = ran.each("note");
        assert_has(notes[0].as_str().unwrap(), &["vector load", "may only have passed over account.key"]);
        assert_eq!((ran.all("hit").len(), &notes[1]), (2, &Json::Null), "{method}");
    }
}

#[test]
fn a_system_calls_unseen_write_is_a_change_however_soon_the_place_goes() {
    const ONES: i32 = 0x0101_0101;
    let cases = [
        ("serve::request.is_admin", "returns"),
        ("serve::request.is_admin", "exits"),
        ("lend::is_admin", "lends"),
        ("current->is_admin", "moves"),
        ("request_new()->is_admin", "frees"),
        ("per_thread", "thread"),
        ("refs", "adds"),
    ];
    for (spec, scene) in if can_race() { &cases[..] } else { &[] } {
        let ran = watch_as_nobody("ptrace", &[spec], &[scene]);
        let change = ran.one("change");
        assert_eq!(
            json!([change["old"], change["new"], ran.one("summary")["complete"]]),
            json!([0, ONES, false]),
            "{scene}"
        );
        if *scene == "adds" {
            assert_eq!((ran.each("old"), ran.each("new")), (json!([ONES]), json!([ONES + 1])));
        }
    }
}

#[test]
fn old_is_not_chained_across_samples_that_were_lost_on_another_cpu() {
    if !can_race() || !can_sample() {
        return;
    }
    for _ in 0..runs() {
        let mut target = Live::gated(&[&RACES.build(), "wanders"]);
        let watcher = target.watched("sample", &["word"]);
        target.send("");
        target.until("ready");
        watcher.signal(Signal::SIGSTOP);
        target.send("");
        target.until("ready");
        watcher.signal(Signal::SIGCONT);
        let target = std::thread::spawn(|| target.finish());
        let ran = watcher.finish();
        assert!(target.join().unwrap().status == 0 && ran.one("summary")["lost"] != 0, "{ran:#?}");
        for hit in ran.all("hit") {
            let new = hit["new"].as_i64().unwrap();
            assert_right_or_unknown(hit, new - 1, new, "sample");
        }
    }
}

#[test]
fn variables_that_are_left_as_typed_expressions_have_their_values() {
    let expected = [
        ("area", "-11.875"),
        ("stretched", "3.75"),
        ("depth", "4.75"),
        ("half", "1.5"),
        ("rows", "-4"),
        ("mean", "-1.25"),
        ("each", "2635249153387078800"),
        ("rest", "0"),
        ("is_wide", "1"),
    ];
    let all_hold = expected.map(|(name, value)| format!("{name} == {value}")).join(" && ");
    let spec = format!("typed_stack.c:{} if {all_hold}", line_of("typed_stack.c", "measured"));
    // DWARF 4 has these operations as GNU extensions.
    for recipe in [Recipe("typed_stack.c", "-g -O2"), Recipe("typed_stack.c", "-g -gdwarf-4 -O2")] {
        for method in holding_methods() {
            let ran = watch(method, &[&spec], &[&recipe.build()]).clean();
            assert_eq!(ran.each("undecided"), json!([false]), "{} {method}", recipe.1);
        }
    }
}
