//! `watch` and `session`: from their flags to a request.

use super::args::{self, RunArgs, SessionArgs, WatchArgs};
use super::files::find_program;
use super::job::Verdicts;
use super::printer::{self, Printer};
use super::prompt::Prompt;
use super::{input, job};
use crate::front::{Action, FilesInUse, Script, WatchRequest, run_session, run_watch};
use crate::model::{Error, Result};
use crate::session::{Filters, Launch, Options, Target};
use crate::spec::{Expression, ObjectOptions, Spec, parse_pattern};
use std::sync::Arc;

pub fn watch(args: &WatchArgs) -> Result<i32> {
    let (options, launches) = (args.run.options(), !args.run.command.is_empty());
    let printer = Printer::for_run(&args.run, &options.symbols.activity, None)?;
    let options = Options {
        count_only: args.count,
        last_hits: args.last.map(|count| count as usize),
        each_hit: !args.summary && !args.count,
        live_totals: args.summary && printer::is_terminal(&args.run.output, launches),
        ..options
    };
    let finished = job::run(printer, |out| match (request(args), filters(args, &options.filters)) {
        (Ok(request), Ok(filters)) => run_watch(&request, Options { filters, ..options }, out),
        (Err(error), _) | (_, Err(error)) => out.refuse(error),
    });
    Ok(finished.status(Verdicts { error_exitcode: args.error_exitcode, strict: args.run.strict }))
}

pub fn session(args: &SessionArgs, in_use: FilesInUse) -> Result<i32> {
    let options = args.run.options();
    let words = Vec::from_iter(args.script.as_ref().map(|path| path.to_string_lossy().into_owned()));
    let target = args.run.target(&words).and_then(|target| Ok((target, args.run.actions(None, false)?.1)));
    let (start, mut prompt) = match target.and_then(|target| Ok((target, input::script(args, &in_use)?))) {
        Ok((target, (script, prompt))) => (Ok((target, script)), prompt),
        Err(error) => (Err(error), None),
    };
    let screen = prompt.as_mut().and_then(Prompt::take_screen);
    let printer = Printer::for_run(&args.run, &options.symbols.activity, screen)?;
    let finished = job::run(printer, |out| match start {
        Ok(((target, on_crash), script)) => {
            let mut options = options;
            // Standard input has the session's commands.
            let nothing = || std::fs::File::open("/dev/null").ok().map(|file| Arc::new(file.into()));
            options.launch.streams[0] = matches!(script, Script::Pipe(_)).then(nothing).flatten();
            run_session(&target, script, on_crash, in_use, options, out)
        }
        Err(error) => out.refuse(error),
    });
    // gdb needs the terminal as it was.
    drop(prompt);
    Ok(finished.status(Verdicts { error_exitcode: None, strict: args.run.strict }))
}

impl RunArgs {
    /// `words` are arguments among which a command may have been put by mistake.
    pub(super) fn target(&self, words: &[String]) -> Result<Target> {
        let pids: Vec<i32> = self.pid.iter().flat_map(|pids| &pids.0).copied().collect();
        match (pids.first(), self.kernel, self.command.is_empty()) {
            _ if let Some(path) = &self.cgroup => Ok(Target::Cgroup(path.clone())),
            (None, true, _) => Ok(Target::Kernel(self.command.clone())),
            (None, false, false) => Ok(Target::Launch(self.command.clone())),
            (Some(_), false, true) => Ok(Target::Processes { pids, children: self.children }),
            (None, false, true) => {
                let hint = match words.iter().find(|word| find_program(word).is_some()) {
                    Some(program) => format!("if {program} is the command, put `--` before it"),
                    None => "add `-- COMMAND`, `-p PID`, or `-k` for the kernel".into(),
                };
                Err(Error::new("there is no program to watch").with_hint(hint))
            }
            _ => Err(Error::new("there is more than one target")
                .with_hint("give `-p PID` without `-k` or a command")),
        }
    }

    /// What to do at a hit and at a crash. `--core-file` alone asks for a core at a hit, if that `can_be`.
    fn actions(&self, on_hit: Option<args::OnHit>, can_be: bool) -> Result<(Option<Action>, Option<Action>)> {
        let core = || Action::Core(self.core_file.clone());
        let on_crash = self.on_crash.map(|action| match action {
            args::OnCrash::Stop => Action::Stop,
            args::OnCrash::Core => core(),
            args::OnCrash::Gdb => Action::Gdb,
        });
        let on_hit = match on_hit {
            None => (can_be && self.core_file.is_some() && on_crash != Some(core())).then(core),
            Some(args::OnHit::Stop) => Some(Action::Stop),
            Some(args::OnHit::Core) => Some(core()),
            Some(args::OnHit::Gdb) => Some(Action::Gdb),
            Some(args::OnHit::Kill) => Some(Action::Kill),
        };
        let flag_with = |action| {
            [("--on-hit", &on_hit), ("--on-crash", &on_crash)].into_iter().find(|it| *it.1 == action)
        };
        if self.core_file.is_some() && flag_with(Some(core())).is_none() {
            let error = Error::new("--core-file goes with `--on-hit core` or `--on-crash core`");
            return Err(error.with_hint("leave one of them out"));
        }
        match flag_with(Some(Action::Gdb)).filter(|_| find_program("gdb").is_none()) {
            Some((flag, _)) => Err(Error::new(format!("`{flag} gdb` needs gdb, which is not on the PATH"))
                .with_hint(format!("install it, or use `{flag} core`"))),
            None => Ok((on_hit, on_crash)),
        }
    }

    fn options(&self) -> Options {
        Options {
            method: self.method.chosen(),
            trace: self.trace.into(),
            wide: self.wide.into(),
            symbols: self.symbols.options(),
            follow_forks: !self.no_follow_forks,
            max_rate: self.max_rate,
            owns_signals: true,
            filters: Filters { depth: self.depth.map(|frames| frames as usize), ..Filters::default() },
            timestamps: self.timestamps,
            heartbeat: self.heartbeat,
            launch: Launch { no_aslr: self.no_aslr, user: self.user.clone(), ..Launch::default() },
            ..Options::default()
        }
    }
}

fn filters(args: &WatchArgs, of_run: &Filters) -> Result<Filters> {
    let patterns = |globs: &[String]| globs.iter().map(|text| parse_pattern(text)).collect::<Result<_>>();
    Ok(Filters {
        changed_only: args.changed,
        allow: patterns(&args.allow)?,
        allow_callers: patterns(&args.allow_caller)?,
        skip: args.skip,
        max_hits: args.max_hits,
        depth: of_run.depth,
    })
}

fn request(args: &WatchArgs) -> Result<WatchRequest> {
    let (target, specs) = (args.run.target(&args.specs[1..])?, specs(args)?);
    let (on_hit, on_crash) = args.run.actions(args.on_hit, true)?;
    Ok(WatchRequest { target, specs, pin: args.pin, duration: args.duration, on_hit, on_crash })
}

fn specs(args: &WatchArgs) -> Result<Vec<Spec>> {
    if let Some([place, _]) = args.specs.windows(2).find(|pair| pair[1] == "if") {
        return Err(Error::new("a spec and its condition must be one argument")
            .with_hint(format!("quote them, as in `'{place} if new > 0'`")));
    }
    let shared = args.condition.as_deref().map(Expression::parse).transpose()?;
    let parse = |text: &String| {
        let mut spec = Spec::parse(text)?;
        spec.condition = spec.condition.take().or_else(|| shared.clone());
        if args.count && spec.condition.is_some() {
            let error = Error::new("--count only counts traps, so it cannot apply a condition");
            return Err(spec.blame(error.with_hint("use --summary")));
        }
        Ok(spec)
    };
    let mut specs = args.specs.iter().map(parse).collect::<Result<Vec<Spec>>>()?;
    let pick = args.pick.as_deref().map(Expression::parse).transpose()?;
    let objects = ObjectOptions { pick, until: args.until.clone(), after_free: args.after_free };
    // If none can take the options, the first is refused for them.
    let is_any_meant = specs.iter().any(Spec::may_name_objects);
    for spec in specs.iter_mut().filter(|spec| spec.may_name_objects() || !is_any_meant) {
        spec.objects = objects.clone();
    }
    Ok(specs)
}
