//! The `watch` command: arm, report until the end, and act at the first hit if asked.

use super::engine::{Engine, Outcome};
use super::watches::Watch;
use super::{Ending, Options, Output, Target};
use crate::model::Result;
use crate::spec::{Spec, Subject};
use std::path::PathBuf;
use std::time::{Duration, Instant};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum OnHit {
    Stop,
    /// Without a path, the file is named after the process.
    Core(Option<PathBuf>),
    Gdb,
    Kill,
}

#[derive(Clone)]
pub struct WatchRequest {
    pub target: Target,
    pub specs: Vec<Spec>,
    pub pin: bool,
    pub duration: Option<Duration>,
    pub on_hit: Option<OnHit>,
}

pub fn run_watch(request: &WatchRequest, options: Options, out: Output) -> Ending {
    let mut engine = match Engine::new(&request.target, options, out) {
        Ok(engine) => engine,
        Err((error, out)) => return out.refuse(error),
    };
    let result = watch(&mut engine, request);
    let (debug, gave_up) = (result.clone().unwrap_or(None), engine.relay.gave_up);
    let ending = engine.finish(result.err());
    match gave_up {
        Some(signal) => Ending { status: Some(128 + signal), child: None, ..ending },
        None => Ending {
            debug,
            status: ending.status.filter(|_| !matches!(request.target, Target::Attach(_))),
            ..ending
        },
    }
}

/// Gives the process and thread to hand to gdb, if any.
fn watch(engine: &mut Engine, request: &WatchRequest) -> Result<Option<(i32, usize)>> {
    engine.start(
        &request.target,
        request.specs.iter().any(|spec| !matches!(spec.subject, Subject::Address(_))),
    )?;
    let watch = |spec: &Spec| Watch::new(spec.clone(), request.pin, request.on_hit.is_some(), None);
    engine.add_watches(request.specs.iter().map(watch).collect())?;
    engine.load_libraries(false)?;
    engine.untrace_if_sampling();
    if let Target::Kernel(command) = &request.target {
        engine.launch_beside_kernel(command)?;
    }
    let deadline = request.duration.map(|duration| Instant::now() + duration);
    loop {
        // Whoever reads `armed` may count on the target running.
        engine.thaw();
        engine.flush();
        let Outcome::Halted(halt) =
            engine.run(|_| deadline.is_some_and(|deadline| Instant::now() >= deadline))?
        else {
            return Ok(None);
        };
        // Whatever other threads do until they are held comes after the first hit.
        let (tid, pid, most) = (halt.hit.tid, halt.hit.pid, engine.options.max_hits);
        for watch in &mut engine.watches {
            watch.stops = false;
        }
        if !matches!(request.on_hit, Some(OnHit::Core(_))) {
            engine.options.max_hits = Some(engine.counts.reported);
        }
        engine.freeze();
        engine.halts.clear();
        match &request.on_hit {
            Some(OnHit::Core(path)) => {
                engine.save_core(tid, &path.clone().unwrap_or_else(|| format!("core.{pid}").into()))?;
                engine.options.max_hits = most;
                for id in engine.watched_spaces() {
                    engine.reseat_or_warn(id);
                }
            }
            Some(OnHit::Kill) => engine.kill(),
            Some(OnHit::Gdb) => return engine.leave_stopped(tid).map(Some),
            Some(OnHit::Stop) | None => {
                engine.leave_stopped(tid)?;
                let note = format!(
                    "process {pid} is stopped at the hit; inspect it with `gdb -p {pid}`, \
                     or let it go on with `kill -CONT {pid}`"
                );
                engine.out.note(note);
                return Ok(None);
            }
        }
    }
}
