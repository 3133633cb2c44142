//! Several processes at once: by their ids, as a family, and real servers with their workers.

use crate::support::*;
use nix::sys::signal::Signal;
use std::collections::HashSet;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

fn writers(ran: &Run) -> HashSet<String> {
    ran.all("hit").iter().map(|hit| hit["pid"].to_string()).collect()
}

fn heap_kilobytes(process: &Live) -> u64 {
    process.proc_status("RssAnon").trim_end_matches(" kB").parse().unwrap()
}

#[test]
fn several_processes_are_watched_until_the_last_ends() {
    for method in methods() {
        let [first, second] = [(); 2].map(|()| Live::gated(&[&HUNT.build(), "lines"]));
        let other = Live::start(&mut Command::new("cat"));
        let ids = [first.pid(), second.pid(), other.pid()];
        let mut watcher = Live::start(&mut tripline(&[
            "watch",
            "counter",
            "--json",
            "--method",
            method,
            "-p",
            &ids.join(","),
        ]));
        watcher.until("\"armed\"");
        for target in [first, other, second] {
            target.finish();
        }
        let ran = watcher.finish().clean();
        assert_eq!(writers(&ran), ids[..2].iter().cloned().collect(), "{ran:#?}");
        assert_eq!(
            (ran.one("start")["pid"].to_string(), ran.one("start")["pids"].as_array().unwrap().len()),
            (ids[0].clone(), 3)
        );
    }
    let without = [(); 2].map(|()| Live::gated(&[&HUNT.build(), "lines"]));
    run(&["watch", "nothing", "-p", &format!("{},{}", without[0].pid(), without[1].pid())])
        .refused(&["no symbol `nothing`"]);
}

#[test]
fn workers_that_run_already_are_watched_or_said_to_exist() {
    for method in methods() {
        let (all, _) = attach(method, &["counter", "--children"], &[&HUNT.build(), "prefork"]);
        assert_eq!(writers(&all.clean()).len(), 3, "{method}");
        let (one, _) = attach(method, &["counter"], &[&HUNT.build(), "prefork"]);
        assert_eq!(writers(&one).len(), 1, "{method}");
        assert!(
            one.all("warning").iter().any(|it| it["hint"].to_string().contains("--children")),
            "{one:#?}"
        );
    }
}

#[test]
fn ten_thousand_short_lived_workers_are_covered_in_flat_memory() {
    if !has_time("making 10,000 workers") {
        return;
    }
    for method in holding_methods() {
        let mut target = Live::gated(&[&HUNT.build(), "workers", "1000"]);
        let mut watcher =
            target.watched(method, &["counter", "--children", "--summary", "--heartbeat", "200ms"]);
        let mut kilobytes = Vec::new();
        for _ in 0..10 {
            target.send("");
            target.until("made");
            watcher.until("\"heartbeat\"");
            kilobytes.push(heap_kilobytes(&watcher));
        }
        target.finish();
        assert_eq!(watcher.finish().clean().one("summary")["hits"], 10_000, "{method}");
        // A burst can raise the mark in any round. 64 bytes kept for each worker would raise it in all.
        let flat_rounds = kilobytes.windows(2).filter(|pair| pair[1] < pair[0] + 64).count();
        assert!(flat_rounds >= 3 && kilobytes[9] < 40_000, "{method}: {kilobytes:?}");
    }
}

#[test]
fn workers_that_have_ended_while_tripline_was_behind_are_forgotten_one_by_one() {
    if !methods().contains(&"bpf") {
        return;
    }
    let mut target = Live::gated(&[&HUNT.build(), "workers", "300"]);
    let mut command = tripline(&["watch", "counter", "--json", "--method", "bpf", "--children", "--summary"]);
    let mut watcher = Live::start(command.args(["-p", &target.pid()]).env("TRIPLINE_LOG", "debug"));
    watcher.until("\"armed\"");
    watcher.signal(Signal::SIGSTOP);
    target.send("");
    target.until("made");
    // The ends of the last 20 ms are left for later.
    std::thread::sleep(std::time::Duration::from_millis(50));
    watcher.signal(Signal::SIGCONT);
    target.finish();
    let ran = watcher.finish().clean();
    assert_eq!(ran.one("summary")["hits"], 300);
    let step = |line: &str| i32::from(line.contains("Cloned")) - i32::from(line.contains("ProcessExited"));
    let known = ran.stderr.lines().scan(0, |known, line| {
        *known += step(line);
        Some(*known)
    });
    let most = known.max().unwrap();
    assert!((1..30).contains(&most), "{most} workers were known at once");
}

#[test]
fn a_command_runs_as_another_user_while_tripline_keeps_bpf() {
    if !has_root("--user") {
        return;
    }
    let scratch = Scratch::new();
    std::fs::copy(HUNT.build(), scratch.path("hunt")).unwrap();
    let ran = watch("bpf", &["counter", "--user", "nobody"], &[&scratch.path("hunt"), "identity"]).clean();
    assert_eq!((ran.stdout.as_str(), ran.each("new")), ("65534 65534 nobody /nonexistent\n", json!([1])));
    watch("auto", &["counter", "--user", "no such user"], &["true"]).refused(&["no such user"]);
    let mut plain = as_nobody(&scratch, &["watch", "counter", "--user", "root", "--", "./hunt"]);
    Run::of(&mut plain).refused(&["root"]);
}

/// A folder with the files of Debian's packages, where any user can run them.
fn unpacked(packages: &[&str]) -> Option<Scratch> {
    let (scratch, cache) = (Scratch::new(), crate::guests::cache());
    if !has_root("starting a server")
        || !has_time("starting a server")
        || !has_feature("Debian's servers, from tests/setup.sh", &format!("test -e {cache}/servers.done"))
    {
        return None;
    }
    for package in packages {
        scratch.sh(&format!("cp -r {cache}/server-{package}/usr ."));
    }
    Some(scratch)
}

fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// It is asked to end, so that it takes its workers along.
struct Server(Option<Live>, Signal);

impl Drop for Server {
    fn drop(&mut self) {
        let live = self.0.take().unwrap();
        live.signal(self.1);
        live.finish();
    }
}

#[test]
fn nginxs_workers_are_watched_across_a_reload() {
    let Some(scratch) = unpacked(&["nginx"]) else { return };
    let port = free_port();
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path tmp;"))
        .concat();
    scratch.write(
        "conf",
        format!(
            "daemon off; worker_processes 2; pid pid; error_log stderr; events {{}}
             http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; return 200 $pid; }} }}"
        ),
    );
    let mut nginx = Command::new(scratch.path("usr/sbin/nginx"));
    let server = Server(
        Some(Live::start(nginx.args(["-e", "stderr", "-p", &scratch.path(""), "-c", "conf"]))),
        Signal::SIGTERM,
    );
    let master = server.0.as_ref().unwrap();
    let worker = || {
        let (mut stream, mut answer) = (TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
        Some(answer.split_once("\r\n\r\n")?.1.to_owned())
    };
    eventually("nginx answers", || worker().is_some());
    for method in methods() {
        let old = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", master.pid())).unwrap();
        let watcher = master.watched(method, &["ngx_current_msec", "--children"]);
        let mut served = HashSet::from([worker().unwrap()]);
        master.signal(Signal::SIGHUP);
        eventually("a new worker answers", || {
            served.extend(worker());
            served.iter().any(|pid| !old.split(' ').any(|it| it == pid))
        });
        watcher.signal(Signal::SIGINT);
        let ran = watcher.finish().clean();
        assert!(served.is_subset(&writers(&ran)), "{served:?} in {ran:#?}");
    }
}

#[test]
fn postgresqls_backends_are_watched_whenever_they_began() {
    let Some(scratch) = unpacked(&["postgresql-15", "postgresql-client-15"]) else { return };
    let (port, bin) = (free_port(), scratch.path("usr/lib/postgresql/15/bin"));
    let as_user = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    scratch.sh(&format!("{as_user} {bin}/initdb --no-sync --no-locale -A trust -U owner data"));
    let shell = |line: String| Live::start(Command::new("sh").args(["-c", &line]).current_dir(&scratch.0));
    let server = Server(
        Some(shell(format!("exec {as_user} {bin}/postgres -D data -k '' -h 127.0.0.1 -p {port} -F"))),
        Signal::SIGQUIT,
    );
    let client = format!("{bin}/psql -X -At -h 127.0.0.1 -p {port} -U owner postgres");
    eventually("PostgreSQL answers", || shell(format!("{client} -c 'select 1'")).finish().status == 0);
    let backend = |client: &mut Live| {
        client.send("select 'backend ' || pg_backend_pid();");
        client.until("backend").trim().replace("backend ", "")
    };
    for method in methods() {
        let mut early = shell(client.clone());
        backend(&mut early);
        let watcher = server.0.as_ref().unwrap().watched(method, &["debug_query_string", "--children"]);
        let served = HashSet::from([backend(&mut early), backend(&mut shell(format!("exec {client}")))]);
        watcher.signal(Signal::SIGINT);
        let ran = watcher.finish().clean();
        assert!(served.is_subset(&writers(&ran)), "{served:?} in {ran:#?}");
        early.finish();
    }
}
