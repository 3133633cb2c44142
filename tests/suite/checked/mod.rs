//! The backend `replay`: checks in a replay's code, and a replay that follows a launched command.
//!
//! `portable` runs in the guests too, and `forms` tests the translator. Beyond these tests, `generated` and
//! `replay::real_programs` run their programs under this backend.

mod forms;
pub mod portable;

use crate::support::*;
use nix::sys::signal::Signal;
use std::process::Command;

pub const CHECKED: Recipe = Recipe("checked.c", "-g -O1 -w -fno-builtin");

/// Leaves too few addresses for translated code.
const WITH_FEW_ADDRESSES: [&str; 4] = ["sh", "-c", "ulimit -v 3000000; exec \"$@\"", "sh"];

fn replayed(command: Command, arguments: &[&str], scene: &str) -> Run {
    let ran = launch(command, arguments, &[&CHECKED.build(), scene]);
    assert!(ran.backends().iter().all(|&backend| backend == "replay"), "{ran:#?}");
    ran
}

fn translated(arguments: &[&str], scene: &str) -> Run {
    replayed(tripline(&["watch", "--wide", "replay"]), arguments, scene)
}

/// The runs in translated code and on protected pages. A guest has time for one.
fn in_both_ways(arguments: &[&str], scene: &str) -> Vec<Run> {
    let slow = || replayed(behind(&WITH_FEW_ADDRESSES, &["watch", "--wide", "replay"]), arguments, scene);
    [translated(arguments, scene)].into_iter().chain((!in_guest()).then(slow)).collect()
}

/// `tripline watch` as a plain user, with its records on its standard output.
fn plain_users(scratch: &Scratch, arguments: &[&str], scene: &str) -> Command {
    std::fs::copy(CHECKED.build(), scratch.path("checked")).unwrap();
    let mut command = as_nobody(scratch, &["watch", "--json", "-o", "-"]);
    command.args(arguments).args(["--", "./checked", scene]);
    command
}

#[test]
fn doctor_says_which_way_the_checks_take() {
    let detail =
        |ran: Run| ran.all("check").iter().find(|check| check["name"] == "replay").unwrap().to_string();
    let slow = Run::of(&mut behind(&WITH_FEW_ADDRESSES, &["doctor", "--json"]));
    assert_has(&detail(slow), &["protecting pages"]);
    if cfg!(target_arch = "x86_64") {
        assert_has(&detail(run(&["doctor", "--json"])), &["translated code"]);
    }
}

#[test]
fn auto_replays_what_a_plain_user_could_only_scan() {
    for (arguments, scene, hits) in [(&["table"][..], "turns", 6), (&["node_new()->magic"], "nodes", 1)] {
        let ran = Run::of(&mut plain_users(&Scratch::new(), arguments, scene)).clean();
        assert_eq!((ran.backends(), ran.all("hit").len()), (vec!["replay"], hits));
        assert_has(&ran.stdout, &["one at a time"]);
    }
    let narrow = Run::of(&mut plain_users(&Scratch::new(), &["table[1]"], "turns")).clean();
    assert_eq!(narrow.backends(), ["registers"]);
}

#[test]
fn auto_replays_anyones_wide_reads_and_places_beyond_the_slots() {
    assert_eq!(replayed(tripline(&["watch"]), &["table:r"], "crash").accessors(), ["load"]);
    let words = ["table[0]:rw", "table[2]:rw", "table[4]:rw", "table[5]:rw", "table[8]:rw", "table[10]:rw"];
    let ran = launch(tripline(&["watch"]), &words, &[&CHECKED.build(), "turns"]).clean();
    assert_eq!(ran.each("new"), json!([1, 3, 5, 6]));
}

#[test]
fn what_needs_the_live_thread_is_scanned_with_the_reason() {
    let ran = Run::of(&mut plain_users(&Scratch::new(), &["table", "--on-hit", "stop"], "locals"));
    assert_eq!((ran.status, ran.backends()), (0, vec!["scan"]));
    assert_has(&ran.stdout, &["not replayed, because", "--on-hit"]);
}

#[test]
fn conditions_changed_and_allow_drop_hits_and_count_them() {
    let counts = |arguments: &[&str]| {
        let ran = translated(arguments, "many").clean();
        (ran.all("hit").len(), ran.one("summary")["watches"][0]["filtered"].as_u64().unwrap())
    };
    assert_eq!(counts(&["table if new % 100 == 7"]), (10, 990));
    assert_eq!(counts(&["table", "--changed"]), (999, 1));
    assert_eq!(counts(&["table", "--allow", "store"]), (0, 1000));
    assert_eq!(counts(&["table if new == table[5] + 1"]), (2, 998));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn code_that_is_written_and_rewritten_is_checked() {
    for ran in in_both_ways(&["table"], "jit") {
        assert_eq!(ran.clean().each("new"), json!([1, 11, 21, 2, 12, 22, 33]));
    }
}

#[test]
fn a_programs_own_pool_is_watched_after_free() {
    let ran = translated(&["*pool_get():rw", "--until", "pool_put", "--after-free"], "pool").clean();
    assert_eq!(ran.accessors(), ["peek"]);
}

#[test]
fn a_jump_to_nowhere_crashes_as_it_would_unwatched() {
    let ran = translated(&["table"], "crash");
    assert_eq!((ran.status, address(&ran.one("crash")["fault_addr"])), (139, 1), "{ran:#?}");
}

#[test]
fn last_and_back_work_beside_a_wide_watch() {
    let scratch = Scratch::new();
    scratch.sh(&format!("$TRIPLINE record -- {} many", CHECKED.build()));
    let script =
        "trace table if new == 998; run; last table[0..500]; print table[500]; back; print table[500]";
    let ran = run(&["session", "--json", "--replay", &scratch.path("tripline.rec"), "-e", script]).clean();
    let values: Json = ran.all("value").iter().map(|value| value["value"].clone()).collect();
    assert_eq!((ran.each("new"), values), (json!([998, 499]), json!([0, 500])), "{ran:#?}");
}

#[test]
fn hits_appear_while_the_program_runs_and_it_outlives_the_watch() {
    for (options, signal) in
        [(&[][..], Some(Signal::SIGKILL)), (&["-n", "1"], None), (&["--duration", "500ms"], None)]
    {
        let scratch = Scratch::new();
        let mut watcher = Live::start(&mut plain_users(&scratch, &[&["table"], options].concat(), "waits"));
        watcher.until("\"type\":\"hit\"");
        match signal {
            Some(signal) => watcher.signal(signal),
            None => drop(watcher.until("\"type\":\"summary\"")),
        }
        watcher.send("go on");
        let ran = watcher.finish();
        assert!(ran.stdout.contains("done") && ran.all("hit").len() == 1, "{options:?}: {ran:#?}");
    }
}

#[test]
fn io_uring_goes_through_and_the_watch_goes_on_live() {
    let unwatched = Run::of(Command::new(CHECKED.build()).arg("uring"));
    if unwatched.stdout != "ring\n" {
        return skip("io_uring is switched off here");
    }
    let scratch = Scratch::new();
    let mut watcher = Live::start(&mut plain_users(&scratch, &["table"], "uring"));
    watcher.until("\"backend\":\"scan\"");
    let ran = watcher.finish();
    assert_eq!(
        (ran.parts("hit"), ran.parts("change")),
        (json!([["table[1]", 0, 1]]), json!([["table[2]", 0, 2]]))
    );
    assert!(ran.status == 0 && ran.stdout.lines().any(|line| line == "ring"), "{ran:#?}");
    assert_has(&ran.one("summary")["gaps"].to_string(), &["io_uring"]);
}

/// The command is launched twice, and the first process must be killed before any code of its own.
#[test]
fn a_replayed_command_runs_only_once() {
    let scratch = Scratch::new();
    for _ in 0..10 {
        let ran = Run::of(&mut plain_users(&scratch, &["table"], "waits")).clean();
        assert_eq!((ran.backends(), ran.stdout.matches("stored\n").count()), (vec!["replay"], 1), "{ran:#?}");
    }
}

/// With `--pick`, each call stops the thread, and the objects are in the watch table.
#[test]
fn objects_that_the_replay_follows_by_itself_live_as_long_as_any() {
    let lives = |arguments: &[&str]| {
        let ran = translated(arguments, "lives").clean();
        let told = |hit: &&Json| {
            json!([hit["object"]["nth"], functions(hit)[1], hit["pid"] == ran.one("start")["pid"]])
        };
        ran.all("hit").iter().map(told).collect::<Json>()
    };
    let expected = json!([
        [2, "grow", true],
        [4, "main", true],
        [5, "main", true],
        [4, "main", true],
        [4, "main", false]
    ]);
    assert_eq!(lives(&["grow()->magic"]), expected);
    assert_eq!(lives(&["grow()->magic", "--pick", "nth > 0"]), expected);
    assert_eq!(lives(&["grow()->magic if nth == 5"]), json!([[5, "main", true]]));
}

#[test]
fn a_write_to_a_process_that_is_named_by_one_of_its_threads_is_that_threads_hit() {
    let ran = translated(&["table"], "own_id").clean();
    assert!(
        ran.each("new") == json!([4]) && functions(ran.one("hit")).contains(&"write_by_own_id"),
        "{ran:#?}"
    );
}
