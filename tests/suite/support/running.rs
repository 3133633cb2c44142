//! Runs commands to their end, or keeps them running for a test to talk to.

use super::{Json, PATIENCE, Scratch, in_guest, inherited};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};

pub fn binary() -> &'static str {
    if in_guest() { "/bin/tripline" } else { env!("CARGO_BIN_EXE_tripline") }
}

pub fn tripline(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments);
    command
}

pub struct Run {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    pub records: Vec<Json>,
}

/// One record to a line, and of a long run only both ends.
impl std::fmt::Debug for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        const AT_EACH_END: usize = 20;
        let stdout: String = self.stdout.chars().take(4000).collect();
        writeln!(f, "status {}\nstdout: {stdout}\nstderr: {}", self.status, self.stderr)?;
        for (index, record) in self.records.iter().enumerate() {
            if index < AT_EACH_END || index + AT_EACH_END >= self.records.len() {
                writeln!(f, "{index}: {record}")?;
            }
        }
        Ok(())
    }
}

pub fn parse_records(text: &str) -> Vec<Json> {
    text.lines()
        .filter(|line| line.starts_with("{\"type\""))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        Live::start(command).finish()
    }

    pub fn all(&self, kind: &str) -> Vec<&Json> {
        self.records.iter().filter(|record| record["type"] == kind).collect()
    }

    #[track_caller]
    pub fn one(&self, kind: &str) -> &Json {
        assert_eq!(self.all(kind).len(), 1, "expected one {kind} in {self:#?}");
        self.all(kind)[0]
    }

    /// One field of every hit, as a list.
    pub fn each(&self, field: &str) -> Json {
        self.all("hit").iter().map(|hit| hit[field].clone()).collect()
    }

    /// The part, the old value and the new one of every record of a kind.
    pub fn parts(&self, kind: &str) -> Json {
        self.all(kind).iter().map(|it| serde_json::json!([it["part"], it["old"], it["new"]])).collect()
    }

    /// The backend of each `armed` record.
    pub fn backends(&self) -> Vec<&str> {
        self.all("armed").iter().map(|armed| armed["backend"].as_str().unwrap()).collect()
    }

    /// The function that made each hit.
    pub fn accessors(&self) -> Vec<&str> {
        self.all("hit").into_iter().map(|hit| super::functions(hit)[0]).collect()
    }

    pub fn kinds(&self) -> Vec<&str> {
        self.records
            .iter()
            .map(|record| record["type"].as_str().unwrap())
            .filter(|&kind| kind != "warning")
            .collect()
    }

    /// Asserts a run that ended well, with nothing lost or unexplained.
    #[track_caller]
    pub fn clean(self) -> Self {
        assert!(self.status == 0 && self.one("summary")["complete"] == true, "{self:#?}");
        self
    }

    /// The link that `why` has blamed, which must be the last.
    #[track_caller]
    pub fn culprit(&self) -> &Json {
        let marks: Vec<bool> = self.all("origin").iter().map(|origin| origin["culprit"] == true).collect();
        let is_only_last = marks.iter().position(|&mark| mark).is_some_and(|first| first + 1 == marks.len());
        assert!(self.status == 0 && is_only_last && self.one("verdict")["found"] == true, "{self:#?}");
        self.all("origin")[marks.len() - 1]
    }

    /// Asserts that `why` has blamed nobody, for a reason that mentions `parts`.
    #[track_caller]
    pub fn unexplained(&self, parts: &[&str]) {
        let (verdict, is_blamed) =
            (self.one("verdict"), self.all("origin").iter().any(|it| it["culprit"] == true));
        assert!(self.status == 1 && verdict["found"] == false && !is_blamed, "{self:#?}");
        super::assert_has(verdict["reason"].as_str().unwrap(), parts);
    }

    /// Asserts a refusal that mentions `parts`, before the program printed anything.
    #[track_caller]
    pub fn refused(&self, parts: &[&str]) {
        assert_eq!((self.status, self.all("hit").len()), (125, 0), "{self:#?}");
        super::assert_has(&self.stderr, parts);
    }
}

/// tripline, started by the command `prefix`.
pub fn behind(prefix: &[&str], arguments: &[&str]) -> Command {
    let mut command = Command::new(prefix[0]);
    command.args(&prefix[1..]).arg(binary()).args(arguments);
    command
}

pub fn run(arguments: &[&str]) -> Run {
    Run::of(&mut tripline(arguments))
}

/// `tripline COMMAND ARGUMENTS -- PROGRAM`, with its records in the file `$LOG`.
pub fn launch(mut tripline: Command, arguments: &[&str], program: &[&str]) -> Run {
    let scratch = Scratch::new();
    tripline.env("LOG", scratch.path("log"));
    let ran = Run::of(
        tripline.args(["--json", "-o", &scratch.path("log")]).args(arguments).arg("--").args(program),
    );
    Run { records: parse_records(&std::fs::read_to_string(scratch.path("log")).unwrap_or_default()), ..ran }
}

/// Watches the live program, where `--wide auto` would watch a replay for objects or for a plain user.
///
/// Under `ptrace`, the program is also recorded and replayed, which must give the same hits.
pub fn watch(method: &str, arguments: &[&str], program: &[&str]) -> Run {
    let mut command = tripline(&["watch", "--method", method]);
    let has = |text| arguments.iter().any(|argument| argument.contains(text));
    if !has("--wide") && !arguments.contains(&"-k") && (has("()") || !super::is_root()) {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        let lacks_protection = cfg!(target_arch = "aarch64") && release.starts_with("6.1.");
        command.args(["--wide", if super::is_root() && !lacks_protection { "pages" } else { "scan" }]);
    }
    let live = launch(command, arguments, program);
    if method == "ptrace" {
        super::replayed::assert_same_when_replayed(&live, arguments, program);
    }
    live
}

pub fn session(method: &str, script: &str, program: &[&str]) -> Run {
    launch(tripline(&["session", "--method", method]), &["-e", script], program)
}

pub fn why(arguments: &[&str], program: &[&str]) -> Run {
    launch(tripline(&["why"]), arguments, program)
}

#[track_caller]
pub fn resolve(arguments: &[&str]) -> Json {
    run(&[&["resolve", "--json"], arguments].concat()).one("resolved").clone()
}

/// A process that a test has started. It is killed if the test ends first, or takes too long.
pub struct Live {
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    stderr: Option<std::thread::JoinHandle<String>>,
    seen: String,
    _watchdog: Sender<()>,
}

impl Live {
    pub fn start(command: &mut Command) -> Self {
        inherited::reset_process();
        inherited::drop_variables(command);
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = started.unwrap_or_else(|error| {
            panic!("cannot run {command:?}: {error}; tests/setup.sh installs the tools")
        });
        let (pid, (watchdog, dropped), mut errors) =
            (Pid::from_raw(child.id() as i32), channel(), child.stderr.take().unwrap());
        std::thread::spawn(move || {
            (dropped.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout))
                .then(|| kill(pid, Signal::SIGKILL))
        });
        let stderr = std::thread::spawn(move || {
            let mut bytes = Vec::new();
            errors.read_to_end(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes).into()
        });
        Self {
            stdout: child.stdout.take().map(BufReader::new),
            stderr: Some(stderr),
            child,
            seen: String::new(),
            _watchdog: watchdog,
        }
    }

    /// A test program, waiting at its gate.
    pub fn gated(program: &[&str]) -> Self {
        let mut live = Self::start(Command::new(program[0]).args(&program[1..]).env("GATE", "1"));
        live.until("ready");
        live
    }

    /// tripline attached to this process, with its first watch armed.
    pub fn watched(&self, method: &str, arguments: &[&str]) -> Self {
        let mut live = Self::start(
            tripline(&["watch", "--json", "--method", method, "-p", &self.pid()]).args(arguments),
        );
        live.until("\"armed\"");
        live
    }

    pub fn pid(&self) -> String {
        self.child.id().to_string()
    }

    /// A field of its `/proc/PID/status`.
    pub fn proc_status(&self, field: &str) -> String {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap().trim().to_owned()
    }

    /// Reads output up to a line that has `text`, and gives that line.
    #[track_caller]
    pub fn until(&mut self, text: &str) -> String {
        loop {
            let mut line = String::new();
            if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
                panic!(
                    "output ended before `{text}`:\n{}\n{}",
                    self.seen,
                    self.stderr.take().unwrap().join().unwrap()
                );
            }
            self.seen += &line;
            if line.contains(text) {
                return line;
            }
        }
    }

    pub fn send(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    pub fn close_output(&mut self) {
        self.stdout = None;
    }

    /// The letter by which `ps` shows its state.
    pub fn state(&self) -> char {
        state_of(&self.pid())
    }

    /// Closes its input, and waits for its end.
    pub fn finish(mut self) -> Run {
        drop(self.child.stdin.take());
        let mut rest = Vec::new();
        self.stdout.take().map(|mut stdout| stdout.read_to_end(&mut rest).unwrap());
        let (status, stdout) =
            (self.child.wait().unwrap(), std::mem::take(&mut self.seen) + &String::from_utf8_lossy(&rest));
        let status = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Run {
            status,
            records: parse_records(&stdout),
            stdout,
            stderr: self.stderr.take().unwrap().join().unwrap(),
        }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn state_of(pid: &str) -> char {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit(") ").next().and_then(|rest| rest.chars().next()).unwrap_or('X')
}

/// Attaches to a gated program, lets it run to its end, and gives tripline's run and the program's.
pub fn attach(method: &str, arguments: &[&str], program: &[&str]) -> (Run, Run) {
    let target = Live::gated(program);
    let watcher = target.watched(method, arguments);
    let target = std::thread::spawn(|| target.finish());
    (watcher.finish(), target.join().unwrap())
}

/// tripline as an ordinary user, from a copy that such a user can reach.
pub fn as_nobody(scratch: &Scratch, arguments: &[&str]) -> Command {
    use std::os::unix::process::CommandExt;
    scratch.sh("[ -e tripline ] || cp $TRIPLINE tripline");
    let mut command = Command::new(scratch.path("tripline"));
    command.args(arguments).current_dir(&scratch.0);
    if super::is_root() {
        command.uid(65534).gid(65534);
    }
    command
}
