//! The ways to build and to watch a generated program, and the running of one of them.

use super::plan::Plan;
use crate::support::*;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// A compiler, and the runtime's flags. Most builds are static, because tripline spends more time on the C library's
/// debug file than on a whole program.
const BUILDS: [(&str, &str); 4] = [
    ("gcc", "-g -O2 -fno-builtin -static-pie"),
    ("gcc", "-g -O0 -fno-builtin -static"),
    ("clang", "-g -O2 -fno-builtin -static"),
    ("gcc", "-g -O2 -fno-builtin"),
];

/// Copies of tripline and of each build of the runtime, in a folder that any user can reach.
pub struct Tools {
    folder: Scratch,
    runtimes: Vec<String>,
}

impl Tools {
    pub fn new() -> Self {
        let folder = Scratch::new();
        std::fs::copy(binary(), folder.path("tripline")).unwrap();
        let mut runtimes = Vec::new();
        for (index, (compiler, flags)) in BUILDS.into_iter().enumerate() {
            if has_tools(&[compiler]) && can_compile(compiler, flags) {
                let built = Recipe("generated/runtime.c", flags).build_with(compiler);
                runtimes.push(folder.path(&format!("runtime{index}")));
                std::fs::copy(built, runtimes.last().unwrap()).unwrap();
            }
        }
        Self { folder, runtimes }
    }

    pub fn runtime(&self, random: &mut Random) -> &str {
        &self.runtimes[random.below(self.runtimes.len())]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum User {
    Root,
    Plain,
    /// tripline is root, and the program a plain user's.
    PlainTarget,
}

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub user: User,
    pub method: &'static str,
    pub wide: &'static str,
    pub trace: &'static str,
    pub attaches: bool,
    pub has_condition: bool,
    /// The program is recorded, and a replay is watched.
    pub replays: bool,
    pub sees_reads: bool,
}

impl Variant {
    /// The variants for one program: one under `bpf`, one more as root, and one as a plain user, as far as this user
    /// and this place allow, and then a replay of a file and one that follows the run. The rest is by chance, so that a series of seeds covers every
    /// combination.
    pub fn choose(plan: &Plan, random: &mut Random) -> Vec<Self> {
        let others: &[&str] = if plan.place.home.is_static() { &["ptrace", "sample"] } else { &["ptrace"] };
        let plain = if users_can_sample() { random.pick(others) } else { "ptrace" };
        let mut users = vec![(User::Plain, plain)];
        if can_protect_pages() {
            for method in ["bpf", random.pick(others)] {
                users.push((random.pick(&[User::Root, User::Root, User::PlainTarget]), method));
            }
        }
        let complete = |(user, method)| Self {
            user,
            method,
            wide: random.pick(&["auto", "auto", "auto", "scan"]),
            trace: match method {
                "sample" => random.pick(&["auto", "always"]),
                "bpf" if plan.place.home.is_static() => random.pick(&["auto", "auto", "never"]),
                _ => "auto",
            },
            attaches: random.below(5) == 0,
            replays: false,
            sees_reads: false,
            has_condition: plan.condition.is_some() && random.below(3) == 0,
        };
        let mut variants: Vec<Self> = users.into_iter().map(complete).collect();
        variants.push(Self {
            method: "ptrace",
            trace: "auto",
            attaches: false,
            replays: true,
            ..variants[0]
        });
        let sees_reads = !variants[0].has_condition && random.below(2) == 0;
        variants.push(Self { wide: "replay", replays: false, sees_reads, ..variants[variants.len() - 1] });
        variants
    }

    fn arguments(&self, plan: &Plan) -> Vec<String> {
        let spec = match plan.condition {
            Some(condition) if self.has_condition => format!("{} if {condition}", plan.place.spec()),
            _ if self.sees_reads => format!("{}:rw", plan.place.spec()),
            _ => plan.place.spec(),
        };
        let options = ["--json", "--method", self.method, "--wide", self.wide, "--trace", self.trace];
        ["watch", &spec].into_iter().chain(options).map(String::from).collect()
    }

    /// A shell command that runs the program in this way, or nearly so, from the folder that holds the plan.
    pub fn command_line(&self, plan: &Plan) -> String {
        let arguments = self.arguments(plan);
        let arguments = shlex::try_join(arguments.iter().map(String::as_str)).unwrap();
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups ";
        let prefix = if self.user == User::Plain && is_root() { as_nobody } else { "" };
        if self.replays {
            return format!(
                "rm -f truth.new; tripline record -- ./runtime plan truth.new; tripline {arguments} --replay tripline.rec"
            );
        }
        let user = if self.user == User::PlainTarget { "--user nobody " } else { "" };
        format!(
            "rm -f truth.new; PAUSE=1 {prefix}tripline {arguments} {user}-o log.new -- ./runtime plan truth.new"
        )
    }

    /// Runs `runtime` on the file `plan` in `scratch`, and leaves the files `truth` and `log` there. The result has the
    /// program's status and output, and tripline's records.
    pub fn run(&self, plan: &Plan, tools: &Tools, runtime: &str, scratch: &Scratch) -> Run {
        for name in ["truth", "log"] {
            let _ = std::fs::remove_file(scratch.path(name));
        }
        let command = |program: &str, is_plain: bool| {
            let mut command = Command::new(program);
            command.current_dir(&scratch.0);
            let can_scan = self.wide == "scan" || self.user == User::Plain || self.method == "sample";
            if can_scan && !self.replays && self.wide != "replay" {
                command.env("PAUSE", "1");
            }
            if is_plain && is_root() {
                command.uid(65534).gid(65534);
            }
            command
        };
        let mut tripline = command(&tools.folder.path("tripline"), self.user == User::Plain);
        tripline.args(self.arguments(plan));
        if self.replays {
            let mut record = command(&tools.folder.path("tripline"), true);
            let recorded = Run::of(record.args(["record", "--", runtime, "plan", "truth"]));
            let replayed = Run::of(tripline.args(["--replay", "tripline.rec"]));
            scratch.write("log", &replayed.stdout);
            return Run { stdout: recorded.stdout, ..replayed };
        }
        if !self.attaches {
            if self.user == User::PlainTarget {
                tripline.args(["--user", "nobody"]);
            }
            let ran = Run::of(tripline.args(["-o", "log", "--", runtime, "plan", "truth"]));
            let log = std::fs::read_to_string(scratch.path("log")).unwrap_or_default();
            return Run { records: parse_records(&log), ..ran };
        }
        let mut target =
            Live::start(command(runtime, self.user != User::Root).args(["plan", "truth"]).env("GATE", "1"));
        target.until("ready");
        let mut watcher = Live::start(tripline.args(["-p", &target.pid()]));
        // The first record that names the watch says that it is armed, or pending behind a null pointer.
        watcher.until("\"watch\":1");
        let target = std::thread::spawn(|| target.finish());
        let (watcher, target) = (watcher.finish(), target.join().unwrap());
        scratch.write("log", &watcher.stdout);
        let stdout = target.stdout.replacen("ready\n", "", 1);
        Run {
            status: target.status,
            stdout,
            stderr: target.stderr + &watcher.stderr,
            records: watcher.records,
        }
    }
}
