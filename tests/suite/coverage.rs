//! "0 hits, complete" is a promise: what tripline does not see, it says.

use crate::support::*;
use std::process::Command;

/// tripline behind another command, such as `prlimit`.
/// Each method that holds threads, and `ptrace` again where perf is forbidden.
fn ways_to_hold() -> Vec<Command> {
    let with_perf = holding_methods().into_iter().map(|method| tripline(&["watch", "--method", method]));
    with_perf.chain([behind(&[&Recipe("sandbox.c", "-O1").build()], &["watch"])]).collect()
}

/// The watch and kind of each gap, after checking what must come with one.
#[track_caller]
pub fn gaps(ran: &Run) -> Json {
    let summary = ran.one("summary");
    let gaps = summary["gaps"].as_array().unwrap();
    for gap in gaps {
        let is_blind_spot = summary["blind_spots"].as_array().unwrap().contains(&gap["detail"]);
        assert!(is_blind_spot && summary["complete"] == false, "{summary}");
    }
    gaps.iter().map(|gap| json!([gap["watch"], gap["kind"]])).collect()
}

fn warnings(ran: &Run) -> String {
    ran.all("warning").iter().map(|warning| warning["message"].to_string()).collect()
}

/// `TRIPLINE_DAEMONS` raises the count for the documented figure.
#[test]
fn a_daemons_writes_are_all_seen() {
    let runs = repeats("TRIPLINE_DAEMONS", 10);
    for (method, run) in methods().into_iter().flat_map(|method| (0..runs).map(move |run| (method, run))) {
        let generations = (1 + run % 2).to_string();
        let ran = watch(method, &["total", "--summary"], &[&ELUSIVE.build(), "daemon", &generations]).clean();
        assert_eq!(ran.one("summary")["hits"], 100, "{method}");
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("cp {} app", ELUSIVE.build()));
    for method in holding_methods().repeat(5) {
        let ran = watch(method, &["total@app"], &["sh", "-c", &format!("{} daemon &", scratch.path("app"))]);
        assert_eq!(ran.clean().all("hit").len(), 100, "{method}");
    }
}

#[test]
fn past_the_limit_on_open_files_the_program_ends_and_the_rest_is_a_gap() {
    if !has_tools(&["prlimit"]) {
        return;
    }
    for (method, scene) in holding_methods().into_iter().flat_map(|m| [(m, "crowd"), (m, "brood")]) {
        let limited = behind(&["prlimit", "--nofile=100"], &["watch", "--method", method]);
        let ran = launch(limited, &["total", "--summary"], &[&ELUSIVE.build(), scene, "150"]);
        let summary = ran.one("summary");
        assert!(
            ran.status == 0 && gaps(&ran).as_array().unwrap().contains(&json!([1, "thread"])),
            "{ran:#?}"
        );
        assert_has(&summary["gaps"].to_string(), &["open files"]);
        // Each thread but the first writes once.
        assert_eq!(summary["hits"].as_u64().unwrap() + 1, summary["threads"], "{ran:#?}");
    }
}

#[test]
fn a_child_that_cannot_be_traced_is_seen_or_is_a_gap() {
    for (as_thread, kind) in [("0", "process"), ("1", "thread")] {
        let program = [&ELUSIVE.build(), "untraced", as_thread];
        for tripline in ways_to_hold() {
            assert_eq!(gaps(&launch(tripline, &["total"], &program)), json!([[1, kind]]));
        }
        if can_sample() {
            assert_eq!(watch("sample", &["total"], &program).clean().all("hit").len(), 1);
        }
    }
    let left_alone = watch("auto", &["total", "--no-follow-forks"], &[&ELUSIVE.build(), "untraced", "0"]);
    assert!(left_alone.clean().all("hit").is_empty());
}

#[test]
fn a_script_variable_does_not_take_away_a_locals_hook() {
    for method in holding_methods() {
        let script = "set $n = 3; trace tally::step if new > $n; continue";
        assert_eq!(
            session(method, script, &[&ELUSIVE.build(), "tally"]).clean().each("new"),
            json!([4, 5, 4, 5])
        );
    }
    let indexed =
        session("auto", "set $i = 9; trace scribble::junk[$i]; continue", &[&ELUSIVE.build(), "split"]);
    assert_eq!(indexed.clean().each("new"), json!([1]));
}

#[test]
fn a_condition_sees_the_present_value_of_what_the_script_has() {
    let cases = [
        ("set $on = 0; trace total if $on; break mark { set $on = !$on }", json!([3, 4])),
        ("break mark {}; trace total if hits(1) == 2", json!([5, 6])),
        // These have to be armed anew, as the variable outgrows its type or is no number.
        ("set $n = 0; trace total if new + 5000000000 == $n; break mark { set $n = 5000000003 }", json!([3])),
        (
            "set $s = \"\"; trace total if record.text != $s; break mark { set $s = \"x\" }",
            json!([3, 4, 5, 6]),
        ),
    ];
    for (method, (script, expected)) in
        holding_methods().into_iter().flat_map(|m| cases.iter().map(move |c| (m, c)))
    {
        let ran = session(method, &format!("{script}; continue"), &[&ELUSIVE.build(), "switch"]).clean();
        let writes = ran.all("hit").into_iter().filter(|hit| hit["access"] == "w");
        assert_eq!(&writes.map(|hit| hit["new"].clone()).collect::<Json>(), expected, "{method}: {script}");
    }
}

#[test]
fn a_forked_child_is_filtered_by_its_own_values() {
    for method in holding_methods() {
        let ran = watch(method, &["total:w:u", "--changed"], &[&ELUSIVE.build(), "forked-filter"]);
        let hit = ran.one("hit");
        assert_eq!(
            (&hit["old"], &hit["new"], ran.all("change").len()),
            (&json!(0), &json!(42), 1),
            "{method}"
        );
        assert_ne!(hit["pid"], ran.one("start")["pid"]);
    }
}

#[test]
fn a_local_named_at_a_stop_lives_on_in_a_forked_child() {
    let line = line_of("elusive.c", "split");
    let script = format!(
        "break elusive.c:{line}; run; delete 1; trace mine; break mark; continue; list; continue; list"
    );
    for method in holding_methods() {
        let ran = session(method, &script, &[&ELUSIVE.build(), "split"]).clean();
        assert_eq!(ran.each("new"), json!([null, 1, null, 7, 8]), "{method}");
        let enabled: Json =
            ran.all("watches").iter().map(|list| list["watches"][0]["enabled"].clone()).collect();
        assert_eq!(enabled, json!([true, false]), "{method}");
    }
}

#[test]
fn no_trap_is_lost_while_other_threads_calls_come_and_go() {
    for tripline in ways_to_hold() {
        let ran = launch(
            tripline,
            &["leave::from->users"],
            &[&Recipe("elusive.c", "-g -O2 -fno-ipa-cp -fno-ipa-sra").build(), "pool"],
        );
        assert_eq!(ran.clean().accessors().iter().filter(|&&function| function == "leave").count(), 800);
    }
    for threads in [4, 24] {
        let sandboxed = ways_to_hold().pop().unwrap();
        let ran = launch(
            sandboxed,
            &["parse::len", "--summary"],
            &[&PLACES.build(), "callers", &threads.to_string()],
        );
        assert_eq!(ran.clean().one("summary")["hits"], threads * 40);
    }
}

#[test]
fn without_perf_a_write_just_before_the_end_is_a_hit_and_no_change() {
    let ran = launch(ways_to_hold().pop().unwrap(), &["owner"], &[&THREADS.build(), "forks", "200"]).clean();
    assert_eq!(ran.all("hit").len(), 200);
}

#[test]
fn shared_memory_has_one_history_in_all_processes() {
    for (elsewhere, spec) in [("0", "*cell"), ("1", "*cell"), ("1", "*cell if new == old + 1")] {
        for tripline in ways_to_hold() {
            let ran = launch(tripline, &[spec], &[&ELUSIVE.build(), "shared", elsewhere]).clean();
            assert_eq!((ran.each("old"), ran.each("new")), (json!([0, 1, 2]), json!([1, 2, 3])), "{ran:#?}");
        }
    }
}

#[test]
fn shared_memory_is_a_stated_blind_spot() {
    for tripline in ways_to_hold() {
        let ran = launch(tripline, &["*cell"], &[&ELUSIVE.build(), "alias"]);
        assert_has(&ran.one("summary")["blind_spots"].to_string(), &["shared memory", "another mapping"]);
    }
    let private = watch("auto", &["*cell"], &[&ELUSIVE.build(), "protect"]).clean();
    assert!(!private.one("summary")["blind_spots"].to_string().contains("shared"));
}

#[test]
fn memory_that_is_mapped_over_or_unmapped_is_said_to_be() {
    for method in holding_methods().into_iter().filter(|_| has_perf("records of mappings")) {
        let ran = watch(method, &["*cell"], &[&ELUSIVE.build(), "remap"]);
        assert_has(&warnings(&ran), &["mapped over", "unmapped"]);
        assert_eq!((ran.each("old"), ran.each("new")), (json!([0, 0]), json!([1, 3])), "{method}");
        let protected = watch(method, &["*cell"], &[&ELUSIVE.build(), "protect"]).clean();
        assert_eq!((warnings(&protected), protected.each("old")), (String::new(), json!([0, 1])), "{method}");
    }
    assert_has(
        &warnings(&launch(ways_to_hold().pop().unwrap(), &["*cell"], &[&ELUSIVE.build(), "remap"])),
        &["unmapped"],
    );
}

#[test]
fn a_change_gives_the_error_exitcode_unless_it_is_ruled_out() {
    let cases: [(&[&str], i32); 7] = [
        (&["--error-exitcode", "9"], 9),
        (&["--error-exitcode", "9", "--if", "new < old"], 9),
        (&["--error-exitcode", "9", "--if", "tid == 1"], 9),
        (&["--error-exitcode", "9", "--if", "new > old"], 0),
        (&["--error-exitcode", "9", "--allow", "main"], 0),
        (&["--error-exitcode", "9", "--strict"], 9),
        (&["--strict"], 125),
    ];
    for (options, status) in cases {
        let ran = watch("auto", &[&["record.limit:w:u"], options].concat(), &[&ELUSIVE.build(), "overread"]);
        assert_eq!((ran.status, &ran.one("change")["new"]), (status, &json!(0)), "{options:?}");
    }
}

#[test]
fn strict_fails_on_a_gap_and_the_text_ends_with_why() {
    let program = ["--wide", "off", "--", &PLACES.build(), "recurse"];
    let ran = run(&[&["watch", "recurse::level", "--strict"], &program[..]].concat());
    assert_eq!((ran.status, ran.stderr.lines().last()), (125, Some("incomplete: 1 gap")));
    assert_eq!(
        run(&[&["session", "--strict", "-e", "trace recurse::level; run"], &program[..]].concat()).status,
        125
    );
    assert_eq!(
        gaps(&watch("auto", &["recurse::level", "--wide", "off"], &program[3..])),
        json!([[1, "call"]])
    );
    watch("auto", &["total", "--strict"], &[&ELUSIVE.build(), "count"]).clean();
}

#[test]
fn report_shows_the_gaps_of_a_real_run() {
    let shown = Scratch::new().sh(&format!(
        "$TRIPLINE watch recurse::level --wide off --json -o log -- {} recurse; $TRIPLINE report log --html page; cat page",
        PLACES.build()
    ));
    assert_has(&shown, &["gap: watch 1: Recursion", "incomplete: 1 gap"]);
    assert_has(shown.split("<html").nth(1).unwrap(), &["Recursion went deeper"]);
}

#[test]
fn an_exec_that_is_not_followed_is_a_gap() {
    if can_sample() {
        assert_eq!(gaps(&watch("sample", &["owner"], &[&THREADS.build(), "exec"])), json!([[1, "process"]]));
    }
}

#[test]
fn each_return_is_a_read_of_its_return_address() {
    for (method, access) in holding_methods().into_iter().flat_map(|m| [(m, "r"), (m, "rw")]) {
        let ran = watch(method, &[&format!("tally::return:{access}")], &[&ELUSIVE.build(), "tally"]).clean();
        assert_eq!((ran.each("access"), ran.accessors()), (json!(["r", "r"]), vec!["main"; 2]), "{method}");
    }
}

#[test]
fn a_time_namespace_hides_nothing() {
    if !has_feature("a time namespace", "unshare --time --monotonic -100 true") {
        return;
    }
    for (method, offset) in methods().into_iter().flat_map(|m| [(m, "-100"), (m, "100000")]) {
        let shifted =
            behind(&["unshare", "--time", "--fork", "--monotonic", offset], &["watch", "--method", method]);
        let ran = launch(shifted, &["total"], &[&ELUSIVE.build(), "count"]).clean();
        assert_eq!((ran.each("new"), ran.accessors()), (json!([1, 2, 3]), vec!["count_to"; 3]), "{method}");
        assert!((1..90_000_000_000).contains(&ran.each("time_ns")[2].as_u64().unwrap()), "{ran:#?}");
    }
}

#[test]
fn traps_that_are_no_hits_are_counted_by_their_reason() {
    for method in lossless_methods() {
        let ran = watch(method, &["total:r"], &[&ELUSIVE.build(), "count"]).clean();
        let totals = &ran.one("summary")["watches"][0];
        assert_eq!(
            (&totals["hits"], &totals["dismissed"]),
            (&json!(0), &json!({"other_access": 3})),
            "{method}"
        );
    }
}

#[test]
fn the_debug_log_shows_decisions_on_standard_error_only_when_asked() {
    let stderr = |level: Option<&str>| {
        let mut command = tripline(&["watch"]);
        command.envs(level.map(|level| ("TRIPLINE_LOG", level)));
        launch(command, &["total"], &[&ELUSIVE.build(), "daemon"]).clean().stderr
    };
    assert_has(&stderr(Some("debug")), &["method", "Cloned", "/8:w"]);
    assert_has(&stderr(Some("loud")), &["TRIPLINE_LOG", "use debug"]);
    assert!(!stderr(None).contains("Cloned"));
}

#[test]
fn a_write_just_before_arming_is_not_blamed_on_the_first_hit() {
    for method in methods() {
        let mut target = Live::gated(&[&STORES.build(), "count", "1000000000000"]);
        target.send("");
        let ran = target.watched(method, &["counter", "-n", "50"]).finish();
        let steps = Vec::from_iter(
            ran.all("hit").iter().map(|hit| Some(hit["new"].as_i64()? - hit["old"].as_i64()?)),
        );
        assert!(steps.iter().all(|step| step.is_none_or(|it| it == 1)) && steps.len() == 50, "{ran:#?}");
        let ran = target.watched(method, &["counter if new - old > 1", "--duration", "100ms"]).finish();
        // The first write after arming has no old value, and neither has the first after a loss.
        assert!(ran.all("hit").iter().all(|hit| hit["undecided"] == true), "{ran:#?}");
        assert!(ran.all("hit").len() <= 1 || ran.one("summary")["lost"] != 0, "{ran:#?}");
        assert_eq!((ran.status, ran.all("change").len()), (0, 0), "{ran:#?}");
    }
}
