//! The `watch` command: arm, report until the end, and act at the first hit if asked.

use super::driver::{Driver, Outcome};
use super::relay::Role;
use crate::model::{Pid, Result, Tid};
use crate::session::{Ending, Options, Output, Session, Target, Watch};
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
    let role = if options.owns_signals { Role::Watch } else { Role::Library };
    let needs_names = request.specs.iter().any(|spec| !matches!(spec.subject, Subject::Address(_)));
    let mut driver = match Driver::start(&request.target, role, needs_names, &options, out) {
        Ok(driver) => driver,
        Err(ending) => return ending,
    };
    let (debug, failure) =
        watch(&mut driver, request).map_or_else(|error| (None, Some(error)), |debug| (debug, None));
    let gave_up = driver.gave_up();
    let ending = driver.into_session().finish(failure);
    match (gave_up, &request.target) {
        (Some(status), _) => Ending { status: Some(status), child: None, ..ending },
        (None, Target::Attach(_)) => Ending { debug, status: None, ..ending },
        (None, _) => Ending { debug, ..ending },
    }
}

/// Gives the process and thread to hand to gdb, if any.
fn watch(driver: &mut Driver, request: &WatchRequest) -> Result<Option<(Pid, usize)>> {
    let watch =
        |spec: &Spec| Watch { pin: request.pin, stops: request.on_hit.is_some(), ..Watch::new(spec.clone()) };
    driver.session().add(request.specs.iter().map(watch).collect())?;
    driver.load_libraries(false)?;
    if let Target::Kernel(command) = &request.target
        && !command.is_empty()
    {
        driver.session().launch_beside_kernel(command)?;
    }
    let deadline = request.duration.map(|duration| Instant::now() + duration);
    // Nothing can bring back a kernel watch that has been taken away.
    let is_over = |session: &Session| {
        deadline.is_some_and(|deadline| Instant::now() >= deadline)
            || session.capabilities().watches_kernel && !session.has_enabled_watch()
    };
    while driver.run(is_over)? == Outcome::Hit {
        let session = driver.session();
        let Some((halt, action)) = session.take_halt().zip(request.on_hit.as_ref()) else { continue };
        let (pid, tid) = (halt.hit.pid, Tid(halt.hit.tid));
        // Whatever other threads do until they are held comes after the first hit.
        session.stop_holding(!matches!(action, OnHit::Core(_)));
        match action {
            OnHit::Core(path) => {
                session.save_core(tid, &path.clone().unwrap_or_else(|| format!("core.{pid}").into()))?
            }
            OnHit::Kill => session.kill()?,
            OnHit::Gdb => return session.leave_stopped(tid).map(Some),
            OnHit::Stop => {
                session.leave_stopped(tid)?;
                session.output().note(format!(
                    "process {pid} is stopped at the hit; inspect it with `gdb -p {pid}`, \
                     or let it go on with `kill -CONT {pid}`"
                ));
            }
        }
    }
    Ok(None)
}
