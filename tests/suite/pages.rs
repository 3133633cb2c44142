//! The `pages` backend: every write to a large place is a hit, and the program cannot tell.

use crate::support::*;
use nix::sys::signal::Signal;
use std::time::Duration;

fn paged(arguments: &[&str], scene: &[&str]) -> Run {
    watch("auto", arguments, &[&[&*WIDE.build()], scene].concat())
}

fn warnings(ran: &Run) -> String {
    Json::from_iter(ran.all("warning").into_iter().cloned()).to_string()
}

#[test]
fn data_the_heap_and_stacks_are_covered() {
    if !can_protect_pages() {
        return;
    }
    let data = paged(&["initialized"], &["data"]).clean();
    assert_eq!(data.parts("hit"), json!([["initialized[2]", 3, 30], ["initialized[2999]", 4, 40]]));
    assert_eq!(data.all("warning").len(), 0, "{data:#?}");
    let heap = paged(&["*block"], &["heap"]).clean();
    assert_eq!(heap.parts("hit"), json!([["block->words[10]", 0, 1], ["block->words[13]", 0, 4]]));
    let stack = paged(&["on_stack::local"], &["stack"]).clean();
    let written = [10, 11, 5000, 5001, 100, 101].map(|index| format!("on_stack::local[{index}]"));
    assert_eq!((stack.each("part"), stack.each("new")), (json!(written), json!([9, 8, 9, 8, 9, 8])));
    assert_eq!(functions(stack.all("hit")[0])[..2], ["fill", "on_stack"]);
}

#[test]
fn every_call_of_a_recursion_is_watched() {
    if can_protect_pages() {
        assert_eq!(
            paged(&["descend::level"], &["recursion"]).clean().each("new"),
            json!([1, 2, 3, 4, 5, 6, 7, 8])
        );
    }
}

#[test]
fn filters_and_actions_work_as_with_registers() {
    if !can_protect_pages() {
        return;
    }
    let parts = |arguments: &[&str]| paged(arguments, &["stray"]).clean().each("part");
    assert_eq!(parts(&["db.page", "--changed"]), json!(["db.page[0]", "db.page[2458]", "db.page[8191]"]));
    assert_eq!(parts(&["db.page", "--allow", "honest"]), json!(["db.page[2458]", "db.page[2458]"]));
    assert_eq!(parts(&["db.page if old == 7 && db.flags == 1"]), json!(["db.page[2458]"]));
    assert_eq!(parts(&["db if new.flags != old.flags"]), json!(["db.flags"]));
    assert_eq!(parts(&["db.page[2000..3000]", "-n", "1"]), json!(["db.page[2458]"]));
    assert_eq!(parts(&["db.page:k"]), json!([]));
    let killed = paged(&["db.page if new == 7", "--on-hit", "kill"], &["stray"]);
    assert_eq!((killed.status, killed.accessors()), (137, vec!["stray"]));
    let script = "watch table[*].len if new < 0 { print new; print table[99].len }; run";
    let ran = session("auto", script, &[&WIDE.build(), "table"]).clean();
    assert_eq!(ran.all("value").iter().map(|it| it["value"].clone()).collect::<Json>(), json!([-1, 0]));
}

#[test]
fn a_session_gives_the_slots_back_and_takes_them_again() {
    if !can_protect_pages() {
        return;
    }
    let script =
        "trace a; trace b; trace c; watch d; trace db.page; run; delete 5; delete 4; trace f; continue";
    let ran = session("auto", script, &[&WIDE.build(), "six"]).clean();
    assert_eq!(ran.each("spec"), json!(["a", "b", "c", "d", "f"]));
    assert_eq!(ran.backends().last(), Some(&"registers"), "{ran:#?}");
}

#[test]
fn one_memset_or_memcpy_is_a_few_hits_that_span_it_all() {
    if !can_protect_pages() {
        return;
    }
    for (scene, len) in
        ["memset", "memcpy"].into_iter().flat_map(|it| [20, 700, 5000, 20_000_000].map(|len| (it, len)))
    {
        let ran = paged(&["big[0..30000000]"], &[scene, &len.to_string()]).clean();
        let span = |hit: &&Json| match hit["written_len"].as_u64() {
            Some(len) => (address(&hit["written_addr"]), len),
            None => (address(&hit["part_addr"]), hit["new_bytes"].as_str().unwrap().len() as u64 / 2),
        };
        let (hits, start) = (ran.all("hit"), address(&ran.one("armed")["addr"]) + 100);
        let ends = hits
            .iter()
            .map(span)
            .fold((u64::MAX, 0), |(low, high), (at, len)| (low.min(at), high.max(at + len)));
        assert!(hits.len() <= 4 && ends == (start, start + len), "{scene} {len}: {ran:#?}");
        for hit in hits {
            assert!(
                functions(hit)[1..].starts_with(&[if scene == "memset" { "wipe" } else { "copy" }]),
                "{hit}"
            );
            assert!(hit["new_bytes"].as_str().unwrap().len() <= 512);
        }
    }
    let rows = paged(&["table[*].len if new < 0"], &["wipe_table"]).clean();
    assert!(rows.all("hit").len() <= 3 && rows.each("part")[0] == "table[50].len", "{rows:#?}");
}

#[test]
fn system_calls_write_whole_and_are_hits() {
    if !can_protect_pages() {
        return;
    }
    let reads = paged(&["db.page"], &["read", "300"]).clean();
    assert_eq!(
        (reads.each("part"), reads.each("mode")),
        (json!(["db.page[40..44]"; 300].to_vec()), json!(["kernel"; 300].to_vec()))
    );
    // The call sleeps between its two halves, and the other thread must run meanwhile.
    let halves = paged(&["db.page"], &["halves"]).clean();
    assert_eq!(
        halves.parts("hit"),
        json!([["db.page[5000]", 0, 1], ["db.page[10..30]", "", "first halflater half"]])
    );
    assert_eq!(paged(&["db.page", "--summary"], &["relay", "700"]).clean().one("summary")["hits"], 6 * 700);
    assert_eq!(paged(&["db.page", "--summary"], &["sleepers"]).clean().one("summary")["hits"], 50);
}

#[test]
fn signal_handlers_and_their_frames_are_seen() {
    if !can_protect_pages() {
        return;
    }
    assert_eq!(paged(&["db.page"], &["signal"]).clean().accessors(), ["on_signal"]);
    let ran = paged(&["big", "db.page"], &["signal_stack"]).clean();
    assert_eq!(
        (&ran.each("mode")[0], ran.accessors().last()),
        (&json!("kernel"), Some(&"on_signal")),
        "{ran:#?}"
    );
}

#[test]
fn children_have_their_own_copy_and_share_what_is_shared() {
    if !can_protect_pages() {
        return;
    }
    let forked = paged(&["initialized"], &["fork"]).clean();
    assert_eq!((forked.each("old"), forked.each("new")), (json!([2, 10, 10]), json!([10, 20, 30])));
    let shared = paged(&["*block"], &["shared"]).clean();
    assert_eq!((shared.each("old"), shared.backends()), (json!([0, 1, 2]), vec!["pages"]));
}

#[test]
fn protection_outlasts_discarding_moving_and_mapping_again() {
    if !can_protect_pages() {
        return;
    }
    let discarded = paged(&["*block"], &["discard"]);
    assert_eq!(
        (discarded.each("new"), discarded.parts("change")),
        (json!([1, 2]), json!([["block->words[1]", 1, 0]]))
    );
    let moved = paged(&["*block"], &["remap"]).clean();
    assert_eq!((moved.each("old"), moved.each("new")), (json!([0, 1, 0, 0]), json!([1, 2, 3, 4])));
    assert_has(&warnings(&moved), &["unmapped", "mapped over"]);
}

#[test]
fn a_sandboxed_or_unprivileged_process_is_protected_and_keeps_no_descriptor() {
    if !can_protect_pages() {
        return;
    }
    let scenes = ["seccomp", "unprivileged"].into_iter();
    for scene in
        scenes.filter(|&it| it == "seccomp" || has_feature("/dev/userfaultfd", "test -e /dev/userfaultfd"))
    {
        let (ran, target) = attach("auto", &["initialized"], &[&WIDE.build(), scene]);
        assert_eq!(
            (ran.clean().parts("hit"), target.status),
            (json!([["initialized[1]", 2, 5]]), 0),
            "{scene}"
        );
        assert!(scene == "seccomp" || target.stdout.ends_with("\n3\n"), "{target:?}");
    }
}

#[test]
fn locks_and_thread_local_arrays_do_not_break_the_program() {
    if !can_protect_pages() {
        return;
    }
    for (scene, count) in [("mutex", 90), ("shared_mutex", 90), ("condition", 60)] {
        let ran = paged(&["guarded"], &[scene, "30"]).clean();
        let counted = ran.all("hit").iter().filter(|hit| hit["part"] == "guarded.count").count();
        assert_eq!((ran.stdout.trim(), counted), (&*count.to_string(), count), "{scene}");
    }
    let robust = paged(&["guarded"], &["robust"]);
    assert_eq!((robust.status, robust.backends()), (0, vec!["pages"]), "{robust:#?}");
    let own_calls = Recipe("wide.c", "-g -O0 -DRAW_FUTEX").build();
    for (ran, why) in [
        (paged(&["guarded"], &["inheriting_mutex"]), "futex"),
        (watch("auto", &["guarded"], &[&own_calls, "wake_op"]), "futex"),
        (paged(&["own"], &["own"]), "thread's own record"),
    ] {
        assert_eq!((ran.status, ran.backends().last()), (0, Some(&"scan")), "{ran:#?}");
        assert!(!ran.all("change").is_empty(), "{ran:#?}");
        assert_has(&ran.one("summary")["gaps"].to_string(), &["\"scan\"", why]);
    }
}

#[test]
fn a_hot_neighbour_is_named_and_an_attached_process_gets_its_time_back() {
    if !can_protect_pages() {
        return;
    }
    let target = &mut Live::gated(&[&WIDE.build(), "neighbour"]);
    let mut watcher = target.watched("auto", &["db.page"]);
    target.send("");
    assert_has(&watcher.until("\"warning\""), &["`db.reads`", "only compared"]);
    assert_has(&watcher.until("\"armed\""), &["\"backend\":\"scan\""]);
    target.send("");
    assert_eq!(watcher.finish().parts("change"), json!([["db.page[2458]", 0, 1]]));

    let mut launched = Live::start(&mut tripline(&[
        "watch",
        "db.page",
        "--json",
        "-o",
        "-",
        "--",
        &WIDE.build(),
        "neighbour",
    ]));
    assert_has(&launched.until("\"warning\""), &["`db.reads`", "--wide scan"]);
    assert_eq!(launched.finish().clean().parts("hit"), json!([["db.page[2458]", 0, 1]]));
}

/// Some kills come while the process is being set up, and the rest while its threads write.
#[test]
fn kill_9_leaves_a_protected_process_whole() {
    if !can_protect_pages() {
        return;
    }
    let kills = repeats("TRIPLINE_KILLS", 12);
    let mut random = Random(15);
    for round in 0..kills {
        let target = Live::gated(&[&WIDE.build(), "hammer"]);
        let arguments = ["watch", "slots", "initialized", "--json", "--summary", "-p", &target.pid()];
        let mut watcher = Live::start(&mut tripline(&arguments));
        if round % 2 == 0 {
            watcher.until("\"armed\"");
        }
        std::thread::sleep(Duration::from_micros(random.below(30_000) as u64));
        watcher.signal(Signal::SIGKILL);
        watcher.finish();
        std::thread::sleep(Duration::from_millis(3));
        let ended = target.finish();
        assert_eq!(ended.status, 0, "round {round}: {ended:?}");
    }
}

#[test]
fn a_process_runs_on_unprotected_after_a_detach() {
    if !can_protect_pages() {
        return;
    }
    let target = Live::gated(&[&WIDE.build(), "hammer"]);
    for _ in 0..3 {
        let ran = target.watched("auto", &["slots", "initialized", "--duration", "50ms"]).finish().clean();
        let own: Vec<_> = ran.all("hit").into_iter().filter(|hit| hit["part"] == "slots[0]").collect();
        assert!(
            own.iter().all(|hit| hit["old"].as_i64().map(|old| old + 1) == hit["new"].as_i64()),
            "{ran:#?}"
        );
        let flags = std::fs::read_to_string(format!("/proc/{}/smaps", target.pid())).unwrap();
        assert!(!flags.contains(" uw"), "some mapping is still registered");
    }
    assert_eq!(target.finish().status, 0);
}
