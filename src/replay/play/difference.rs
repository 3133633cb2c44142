//! Words the error for a replay that differs from its recording: where it does, how, and what may have caused it.

use super::replayer::Replayer;
use crate::arch::{GeneralSet, replay};
use crate::model::{Error, ErrorKind, Tid};
use crate::replay::format::RecordedEvent;
use crate::replay::state;

/// The error for a difference in `tid`, which `how` describes.
pub fn found(replayer: &Replayer, tid: Tid, how: &str) -> Error {
    let world = &replayer.world;
    let (seconds, entry) = (world.time_us as f64 / 1e6, world.cursor.passed);
    let mut place = String::new();
    if let (Some(thread), Some(space)) = (world.threads.get(&tid), world.space_of(tid)) {
        let pc = state::pc(&thread.general);
        place = format!(", in thread {tid}, `{}`, at {pc:#x}", thread.comm.text());
        if let Some((mapping, name)) =
            space.maps.at(pc).and_then(|mapping| Some((mapping, mapping.path.file_name()?)))
        {
            place +=
                &format!(" ({}+{:#x})", name.display(), mapping.offset.wrapping_add(pc - mapping.range.addr));
        }
    }
    let (cause, hint) = likely_cause(replayer, tid);
    let message = format!(
        "the replay differs from its recording after {seconds:.6} s, at entry {entry}{place}: {how}{cause}"
    );
    Error::new(message).with_kind(ErrorKind::ReplayDiffers).with_hint(hint)
}

/// What the recording could not capture in this process, as the end of a sentence, and what to do about it.
fn likely_cause(replayer: &Replayer, tid: Tid) -> (String, &'static str) {
    let recording = &replayer.source.recording;
    let mappings = replayer.world.space_of(tid).into_iter().flat_map(|space| space.maps.iter());
    // A file that is not stored has been checked, and is as it was.
    let named = mappings
        .filter(|mapping| mapping.shared && recording.stored.contains_key(&(mapping.file.inode as u32)));
    let mut shared: Vec<_> = named.map(|mapping| mapping.path.to_string_lossy()).collect();
    shared.dedup();
    if replayer.other_processor.is_some() {
        let name = replay::processor_name(&recording.header.processor);
        let cause = format!(
            "; it was recorded on CPU {} of a machine with {name}, for which `cpuid` gives other answers",
            recording.header.cpu
        );
        (cause, "replay it on a machine with that processor")
    } else if !shared.is_empty() {
        let cause = format!(
            "; the process shares memory through {}, which a process outside the recording may have written",
            shared.join(", ")
        );
        (cause, "record a command that starts every process that writes that memory")
    } else {
        let hint = "the program may have read memory that a blocked syscall was filling, \
                    or run `rdrand` in generated code; record it again";
        (String::new(), hint)
    }
}

/// Says how a thread that has come to `what`, with the registers `general`, differs from the `expected` event.
pub fn of_stop(what: &str, general: &GeneralSet, expected: &RecordedEvent) -> String {
    let (goal, recorded) = match expected {
        RecordedEvent::Syscall(recorded) => ("a syscall", recorded),
        RecordedEvent::Fault { general, .. } => ("a fault", general),
        RecordedEvent::Counter { before, .. } => ("a read of the cycle counter", before),
        RecordedEvent::Preempted(point) => ("a preemption", &point.general),
        _ => return format!("it has come to {what}"),
    };
    let [own, recorded] = [*general, recorded.0].map(|words| replay::comparable(words, what == "a syscall"));
    match (0..own.len()).find(|&index| own[index] != recorded[index]) {
        Some(index) if state::pc(&own) == state::pc(&recorded) => {
            format!(
                "at {what}, {} is {:#x}, and was {:#x} when recorded",
                replay::WORD_NAMES[index],
                own[index],
                recorded[index]
            )
        }
        _ => format!("it has come to {what}, where the recording has {goal} at {:#x}", state::pc(&recorded)),
    }
}
