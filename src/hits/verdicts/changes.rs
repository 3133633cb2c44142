//! Turns the runs in which a wide place was found to differ into changes.
//!
//! A run of changed bytes is split into the members of the watched type, and each member is judged by the watch's
//! condition. Making the records is left to the caller.

use super::judge::Judge;
use super::touch::{Focus, Touch};
use crate::hits::ledger::{Ledger, Reason};
use crate::model::{AddrRange, Contents, Instance};
use crate::watch::Variables;

/// One comparison reports at most this many changes. The last of them covers all the remaining bytes.
const MAX_CHANGES: usize = 1000;
/// A run no longer than this is reported member by member, if no small part holds it.
const MAX_SPLIT: u64 = 64;

/// The changes in `runs`. A change that the condition rules out is counted as filtered.
pub fn changes_in(
    instance: &Instance,
    runs: impl Iterator<Item = AddrRange>,
    contents: &dyn Contents,
    variables: &Variables,
    ledger: &mut Ledger,
) -> Vec<Focus> {
    let extent = instance.placed.at(instance.range.unwrap_or_default().addr);
    let members = |mut run: AddrRange| {
        std::iter::from_fn(move || {
            let is_split = (1..=MAX_SPLIT).contains(&run.len) && extent.typed_part(run).is_none();
            let first = if is_split { extent.typed_part(AddrRange { len: 1, ..run }) } else { None };
            let head =
                first.map_or(Some(run), |part| part.range.intersection(run)).filter(|head| head.len > 0)?;
            run = AddrRange::between(head.end(), run.end());
            Some(head)
        })
    };
    let mut found: Vec<Focus> = Vec::new();
    for bytes in runs.flat_map(|run| extent.watched_in(run)).flat_map(members) {
        if let Some(last) = found.get_mut(MAX_CHANGES - 1) {
            last.written = Some(last.written.unwrap_or(last.part.range).hull(bytes));
            continue;
        }
        let touch = Touch { instance, bytes, runs: &[], contents };
        match Judge::focus_change(touch, ledger, variables) {
            Ok(focus) => found.push(focus),
            // Bytes between two that changed are no change of their own.
            Err(Reason::Filtered) if touch.focus(true, None).is_ok() => {
                ledger.add(instance.watch, Reason::Filtered, 1);
            }
            Err(_) => {}
        }
    }
    found
}
