//! Checks that a program gives the same hits when it is recorded and replayed as it has given live.

use super::*;

/// The options whose effect depends on time, or that act on the target.
const NOT_REPEATABLE: [&str; 7] =
    ["--duration", "--on-hit", "--on-crash", "--core-file", "--user", "--no-follow-forks", "--trace"];

/// A hit without what differs between two runs: addresses, ids and times, and values that may be any of those.
fn steady(hit: &Json) -> Json {
    let small = |field: &str| hit[field].as_i64().filter(|value| value.unsigned_abs() < 300);
    // A local begins with what earlier calls have left on the stack, which depends on how that happens to be aligned.
    let may_be_local = hit["spec"].as_str().is_some_and(|spec| spec.contains("::"));
    json!([
        hit["watch"],
        hit["part"],
        hit["access"],
        hit["insn"],
        hit["stack"][0]["function"],
        hit["stack"][0]["line"],
        small("old").filter(|_| !may_be_local),
        small("new")
    ])
}

/// The hits that the program's own code has made. A live run sees those of syscalls only as root.
fn own_hits(ran: &Run) -> Vec<Json> {
    ran.all("hit").into_iter().filter(|hit| hit["mode"] == "user").map(steady).collect()
}

/// Does nothing unless `live` is a complete run of one thread, whose places all had debug registers.
pub fn assert_same_when_replayed(live: &Run, arguments: &[&str], program: &[&str]) {
    let is_whole = |summary: &&Json| summary["complete"] == true && summary["threads"] == 1;
    if in_guest()
        || !live.all("summary").first().is_some_and(is_whole)
        || live.status == 125
        || live.backends().iter().any(|&backend| backend != "registers")
        || live.all("hit").iter().any(|hit| hit["object"].is_object())
        || arguments.iter().any(|argument| NOT_REPEATABLE.contains(argument))
    {
        return;
    }
    let scratch = Scratch::new();
    let (fixed, arguments): (Vec<&str>, Vec<&str>) =
        arguments.iter().partition(|&&argument| argument == "--no-aslr");
    let recorded = Run::of(
        tripline(&["record", "-o", &scratch.path("run")])
            .args(fixed)
            .arg("--")
            .args(program)
            .env("LOG", "/dev/null"),
    );
    let replayed = Run::of(tripline(&["watch", "--json", "--replay", &scratch.path("run")]).args(&arguments));
    let gaps = replayed.one("summary")["gaps"].as_array().unwrap();
    if replayed.status != 125 && !gaps.is_empty() {
        return;
    }
    assert_eq!(
        own_hits(&replayed),
        own_hits(live),
        "{arguments:?} {program:?}\n{recorded:#?}\n{replayed:#?}"
    );
    assert_eq!(replayed.status, live.status, "{replayed:#?}");
}
