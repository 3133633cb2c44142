//! Whatever happens to tripline, the target comes to no harm, and the counts stay right.

use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::process::Command;
use std::time::Duration;

fn is_traced(target: &Live) -> bool {
    target.proc_status("TracerPid") != "0"
}

/// `TRIPLINE_KILLS` raises the count for the documented figure.
#[test]
fn kill_9_at_any_moment_neither_kills_nor_stops_the_target() {
    if !has_perf("a safe kill -9") {
        return;
    }
    let kills = repeats("TRIPLINE_KILLS", 12);
    let mut random = Random(9);
    for (method, _) in methods().into_iter().flat_map(|method| (0..kills).map(move |round| (method, round))) {
        let target = Live::gated(&[&THREADS.build(), "hammer"]);
        let watcher = Live::start(&mut tripline(&[
            "watch",
            "owner",
            "--method",
            method,
            "-o",
            "/dev/null",
            "-p",
            &target.pid(),
        ]));
        std::thread::sleep(Duration::from_micros(random.below(60_000) as u64));
        watcher.signal(Signal::SIGKILL);
        watcher.finish();
        // A stopped target would never read its input, and a killed one has no status 0.
        assert_eq!(target.finish().status, 0, "{method}");
    }
}

#[test]
fn a_stop_left_by_kill_9_ends_though_another_tracer_comes_first() {
    if !has_perf("a safe kill -9") {
        return;
    }
    let (target, arguments) = (Live::gated(&[&HUNT.build(), "lines"]), ["counter", "--trace", "always"]);
    let first = target.watched("ptrace", &arguments);
    let guardian = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", first.pid())).unwrap();
    let signal_guardian = |signal| kill(Pid::from_raw(guardian.trim().parse().unwrap()), signal).unwrap();
    // The worst order: the guardian is late, and a hit's SIGSTOP arrives with nobody to take it.
    signal_guardian(Signal::SIGSTOP);
    first.signal(Signal::SIGKILL);
    first.finish();
    target.signal(Signal::SIGSTOP);
    eventually("the target is stopped", || target.state() == 'T');
    let second = target.watched("ptrace", &arguments);
    signal_guardian(Signal::SIGCONT);
    eventually("the target runs on", || target.state() == 'S');
    assert_eq!(target.finish().status, 0);
    assert_eq!(second.finish().all("hit").len(), 1);
}

#[test]
fn other_endings_leave_no_watch_and_give_the_right_status() {
    if !has_perf("a run without warnings") {
        return;
    }
    for method in methods() {
        let target = Live::gated(&[&THREADS.build(), "hammer"]);
        for signal in [Signal::SIGTERM, Signal::SIGHUP] {
            let watcher = target.watched(method, &["owner", "--summary"]);
            watcher.signal(signal);
            let ran = watcher.finish();
            assert_eq!((ran.status, ran.all("summary").len()), (0, 1), "{method} {signal}");
        }
        let mut unread = target.watched(method, &["owner"]);
        unread.close_output();
        let unread = unread.finish();
        assert_eq!((unread.status, unread.stderr.as_str()), (0, ""), "{method}");
        run(&["watch", "owner", "--method", method, "-o", "/dev/full", "-p", &target.pid()])
            .refused(&["No space left"]);
        // All four slots are free again.
        target.watched(method, &["mem:0x10000/32", "--duration", "1ms"]).finish().clean();
        assert!(!is_traced(&target));
        assert_eq!(target.finish().status, 0);
    }
}

#[test]
fn a_signal_to_tripline_reaches_the_launched_program() {
    for method in methods() {
        let mut watcher = Live::start(&mut tripline(&[
            "watch",
            "counter",
            "--json",
            "-o",
            "-",
            "--method",
            method,
            "--",
            &STORES.build(),
            "ticking",
        ]));
        watcher.until("\"hit\"");
        watcher.signal(Signal::SIGTERM);
        let ran = watcher.finish();
        assert_eq!((ran.status, ran.all("summary").len()), (143, 1), "{method}");
    }
}

#[test]
fn a_starved_reader_loses_hits_exactly_and_carries_no_value_across_a_gap() {
    const WRITES: u64 = 200_000;
    for (method, is_stopped) in
        methods().into_iter().filter(|&m| m != "ptrace").flat_map(|m| [(m, true), (m, false)])
    {
        let mut target = Live::gated(&[&STORES.build(), "needle", &WRITES.to_string()]);
        let watcher = target.watched(method, &["counter if new % 10 != 0"]);
        // Either tripline cannot run, or nobody reads what it writes.
        if is_stopped {
            watcher.signal(Signal::SIGSTOP);
            std::thread::sleep(Duration::from_millis(100));
        }
        target.send("");
        target.until("survived");
        watcher.signal(Signal::SIGCONT);
        let ran = watcher.finish();
        let count = |field: &str| ran.one("summary")["watches"][0][field].as_u64().unwrap();
        assert_eq!(count("hits") + count("filtered") + count("lost"), WRITES + 2, "{method}");
        assert!(count("lost") > 0 && ran.one("summary")["complete"] == false, "{method}");
        assert_eq!(
            ran.all("lost").iter().map(|lost| lost["count"].as_u64().unwrap()).sum::<u64>(),
            count("lost")
        );
        for hit in
            ran.all("hit").into_iter().filter(|hit| hit["new"].as_i64() > Some(1) && !hit["old"].is_null())
        {
            assert_eq!(hit["old"].as_i64().unwrap() + 1, hit["new"].as_i64().unwrap(), "{method}");
        }
        assert!(ran.all("change").is_empty());
    }
}

#[test]
fn a_disk_that_stalls_loses_no_hit() {
    if !has_root("--method bpf") {
        return;
    }
    let mut watching = tripline(&["watch", "--method", "bpf"]);
    watching.env("LD_PRELOAD", Recipe("slow_disk.c", "-shared -fPIC").build());
    let ran = launch(watching, &["counter"], &[&STORES.build(), "count", "20000"]);
    assert_eq!((&ran.one("summary")["hits"], &ran.one("summary")["lost"]), (&json!(20_000), &json!(0)));
}

/// The ring fills before tripline has had the CPU to learn the instruction, and writers must wait.
#[test]
fn many_busy_threads_do_not_starve_tripline_into_losing_hits() {
    if !has_root("--method bpf") {
        return;
    }
    for _ in 0..10 {
        let ran = watch("bpf", &["owner if new != tid"], &[&THREADS.build(), "race", "500"]).clean();
        assert_eq!(ran.one("summary")["watches"][0]["filtered"], 32_000);
    }
}

#[test]
fn threads_that_start_during_attach_and_detach_are_counted_once() {
    for method in methods().repeat(3) {
        let target = Live::gated(&[&THREADS.build(), "churn"]);
        assert_eq!(target.watched(method, &["owner", "--duration", "10ms"]).finish().status, 0);
        let watcher = target.watched(method, &["owner", "--summary"]);
        let stores = target.finish().stdout.lines().last().unwrap().to_owned();
        let (ran, stores) = (watcher.finish(), stores.parse::<u64>().unwrap());
        let summary = ran.one("summary");
        // Where no thread is held, one can be made just as the watch is armed.
        if method == "sample" && summary["gaps"][0]["kind"] == "thread" {
            assert!(summary["hits"].as_u64() <= Some(stores), "{ran:#?}");
        } else {
            assert_eq!(ran.clean().one("summary")["hits"], stores, "{method}");
        }
    }
}

#[test]
fn threads_that_end_soon_after_attaching_leave_no_other_armed_twice() {
    // On one CPU they switch to each other, and the kernel swaps their events.
    let program = ["taskset", "-c", "0", &THREADS.build(), "race", "10"];
    for method in lossless_methods().repeat(5) {
        assert_eq!(
            attach(method, &["owner", "--summary"], &program).0.clean().one("summary")["hits"],
            640,
            "{method}"
        );
    }
}

#[test]
fn storms_of_forks_and_signals_are_counted_right() {
    for method in methods() {
        let forks = watch(method, &["owner"], &[&THREADS.build(), "forks", "200"]).clean();
        assert_eq!((forks.all("hit").len(), forks.each("new")), (200, forks.each("pid")), "{method}");
        let signals = watch(method, &["owner", "--count"], &[&THREADS.build(), "signals", "3000"]).clean();
        assert_eq!(
            (signals.stdout.trim(), &signals.one("summary")["hits"]),
            ("3000", &json!(3000)),
            "{method}"
        );
        assert_eq!(watch(method, &["owner"], &[&THREADS.build(), "orphaned"]).clean().all("hit").len(), 10);
    }
    for method in holding_methods() {
        assert_eq!(
            watch(method, &["owner"], &[&THREADS.build(), "signals", "3000"]).clean().all("hit").len(),
            3000
        );
    }
}

#[test]
fn exec_from_a_second_thread_is_followed() {
    for method in holding_methods() {
        let ran = watch(method, &["owner"], &[&THREADS.build(), "exec"]).clean();
        assert_eq!((ran.each("old"), ran.each("new")), (json!([0, 0]), json!([1, 2])), "{method}");
    }
    if !can_sample() {
        return;
    }
    assert_has(
        &watch("sample", &["owner"], &[&THREADS.build(), "exec"]).one("summary")["blind_spots"].to_string(),
        &["exec"],
    );
}

#[test]
fn a_target_killed_in_the_middle_of_a_hit_ends_the_watch() {
    for method in methods().repeat(3) {
        let target = Live::gated(&[&THREADS.build(), "hammer"]);
        let watcher = target.watched(method, &["owner", "--summary"]);
        target.signal(Signal::SIGKILL);
        let ran = watcher.finish();
        assert_eq!((ran.status, ran.all("summary").len(), ran.all("change").len()), (0, 1, 0), "{method}");
    }
}

#[test]
fn a_stopped_target_stays_stopped_until_it_is_continued() {
    for method in methods() {
        let mut target = Live::gated(&[&STORES.build(), "count"]);
        target.signal(Signal::SIGSTOP);
        eventually("it is stopped", || target.state() == 'T');
        target.send("");
        assert!(
            target.watched(method, &["counter", "--duration", "50ms"]).finish().clean().all("hit").is_empty()
        );
        eventually("it is stopped again", || target.state() == 'T');
        let watcher = target.watched(method, &["counter"]);
        target.signal(Signal::SIGCONT);
        assert_eq!((target.finish().status, watcher.finish().clean().all("hit").len()), (0, 3), "{method}");
    }
}

#[test]
fn attaching_does_not_interrupt_a_blocking_call() {
    for method in methods() {
        let mut target = Live::gated(&[&THREADS.build(), "epoll"]);
        eventually("it waits", || target.state() == 'S');
        target.watched(method, &["owner", "--duration", "10ms"]).finish().clean();
        target.send("");
        assert_eq!(target.finish().status, 0, "{method}");
    }
}

#[test]
fn a_launched_program_inherits_nothing_of_triplines() {
    if !has_limit(Resource::RLIMIT_NOFILE, 500) {
        return;
    }
    let probe = "grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c 1-7,18-; ulimit -Sn; ls /proc/self/fd";
    let scratch = Scratch::new();
    let outputs = ["", "$TRIPLINE watch mem:0x10000 -o log --"]
        .map(|prefix| scratch.sh(&format!("ulimit -Sn 500; trap '' HUP; {prefix} sh -c \"{probe}\"")));
    assert_eq!(outputs[0], outputs[1]);
}

#[test]
fn beside_gdb_auto_does_not_trace_and_ptrace_says_who_is_there() {
    if !has_tools(&["gdb"]) || !can_sample() {
        return;
    }
    let mut target = Live::gated(&[&STORES.build(), "count"]);
    let mut gdb = Live::start(Command::new("gdb").args([
        "-nx",
        "-batch",
        "-p",
        &target.pid(),
        "-ex",
        "echo attached\\n",
        "-ex",
        "continue",
    ]));
    gdb.until("attached");
    run(&["watch", "counter", "--method", "ptrace", "-p", &target.pid()])
        .refused(&["gdb", "--method sample"]);
    let watchers = ["auto", "sample"].map(|method| target.watched(method, &["counter"]));
    target.send("");
    let best = if methods().contains(&"bpf") { "bpf" } else { "sample" };
    for (watcher, method) in watchers.into_iter().zip([best, "sample"]) {
        let ran = watcher.finish().clean();
        assert_eq!((ran.each("new"), &ran.one("start")["method"]), (json!([1, 2, 3]), &json!(method)));
    }
}

#[test]
fn a_uprobe_on_the_writer_changes_nothing() {
    if !has_root("a uprobe") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh("gcc -g -O1 $SRC/stores.c -o app; gcc $SRC/uprobe.c -o uprobe");
    let offset = address(&resolve(&["trusted", "--exe", &scratch.path("app")])["addr"]).to_string();
    for method in methods() {
        let target = Live::gated(&[&scratch.path("app"), "needle", "50"]);
        let probe = Live::gated(&[&scratch.path("uprobe"), &scratch.path("app"), &offset, &target.pid()]);
        let watcher = target.watched(method, &["counter"]);
        assert_has(&target.finish().stdout, &["survived"]);
        assert_eq!(
            (watcher.finish().clean().all("hit").len(), probe.finish().stdout.as_str()),
            (52, "ready\n51\n"),
            "{method}"
        );
    }
}

#[test]
fn two_thousand_threads_can_be_attached_to() {
    if !has_limit(Resource::RLIMIT_NOFILE, 8192)
        || !has_limit(Resource::RLIMIT_NPROC, 4096)
        || !has_limit(Resource::RLIMIT_AS, 32 << 30)
    {
        return;
    }
    for method in holding_methods() {
        let (ran, _) = attach(method, &["owner", "--summary"], &[&THREADS.build(), "many", "2000"]);
        assert_eq!(ran.clean().one("summary")["hits"], 2000, "{method}");
    }
}

#[test]
fn beside_a_tracer_sample_covers_threads_that_keep_starting_or_says_so() {
    if !has_tools(&["strace"]) || !can_sample() {
        return;
    }
    let target = Live::gated(&[&THREADS.build(), "churn"]);
    let _strace = Live::start(Command::new("strace").args(["-qqf", "-e", "trace=none", "-p", &target.pid()]));
    eventually("strace has attached", || is_traced(&target));
    let watcher = target.watched("auto", &["owner", "--summary"]);
    let stores = target.finish().stdout.lines().last().unwrap().to_owned();
    let ran = watcher.finish();
    let summary = ran.one("summary");
    let [hits, lost] = ["hits", "lost"].map(|count| summary[count].as_u64().unwrap());
    assert!(
        (hits..=hits + lost).contains(&stores.parse().unwrap())
            || summary["blind_spots"].to_string().contains("kept starting"),
        "{ran:#?}"
    );
}

#[test]
fn as_root_a_setuid_program_is_watched_or_named_as_a_blind_spot() {
    if !has_root("a setuid program") {
        return;
    }
    let scratch = Scratch::new();
    scratch.sh(&format!("cp {} app; chown 65534 app; chmod 4755 app", STORES.build()));
    let addr = resolve(&["counter", "--exe", &scratch.path("app")])["addr"].clone();
    for method in methods() {
        assert_eq!(watch(method, &["counter"], &[&scratch.path("app"), "count"]).clean().all("hit").len(), 3);
        let ran = watch(
            method,
            &[&format!("mem:{}:w", addr.as_str().unwrap())],
            &["env", &scratch.path("app"), "count"],
        );
        let is_told = ran.one("summary")["blind_spots"].to_string().contains("exec");
        assert_eq!(is_told, method == "sample", "{ran:#?}");
        // After an exec that is not traced, arming races with the writes. Those that it sees are the last.
        let seen = if is_told { ran.all("hit").len() } else { 3 };
        assert_eq!(ran.each("new"), json!([1, 2, 3][3 - seen..]), "{ran:#?}");
    }
}
