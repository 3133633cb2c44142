//! `why`: from a crash or a wrong value to its cause, and what it says where there is none to name.

use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Command;

#[track_caller]
fn assert_blames(ran: &Run, function: &str) {
    assert!(functions(ran.culprit()).iter().take(3).any(|it| it.ends_with(function)), "{ran:#?}");
}

fn scene(arguments: &[&str]) -> Run {
    why(&[], &[&[&*FAILURES.build()], arguments].concat())
}

#[test]
fn the_planted_bugs_are_found_and_no_innocent_write_is_named() {
    if !has_time("building 35 programs four times") || !has_tools(&["python3", "clang", "g++", "rustc"]) {
        return;
    }
    let ran =
        Run::of(Command::new(format!("{ROOT}/benches/planted.py")).arg("--alone").env("TRIPLINE", binary()));
    assert_eq!(ran.status, 0, "{}{}", ran.stdout, ran.stderr);
}

#[test]
fn each_kind_of_symptom_leads_to_the_marked_line() {
    for name in
        ["member", "chunk", "top", "freed", "canary", "assert", "callback", "return", "syscall", "child"]
    {
        let file = &*format!("bugs/{name}.c").leak();
        let ran = why(&[], &[&Recipe(file, "-g -O2 -w -fstack-protector-strong").build()]);
        let own = ran.culprit()["stack"].as_array().unwrap().iter().find(|it| it["module"] != "libc.so.6");
        assert_eq!(own.unwrap()["line"], line_of(file, "culprit"), "{ran:#?}");
        assert!(ran.one("verdict")["runs"].as_u64().unwrap() <= 4, "{ran:#?}");
    }
}

#[test]
fn copies_are_links_and_the_overrun_is_the_culprit() {
    let ran = why(&[], &[&Recipe("bugs/copied.c", "-g -O2").build()]);
    let links: Json =
        ran.all("origin").iter().map(|it| json!([it["depth"], it["symbol"], it["culprit"]])).collect();
    assert_eq!(
        links,
        json!([[1, "shown.counter", false], [2, "view->counter", false], [3, "conn->counter", true]])
    );
    assert_has(
        ran.culprit()["note"].as_str().unwrap(),
        &["memcpy in set_peer", "past the end of peer (char[12])"],
    );
    assert_eq!(ran.kinds().last(), Some(&"verdict"));
}

#[test]
fn output_is_shown_once_and_the_closing_command_stops_at_the_culprit() {
    let (ran, scratch) = (run(&["why", "--", &FAILURES.build(), "crash"]), Scratch::new());
    assert_eq!((ran.status, &*ran.stdout), (0, "once\n"));
    assert_has(ran.stderr.lines().next().unwrap(), &["several times", "side effects"]);
    assert_has(&ran.stderr, &["run 2: ", "through `entry`, which is 0x4141414141", "culprit: cache.head"]);
    let command = ran.stderr.lines().last().unwrap().replace("--on-hit stop", "--on-hit kill --json -o -");
    let hits = parse_records(&scratch.sh(&format!("PATH=$(dirname $TRIPLINE):$PATH; {command} || true")));
    assert!(functions(hits.iter().find(|it| it["type"] == "hit").unwrap()).contains(&"set_name"));
}

#[test]
fn a_crash_counts_in_a_thread_a_child_a_handler_and_the_server_of_a_script() {
    for name in ["thread", "child", "reraises"] {
        assert_blames(&scene(&[name]), "set_name");
    }
    let scratch = Scratch::new();
    let script = format!(
        "cd {}; rm -f in; mkfifo in; sleep 1000 & echo $! >>left
         {} server in & printf 'ok\\nAAAAAAAAAAAAAAAAAAAA' >in; wait $!",
        scratch.path(""),
        FAILURES.build()
    );
    assert_blames(&why(&[], &["sh", "-c", &script]), "set_name");
    let left = scratch.sh("cat left");
    assert!(left.lines().count() > 1 && left.lines().all(|pid| "XZ".contains(state_of(pid))), "{left}");
}

#[test]
fn later_runs_get_the_same_input_and_random_bytes() {
    let (scratch, program) = (Scratch::new(), FAILURES.build());
    scratch.write("input", "ok\nAAAAAAAAAAAAAAAAAAAA");
    let why = format!("$TRIPLINE why --json -o - -- {program} input");
    for command in [format!("{why} <input"), format!("cat input | {why}")] {
        assert_has(&scratch.sh(&command), &["\"found\":true", "set_name"]);
    }
    let random = scene(&["random"]);
    assert_blames(&random, "spoil");
    assert!(random.all("note").iter().all(|it| !it.to_string().contains("differently")), "{random:#?}");
}

#[test]
fn only_a_run_that_fails_alike_is_trusted() {
    let (scratch, program) = (Scratch::new(), FAILURES.build());
    assert_blames(&scene(&["fickle", &scratch.path("fickle")]), "set_name");
    let once = why(&["--runs", "5"], &[&program, "once", &scratch.path("once")]);
    once.unexplained(&["not repeatable", "4 of 4"]);
    assert_eq!((&once.one("verdict")["runs"], &once.one("crash")["signal"]), (&json!(5), &json!("SIGSEGV")));
    why(&["--runs", "1"], &[&program, "crash"]).unexplained(&["out of runs"]);
    why(&["--runs", "2"], &[&program, "hangs", &scratch.path("hangs")]).unexplained(&["taking too long"]);
}

#[test]
fn ctrl_c_gives_what_is_known_and_leaves_nothing_running() {
    let scratch = Scratch::new();
    let mut live = Live::start(&mut tripline(&[
        "why",
        "--json",
        "-o",
        "-",
        "--",
        &FAILURES.build(),
        "hangs",
        &scratch.path("runs"),
    ]));
    eventually("the second run", || std::fs::read(scratch.path("runs")).is_ok_and(|it| it.len() == 2));
    live.until("run 2");
    live.signal(Signal::SIGINT);
    let ran = live.finish();
    ran.unexplained(&["interrupted"]);
    assert_eq!(ran.one("crash")["fault_addr"], "0x4141414141");
    assert_eq!(
        scratch.sh(&format!("grep -ls '{}' /proc/[0-9]*/cmdline | wc -l", scratch.path("run[s]"))),
        "0\n"
    );
}

#[test]
fn where_no_write_is_at_fault_none_is_named() {
    let unset = scene(&["unset"]);
    unset.unexplained(&["nothing wrote unset"]);
    assert_eq!(unset.one("origin")["stack"], Json::Null);
    scene(&["twice"]).unexplained(&[]);
    scene(&["survives"]).unexplained(&["did not crash", "status 0"]);
    why(&[], &["sh", "-c", "kill -ABRT $$"]).unexplained(&[]);
}

#[test]
fn a_value_is_explained_at_the_end_at_a_location_or_at_the_crash() {
    let program = FAILURES.build();
    let of = |arguments: &[&str]| {
        let ran = why(arguments, &[&program, "value"]);
        json!([functions(ran.culprit())[0], ran.culprit()["new"]])
    };
    assert_eq!(of(&["config.limit"]), json!(["set_limit", 15]));
    assert_eq!(of(&["config.limit", "--at", "serve if round == 3"]), json!(["set_limit", -21]));
    assert_eq!(of(&["config.is_open"]), json!(["set_open", 1]));
    why(&["optind"], &[&program, "value"]).unexplained(&["nothing wrote"]);
    assert_blames(&why(&["cache.head"], &[&program, "crash"]), "set_name");
    let at = format!("failures.c:{}", line_of("failures.c", "fault"));
    assert_blames(&why(&["entry", "--at", &at], &[&program, "crash"]), "set_name");
    why(&["result", "--at", "spoil"], &[&program, "value"]).unexplained(&["did not get to spoil"]);
}

#[test]
fn mistakes_in_the_question_are_its_own_failures() {
    let program = FAILURES.build();
    why(&["confg"], &[&program, "value"]).refused(&["confg", "config"]);
    why(&["config"], &[&program, "value"]).refused(&["at most 32", "member"]);
    why(&["result", "--at", "nowhere"], &[&program, "value"]).refused(&["nowhere"]);
    why(&[], &["./missing"]).refused(&["not found"]);
    run(&["why", "true"]).refused(&["`--`"]);
}

#[test]
fn it_needs_no_privilege_no_perf_and_no_debug_information() {
    let scratch = Scratch::new();
    scratch.sh("gcc -O2 -s $SRC/failures.c -o stripped; gcc $SRC/sandbox.c -o sandbox");
    let plain = launch(as_nobody(&scratch, &["why"]), &[], &["./stripped", "crash"]);
    let confined =
        launch(behind(&[&scratch.path("sandbox")], &["why"]), &[], &[&scratch.path("stripped"), "crash"]);
    for ran in [plain, confined] {
        assert_has(ran.culprit()["note"].as_str().unwrap(), &["strcpy in "]);
    }
}

#[test]
fn an_extension_that_damages_python_is_found() {
    if !has_feature("Debian's python3-dev", "test -e /usr/include/python3.11/Python.h") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("gcc -g -O2 -shared -fPIC -I/usr/include/python3.11 $SRC/extension.c -o extension.so");
    let start = format!("import sys; sys.path[0] = {:?}; from extension import *", scratch.0);
    let python = |code: &str| why(&[], &["/usr/bin/python3", "-c", &format!("{start}\n{code}")]);
    assert_blames(&python("hold({'a': 1}); label('x' * 21); print(held())"), "label");
    assert_blames(
        &python("rows = {str(i): [i] for i in range(999)}; stamp(rows['77']); print(rows)"),
        "stamp",
    );
}

#[test]
fn report_shows_a_log_of_why_as_it_was_shown() {
    let (scratch, log) = (Scratch::new(), format!("{ROOT}/tests/fixtures/schema-1-why.jsonl"));
    let parts = ["SIGSEGV in count", "was copied from", "past the end of peer", "set_peer"];
    assert_has(&scratch.sh(&format!("$TRIPLINE report {log}")), &parts);
    assert_has(&scratch.sh(&format!("$TRIPLINE report {log} --html -")), &parts);
    let again = run(&["report", "--json", &log]);
    assert_eq!((again.all("origin").len(), &again.one("verdict")["runs"]), (3, &json!(4)));
}
