//! A watch that is left running: its log is added to, moved, emptied, and read again.

use crate::support::*;
use nix::sys::signal::Signal;

fn text_of(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

fn wait_for(path: &str, kind: &str, count: usize) {
    let mark = format!("{{\"type\":\"{kind}\"");
    eventually(&format!("{path} has {count} of {kind}"), || text_of(path).matches(&mark).count() >= count);
}

#[test]
fn appended_runs_are_added_up() {
    let (scratch, program) = (Scratch::new(), HUNT.build());
    let once = format!("$TRIPLINE watch counter --json --append -o log -- {program} threads");
    scratch.sh(&format!("{once}; {once}; {once}"));
    let ran = run(&["report", "--json", &scratch.path("log")]).clean();
    let sites = ran.one("summary")["watches"][0]["sites"].as_array().unwrap();
    let leaky = sites.iter().find(|site| functions(site)[1] == "leaky").unwrap();
    assert_eq!(
        (&ran.one("summary")["hits"], &leaky["count"], &leaky["delta"]),
        (&json!(21), &json!(9), &json!(9))
    );
}

#[test]
fn a_log_is_moved_and_emptied_while_it_is_written() {
    let (scratch, mut target) = (Scratch::new(), Live::gated(&[&HUNT.build(), "lines"]));
    let log = scratch.path("log");
    let watcher =
        Live::start(&mut tripline(&["watch", "counter", "--json", "-o", &log, "-p", &target.pid()]));
    wait_for(&log, "armed", 1);
    target.send("");
    wait_for(&log, "hit", 1);
    scratch.sh("mv log log.2");
    watcher.signal(Signal::SIGUSR1);
    eventually("the log is made again", || std::fs::exists(&log).unwrap());
    target.send("");
    wait_for(&log, "hit", 1);
    scratch.sh("gzip log.2; cp log log.1; : >log");
    target.send("");
    target.finish();
    assert_eq!(watcher.finish().status, 0);
    assert!(text_of(&log).starts_with("{\"type\":\"hit\""), "{:?}", text_of(&log));
    let whole = parse_records(&scratch.sh("$TRIPLINE report --json log*")).pop().unwrap();
    assert_eq!((&whole["hits"], &whole["complete"]), (&json!(3), &json!(true)));
    let middle = run(&["report", "--json", &scratch.path("log.1")]);
    assert_eq!(
        (&middle.one("summary")["hits"], &middle.one("summary")["complete"]),
        (&json!(1), &json!(false))
    );
}

#[test]
fn a_redirected_report_that_is_emptied_gets_no_zero_bytes() {
    let (scratch, target) = (Scratch::new(), Live::gated(&[&HUNT.build(), "lines"]));
    let log = scratch.path("log");
    let shell = ["sh", "-c", &format!("exec \"$@\" >{log}"), "sh"];
    let watcher = Live::start(&mut behind(&shell, &["watch", "counter", "--json", "-p", &target.pid()]));
    wait_for(&log, "armed", 1);
    scratch.write("log", "");
    target.finish();
    watcher.finish();
    assert!(text_of(&log).contains("\"hit\"") && !text_of(&log).contains('\0'), "{:?}", text_of(&log));
}

#[test]
fn heartbeats_and_hits_have_the_time_of_day() {
    let (scratch, mut target) = (Scratch::new(), Live::gated(&[&HUNT.build(), "lines"]));
    let now = || scratch.sh("date -u +%FT%T");
    let before = now();
    let mut watcher = target.watched("auto", &["counter", "--heartbeat", "50ms", "--timestamps"]);
    watcher.until("\"heartbeat\"");
    target.send("");
    while !watcher.until("\"heartbeat\"").contains("\"hits\":1") {}
    target.finish();
    let (ran, after) = (watcher.finish().clean(), now());
    let times = [ran.one("start"), ran.one("hit"), ran.all("heartbeat").last().unwrap()]
        .map(|it| it["time"].as_str().unwrap());
    assert!(times.is_sorted() && times.iter().all(|time| time.ends_with('Z')), "{times:?}");
    assert!(before.trim() <= times[0] && &times[2][..19] <= after.trim(), "{times:?}");
}
