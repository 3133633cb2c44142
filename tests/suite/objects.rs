//! Objects that are named by the function that makes them, with uprobes as hooks and with registers.

use crate::support::*;
use nix::sys::signal::Signal;
use std::time::Duration;

const UNOPTIMIZED: Recipe = Recipe("objects.c", "-g -O0");
const IN_CPP: Recipe = Recipe("objects.cc", "-g -O2");

fn as_user(arguments: &[&str], program: &[&str]) -> Run {
    let scratch = Scratch::new();
    std::fs::copy(program[0], scratch.path("program")).unwrap();
    let wide: &[&str] = if arguments.contains(&"--wide") { &[] } else { &["--wide", "scan"] };
    launch(
        as_nobody(&scratch, &[&["watch"], wide].concat()),
        arguments,
        &[&["./program"], &program[1..]].concat(),
    )
}

/// One run with debug registers as hooks, and one with uprobes.
fn both_ways(arguments: &[&str], program: &[&str]) -> Vec<Run> {
    let probed = has_uprobes().then(|| watch("auto", arguments, program));
    probed.into_iter().chain([as_user(arguments, program)]).collect()
}

/// The object's number and the new value, for each hit.
fn writes(ran: &Run) -> Json {
    ran.all("hit").iter().map(|hit| json!([hit["object"]["nth"], hit["new"]])).collect()
}

#[track_caller]
fn assert_exact(arguments: &[&str], scene: &[&str], expected: &Json) {
    for program in [OBJECTS.build(), UNOPTIMIZED.build()] {
        let command = [&[&*program], scene].concat();
        let replayed = watch("auto", &[arguments, &["--wide", "replay"]].concat(), &command);
        for ran in both_ways(arguments, &command).into_iter().chain([replayed]) {
            assert_eq!(writes(&ran), *expected, "{arguments:?} {ran:#?}");
            ran.clean();
        }
    }
}

fn has_function(stack: &Json, name: &str) -> bool {
    stack
        .as_array()
        .unwrap()
        .iter()
        .any(|frame| frame["function"].as_str().is_some_and(|it| it.ends_with(name)))
}

fn gaps(ran: &Run) -> String {
    ran.one("summary")["gaps"].to_string()
}

fn assert_finds_the_three_bugs(program: &str) {
    let released = watch("auto", &["conn_new()->refs if new < 0"], &[program, "release", "100"]).clean();
    assert_eq!((writes(&released), released.backends()), (json!([[99, -1]]), vec!["registers", "pages"]));
    assert!(has_function(&released.one("hit")["stack"], "release"), "{released:#?}");
    for ran in both_ways(&["conn_new()->refs", "--pick", "retval->fd == 1233"], &[program, "chosen", "2000"])
    {
        assert_eq!(writes(&ran), json!([[1234, 99]]), "{ran:#?}");
    }
    let freed = watch("auto", &["*conn_new()", "--after-free"], &[program, "after_free", "20"]).clean();
    let (hit, object) = (freed.one("hit"), &freed.one("hit")["object"]);
    let stacks = [(&hit["stack"], "stray"), (&object["freed"], "conn_close"), (&object["born"], "conn_new")];
    assert!(stacks.iter().all(|(stack, function)| has_function(stack, function)), "{freed:#?}");
    assert_eq!((&object["nth"], &object["addr"]), (&json!(20), &hit["addr"]));
    assert_has(hit["note"].as_str().unwrap(), &["byte 12 of a 24-byte block from conn_new"]);
}

#[test]
fn the_planted_bugs_are_found_in_c_cpp_and_rust() {
    if !has_uprobes() || !can_protect_pages() || !has_tools(&["g++", "rustc"]) {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("rustc -g -O $SRC/objects.rs");
    for program in [OBJECTS.build(), IN_CPP.build_with("g++"), scratch.path("objects")] {
        assert_finds_the_three_bugs(&program);
    }
}

#[test]
fn the_planted_bugs_are_found_with_other_allocators() {
    let has_jemalloc =
        has_feature("jemalloc (libjemalloc-dev)", "echo 'int main(void) {}' | gcc -x c - -ljemalloc");
    if !has_uprobes() || !can_protect_pages() || !has_jemalloc || !has_tools(&["musl-gcc"]) {
        return;
    }
    assert_finds_the_three_bugs(&Recipe("objects.c", "-g -O2 -ljemalloc").build());
    assert_finds_the_three_bugs(&Recipe("objects.c", "-g -O2 -static").build());
    assert_finds_the_three_bugs(&OBJECTS.build_with("musl-gcc"));
}

#[test]
fn pick_judges_by_number_parameters_and_result_and_counts_no_null() {
    for pick in ["nth == 8", "fd == 7 && peer[0] == 'o'", "retval->fd == 7", "fd * 0.5 == 3.5"] {
        assert_exact(&["conn_new()->refs", "--pick", pick], &["chosen", "20"], &json!([[8, 99]]));
    }
    let cast = ["((struct conn*)malloc())->bytes", "--pick", "size == 24"];
    assert_exact(&cast, &["untyped"], &json!([[2, 1]]));
    assert_exact(
        &["conn_new()->refs if retval->fd == 7", "--pick", "nth == 8"],
        &["chosen", "9"],
        &json!([[8, 99]]),
    );
}

#[test]
fn a_life_ends_at_free_and_realloc_also_inside_a_larger_block_or_behind_a_pointer() {
    assert_eq!(Run::of(std::process::Command::new(OBJECTS.build()).arg("reuse")).stdout, "1\n");
    for (spec, scene) in
        [("conn_new()->bytes", "reuse"), ("conn_new()->bytes", "grow"), ("inside()->bytes", "inside")]
    {
        assert_exact(&[spec], &[scene], &json!([[1, 1]]));
    }
    let behind = ["session_new()->conn->bytes", "--pick", "nth == 1"];
    assert_exact(&behind, &["argument"], &json!([[1, 1], [1, 2], [1, 4]]));
}

#[test]
fn tail_calls_recursion_and_longjmp_lose_no_object_and_make_none_up() {
    assert_exact(&["by_tail_call()->bytes", "--pick", "nth == 1"], &["tail"], &json!([[1, 1]]));
    assert_exact(&["by_tail_call()->bytes", "--pick", "nth == 2"], &["tail"], &json!([[2, 3]]));
    assert_exact(&["through()->bytes"], &["tail"], &json!([[1, 3]]));
    assert_exact(&["nested()->bytes", "--pick", "depth == 2"], &["recursion", "0"], &json!([[3, 3]]));
    assert_exact(&["nested()->bytes"], &["recursion", "1"], &json!([[1, 9]]));
    assert_exact(&["nested()->bytes", "--pick", "nth == 1"], &["longjmp"], &json!([[1, 1]]));
    assert_exact(&["recovering()->bytes"], &["longjmp"], &json!([[1, 2]]));
}

#[test]
fn a_smart_pointer_is_an_object_until_its_delete() {
    for spec in ["owned()->refs", "shared()->refs"].into_iter().filter(|_| has_tools(&["g++"])) {
        for ran in both_ways(&[spec], &[&IN_CPP.build_with("g++"), "smart", "3"]) {
            assert_eq!(writes(&ran.clean()), json!([[1, 99]]));
        }
    }
}

#[test]
fn a_pools_own_writes_are_no_hits_and_its_maker_hands_memory_out() {
    let pool = ["pool_get()->refs", "--until", "pool_put", "--pick", "nth == 1"];
    assert_exact(&pool, &["pool"], &json!([[1, 0]]));
    assert_exact(&[&pool[..], &["--after-free"]].concat(), &["pool"], &json!([[1, 99]]));
}

#[test]
fn an_argument_outlives_its_call_only_with_until_and_is_armed_once() {
    let spec = "serve::session->conn->bytes";
    let all = json!([[1, 1], [1, 2], [2, 3], [1, 4], [2, 6]]);
    assert_exact(&[spec, "--until", "conn_close"], &["argument"], &all);
    assert_exact(&[spec, "--until", "free", "--pick", "round == 2"], &["argument"], &json!([[1, 2], [1, 4]]));
    assert_exact(&[spec, "--pick", "nth == 3"], &["argument"], &json!([[null, 3]]));
}

#[test]
fn objects_are_followed_in_every_thread_and_child_and_after_the_first_thread_has_ended() {
    if !has_uprobes() || !can_protect_pages() {
        return;
    }
    let program = OBJECTS.build();
    let threads = watch("auto", &["conn_new()->bytes"], &[&program, "threads"]).clean();
    let mut numbers: Vec<_> =
        threads.all("hit").iter().map(|hit| hit["object"]["nth"].as_u64().unwrap()).collect();
    numbers.sort_unstable();
    assert_eq!((numbers, threads.each("new")), (Vec::from_iter(1..=200), threads.each("tid")));
    let forked = watch("auto", &["conn_new()->bytes"], &[&program, "fork", "10"]).clean();
    assert_eq!(writes(&forked), json!([[1, 1], [11, 2], [1, 3]]));
    let orphaned = watch("auto", &["conn_new()->refs"], &[&program, "main_exits"]).clean();
    assert_eq!(writes(&orphaned), json!([[1, 99], [2, 99]]));
}

#[test]
fn what_gets_no_slot_or_no_hook_is_a_gap() {
    let program = OBJECTS.build();
    let many = as_user(&["conn_new()->refs"], &[&program, "chosen", "5"]);
    assert_eq!((writes(&many), many.all("change").len()), (json!([[1, 99]]), 4));
    assert_has(&gaps(&many), &[r#""kind":"object""#, "object 2; and 3 more"]);
    let whole = as_user(&["*conn_new()/32", "--pick", "nth == 5"], &[&program, "chosen", "5"]);
    assert_eq!(whole.accessors(), ["stray"]);
    assert_has(&gaps(&whole), &["calls of `free`"]);
    for ran in both_ways(&["inlined()->bytes"], &[&program, "inlined"]) {
        assert_eq!(writes(&ran), json!([[1, 2]]));
        assert_has(&gaps(&ran), &["inlined in 1 place"]);
    }
    for ran in both_ways(&["conn_new()->refs:rw"], &[&program, "chosen", "6"]) {
        assert_has(&gaps(&ran), &["as no slot was left"]);
    }
}

#[test]
fn a_process_that_is_attached_to_has_a_gap_for_its_earlier_objects() {
    let (ran, target) = attach("auto", &["conn_new()->bytes"], &[&OBJECTS.build(), "reuse"]);
    assert_eq!((writes(&ran), target.status), (json!([[1, 1]]), 0));
    assert_has(&gaps(&ran), &[r#""kind":"object""#, "made before"]);
}

#[test]
fn a_session_takes_the_options_before_the_spec() {
    let script =
        "watch --pick 'fd == 2' --until conn_close conn_new()->refs if new > 1 { print conn->fd }; run";
    let ran = session("auto", script, &[&OBJECTS.build(), "chosen", "5"]).clean();
    assert_eq!((writes(&ran), &ran.one("value")["value"]), (json!([[3, 99]]), &json!(2)));
    let unquoted = run(&["session", "-e", "trace --pick nth == 3 conn_new()->refs", "--", "true"]);
    unquoted.refused(&["must be in quotes"]);
    run(&["session", "-e", "trace --afterfree *f()", "--", "true"]).refused(&["did you mean `--after-free`"]);
}

#[test]
fn the_text_has_three_stacks_and_says_where_in_its_block_a_write_was() {
    let program = OBJECTS.build();
    let past = run(&["watch", "*conn_new()+28/4", "--", &program, "overflow"]);
    assert_has(&past.stderr, &["byte 28 of a 24-byte block from conn_new, 4 bytes past its end"]);
    if has_uprobes() {
        let freed = run(&["watch", "*conn_new()", "--after-free", "--", &program, "after_free", "1"]);
        let stray = format!("objects.c:{}", line_of("objects.c", "stray"));
        assert_has(&freed.stderr, &["conn_new()->refs: ", &stray, "was freed here", "and allocated here"]);
    }
}

#[test]
fn errors_name_their_cause() {
    let program = OBJECTS.build();
    for (arguments, cause) in [
        (&["count_of()->refs"][..], "returns `int`, which is no pointer"),
        (&["untyped()->refs"], "((struct conn*)untyped())->refs"),
        (&["unused()->refs"], "`unused` was never called"),
        (&["conn_new()->refs", "--pick", "fd == 50"], "chose none of the 3 objects"),
        (&["conn_new()->refs", "--pick", "fdd == 1"], "did you mean `fd`"),
        (&["conn_new()->refs", "--until", "nothing_such"], "no symbol `nothing_such`"),
        (&["kept", "--after-free"], "`kept` does not lie in one"),
        (&["session_new()->conn->refs", "--after-free"], "behind a pointer"),
    ] {
        for ran in both_ways(arguments, &[&program, "chosen"]) {
            assert_eq!(ran.status, 125, "{ran:#?}");
            assert_has(&ran.one("error").to_string(), &[cause]);
        }
    }
    let unprivileged = as_user(&["*conn_new()", "--after-free"], &[&program, "chosen"]);
    assert_has(&unprivileged.one("error").to_string(), &["uprobes", "run as root"]);
    assert_eq!(watch("auto", &["conn_new()"], &[&program, "reuse"]).clean().each("access"), json!(["x"]));
}

/// A whole machine has gone down during many such kills, so no real one is put to this test.
#[test]
#[ignore = "runs in a guest"]
fn killed_tripline_leaves_no_stopped_thread() {
    assert!(in_guest(), "this test must run in a guest");
    let rounds = Vec::from_iter(0..kills_in_guest());
    // One target would outlive the time that a test's process is given.
    for rounds in rounds.chunks(10) {
        let scratch = Scratch::new();
        let mut target = Live::gated(&[&OBJECTS.build(), "forever", &scratch.path("done")]);
        target.send("");
        for round in rounds {
            let watcher = target.watched("auto", &["*conn_new()", "--after-free", "--summary"]);
            std::thread::sleep(Duration::from_micros(round * 997 % 10_000));
            watcher.signal(Signal::SIGKILL);
            watcher.finish();
            eventually("the target runs on", || "RS".contains(target.state()));
        }
        scratch.write("done", "");
        assert_eq!(target.finish().status, 0);
    }
}
