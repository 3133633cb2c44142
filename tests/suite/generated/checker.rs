//! Holds what tripline reported against what the program really wrote.
//!
//! A hit's stack names the step that made it, so hits and writes are paired without a guess. Values are checked byte
//! by byte. Where threads overlap, a byte may have any value that it can have had during the write. After a write
//! that tripline was excused from seeing, the value before that write is allowed too, because `old` is "the last
//! value observed".

use super::excuses::{Excuse, excuse_for};
use super::operations::Writer;
use super::plan::{Condition, Place};
use super::report::{Hit, Report, Values};
use super::truth::{Cause, Memory, Truth, Write};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The program's own log does not add up to its final bytes.
    BadTruth,
    NoSummary,
    ChangedOutput,
    FalseHit,
    RepeatedHit,
    WrongWriter,
    WrongValue,
    WrongVerdict,
    MissedWrite,
    MissedDifference,
    WrongReads,
    FalseChange,
    FalseWarning,
    FalselyComplete,
}

#[derive(Debug)]
pub struct Fault {
    pub kind: Kind,
    pub detail: String,
}

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<Fault>,
    /// How many writes were accounted for in each way.
    pub writes: BTreeMap<String, u64>,
}

/// A program's exit status and output.
pub type Behaviour<'a> = (i32, &'a str);

pub fn compare_behaviour(unwatched: Behaviour, watched: Behaviour) -> Option<Fault> {
    let detail = match unwatched.1.lines().zip(watched.1.lines()).find(|(left, right)| left != right) {
        Some((expected, got)) => format!("the program printed `{got}`, and unwatched `{expected}`"),
        None if watched.0 != unwatched.0 => {
            format!("the status is {}, and unwatched {}", watched.0, unwatched.0)
        }
        None if watched.1 != unwatched.1 => "the output has another length than unwatched".to_owned(),
        None => return None,
    };
    Some(Fault { kind: Kind::ChangedOutput, detail })
}

pub fn check(place: Place, condition: Option<Condition>, truth: &Truth, report: &Report) -> Findings {
    let hits_of = |write: &Write| report.hits.iter().filter(|hit| hit.step == Some(write.step)).collect();
    let checker = Checker {
        place,
        condition,
        truth,
        report,
        hits: truth.writes.iter().map(hits_of).collect(),
        excuses: truth.writes.iter().map(|write| excuse_for(write, truth, report)).collect(),
        histories: truth.memories.iter().map(|memory| (memory.id, truth.history(memory.id))).collect(),
    };
    let mut findings = Findings::default();
    let mut add = |result: Result<(), Fault>| findings.faults.extend(result.err());
    truth.memories.iter().for_each(|memory| add(checker.check_truth(memory)));
    report.hits.iter().for_each(|hit| add(checker.check_hit(hit)));
    report.changes.iter().for_each(|change| add(checker.check_change(change)));
    truth.memories.iter().for_each(|memory| add(checker.check_lasting_differences(memory)));
    add(checker.check_counters());
    add(checker.check_completeness());
    add(checker.check_warning());
    let mut lost = report.lost;
    for index in (0..truth.writes.len()).filter(|&index| truth.writes[index].writer != Writer::Nobody) {
        let way = match checker.account_for(index) {
            Ok(way) => way,
            Err(_) if lost > 0 => {
                lost -= 1;
                "lost".to_owned()
            }
            Err(fault) => {
                findings.faults.push(fault);
                continue;
            }
        };
        *findings.writes.entry(way).or_default() += 1;
    }
    findings
}

/// Each copy that the program has made for its log must be one hit of its thread, on its bytes.
pub fn check_reads(truth: &Truth, report: &Report) -> Result<(), Fault> {
    let mut hits = Vec::from_iter(&report.reads);
    for (tid, bytes) in &truth.reads {
        let covers = |hit: &&Hit| {
            hit.tid == *tid && hit.values.span.start <= bytes.start && hit.values.span.end >= bytes.end
        };
        let tightest = (0..hits.len())
            .filter(|&index| covers(&hits[index]))
            .min_by_key(|&index| hits[index].values.span.len());
        demand(tightest.is_some(), Kind::WrongReads, || {
            format!("no hit tells that thread {tid} has read {bytes:?}")
        })?;
        hits.remove(tightest.unwrap());
    }
    demand(hits.is_empty(), Kind::WrongReads, || format!("the program has not made these reads: {hits:?}"))
}

fn demand(holds: bool, kind: Kind, detail: impl FnOnce() -> String) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault { kind, detail: detail() }) }
}

/// The little-endian number in `bytes`, if each of them is known.
fn number(bytes: Range<usize>, byte_at: impl Fn(usize) -> Option<u8>) -> Option<u64> {
    bytes.rev().try_fold(0, |high, offset| Some(high << 8 | u64::from(byte_at(offset)?)))
}

/// The values that a byte can have had. `None` among them stands for any.
struct Possible(Vec<Option<u8>>);

impl Possible {
    fn allows(&self, value: Option<u8>) -> bool {
        value.is_none() || self.0.contains(&None) || self.0.contains(&value)
    }

    fn only(&self) -> Option<u8> {
        self.0.iter().all(|value| *value == self.0[0]).then_some(self.0[0])?
    }
}

/// Whose view of a byte is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
enum View {
    Program,
    /// tripline may not know of the writes that it was excused from seeing.
    Watcher,
}

struct Checker<'a> {
    place: Place,
    condition: Option<Condition>,
    truth: &'a Truth,
    report: &'a Report,
    /// For each write, like `excuses`.
    hits: Vec<Vec<&'a Hit>>,
    excuses: Vec<Option<Excuse>>,
    histories: HashMap<u64, Vec<usize>>,
}

impl Checker<'_> {
    /// The writes that made the byte at `offset` of `memory`, the latest first.
    fn writes_to(&self, memory: u64, offset: usize) -> impl Iterator<Item = (usize, &Write)> {
        let history = self.histories[&memory].iter().rev().map(|&index| (index, &self.truth.writes[index]));
        history.filter(move |(_, write)| write.at(offset).is_some())
    }

    fn is_hit_at(&self, index: usize, offset: usize) -> bool {
        self.hits[index].iter().any(|hit| hit.values.span.contains(&offset))
    }

    /// Whether tripline can be unaware of a write. Under `scan`, a hit sees only the bytes in its debug register.
    /// Without tracing, a child of `vfork` cannot be told from one of `fork`, so its hits are not its parent's.
    fn can_be_unseen(&self, index: usize) -> bool {
        match self.excuses[index] {
            _ if self.truth.writes[index].is_in_vfork && !self.report.is_traced => true,
            Some(Excuse::ScanGap) => true,
            Some(_) => self.hits[index].is_empty(),
            None => false,
        }
    }

    /// Whether a write has stored the value that the write before it had left at `offset`.
    fn repeats_value(&self, index: usize, offset: usize) -> bool {
        let after = |write: &Write| write.at(offset).unwrap().after;
        let write = &self.truth.writes[index];
        let earlier = self.writes_to(write.memory, offset).find(|&(other, _)| other < index);
        earlier.is_some_and(|(_, earlier)| after(write).is_some() && after(earlier) == after(write))
    }

    /// The values that the writes other than `own` can have left in a byte during the time of `own`.
    fn around(&self, own: &Write, offset: usize, view: View) -> Possible {
        let (mut values, mut overwritten_before) = (Vec::new(), None);
        for (index, write) in self.writes_to(own.memory, offset) {
            let is_overwritten = overwritten_before.is_some_and(|time| write.time.end < time);
            if write.step == own.step || write.time.start > own.time.end || is_overwritten {
                continue;
            }
            values.push(write.at(offset).unwrap().after);
            // A write that leaves the byte as it was need not show tripline an earlier one that it has missed.
            let is_seen = || !self.can_be_unseen(index) && !self.repeats_value(index, offset);
            if write.time.end < own.time.start && (view == View::Program || is_seen()) {
                overwritten_before = overwritten_before.max(Some(write.time.start));
            }
        }
        if overwritten_before.is_none() {
            values.push(self.place.home.first_byte());
        }
        Possible(values)
    }

    fn before(&self, write: &Write, offset: usize, view: View) -> Possible {
        let known = write.at(offset).and_then(|stored| stored.before);
        let is_exact = view == View::Program || self.excuses.iter().all(|it| *it != Some(Excuse::ScanGap));
        match known {
            Some(_) if is_exact => Possible(vec![known]),
            _ => self.around(write, offset, view),
        }
    }

    fn after(&self, write: &Write, offset: usize, view: View) -> Possible {
        write
            .at(offset)
            .map_or_else(|| self.around(write, offset, view), |stored| Possible(vec![stored.after]))
    }

    /// The bytes that `write` has changed for certain.
    fn changed_by(&self, write: &Write) -> Vec<usize> {
        let has_changed = |&offset: &usize| {
            !self.before(write, offset, View::Program).allows(write.at(offset).unwrap().after)
        };
        write.offsets().filter(has_changed).collect()
    }

    fn element_at(&self, offset: usize) -> Range<usize> {
        let start = offset - offset % self.place.element_size;
        start..start + self.place.element_size
    }

    /// Whether `write` meets the condition in the element that holds `offset`. `None` if that cannot be told.
    fn verdict(&self, write: &Write, offset: usize) -> Option<bool> {
        let Some(condition) = self.condition else { return Some(true) };
        let old = number(self.element_at(offset), |offset| self.before(write, offset, View::Watcher).only());
        let new = number(self.element_at(offset), |offset| self.after(write, offset, View::Watcher).only());
        // A copy may reach the element's value in several stores, each of which is judged by itself.
        let is_one_store = write.writer == Writer::Instruction;
        condition.holds(if is_one_store { old } else { None }, new)
    }

    fn check_truth(&self, memory: &Memory) -> Result<(), Fault> {
        let Some((_, last)) = &memory.end else { return Ok(()) };
        last.iter().enumerate().try_for_each(|(offset, &byte)| {
            let latest = self.writes_to(memory.id, offset).next();
            let logged =
                latest.map_or(self.place.home.first_byte(), |(_, write)| write.at(offset).unwrap().after);
            demand(logged.is_none_or(|logged| logged == byte), Kind::BadTruth, || {
                format!(
                    "byte {offset} of memory {} ends as {byte:02x}, but the log gives {logged:02x?}",
                    memory.id
                )
            })
        })
    }

    fn check_hit(&self, hit: &Hit) -> Result<(), Fault> {
        let Hit { step, function, values, .. } = hit;
        let write = self
            .truth
            .writes
            .iter()
            .find(|write| Some(write.step) == *step && write.writer != Writer::Nobody);
        let Some(write) = write.filter(|write| write.offsets().any(|offset| values.span.contains(&offset)))
        else {
            // A processor may trap on the lanes that a mask leaves out, and only a held thread shows its mask.
            if hit.is_undecided && hit.doubts_mask && step.is_some() {
                return Ok(());
            }
            let detail = format!("step {step:?} did not write there, but has a hit in {function}: {values}");
            return Err(Fault { kind: Kind::FalseHit, detail });
        };
        let is_by_kernel = !matches!(write.writer, Writer::Instruction | Writer::Copy);
        let is_its_writer = (hit.pid, hit.tid, hit.is_in_kernel) == (write.pid, write.tid, is_by_kernel)
            && hit.address == self.truth.memory(write.memory).address
            && (write.writer != Writer::Instruction || *function == format!("op_{}", write.name));
        demand(is_its_writer, Kind::WrongWriter, || format!("{write} has the hit {hit:?}"))?;
        values.shown().try_for_each(|offset| self.check_byte(write, values, offset))?;
        self.check_verdict(write, hit)
    }

    fn check_byte(&self, write: &Write, values: &Values, offset: usize) -> Result<(), Fault> {
        let (mut before, mut after) =
            (self.before(write, offset, View::Watcher), self.after(write, offset, View::Watcher));
        // One of several stores finds some bytes written already, and leaves others for later.
        if write.writer != Writer::Instruction {
            before.0.append(&mut after.0);
            // An interrupted sleep writes the time that remains at each interruption.
            before
                .0
                .extend((write.name == "sleep_interrupted" && write.at(offset).is_some()).then_some(None));
            after.0.clone_from(&before.0);
        }
        for (which, shown, possible) in
            [("old", values.old_at(offset), before), ("new", values.new_at(offset), after)]
        {
            demand(possible.allows(shown), Kind::WrongValue, || {
                format!(
                    "{which} byte {offset} is not among {:02x?}: {write} has a hit with {values}",
                    possible.0
                )
            })?;
        }
        Ok(())
    }

    /// A hit that is not marked as undecided must meet the condition.
    fn check_verdict(&self, write: &Write, hit: &Hit) -> Result<(), Fault> {
        let (Some(condition), false) = (self.condition, hit.is_undecided) else { return Ok(()) };
        let values = &hit.values;
        let shown_verdict = |offset| {
            let element = self.element_at(offset);
            condition.holds(
                number(element.clone(), |at| values.old_at(at)),
                number(element, |at| values.new_at(at)),
            )
        };
        let can_hold = |offset| {
            shown_verdict(offset) != Some(false)
                && (write.writer != Writer::Instruction || self.verdict(write, offset) != Some(false))
        };
        demand(write.offsets().any(can_hold), Kind::WrongVerdict, || {
            format!("{write} does not meet `{condition}`, but has a hit with {values}")
        })
    }

    /// In a race of equal additions, each hit must show a step of that size, and no two the same one.
    fn check_counters(&self) -> Result<(), Fault> {
        let mut reached = HashSet::new();
        for (index, write) in self.truth.writes.iter().enumerate() {
            let (Some((race, addend)), Some(hit)) = (write.counts, self.hits[index].first()) else {
                continue;
            };
            let (word, values) = (self.element_at(write.offset), &hit.values);
            let cut = |number: u64| number & u64::MAX >> (64 - 8 * word.len());
            let nth_value = |nth: usize| cut(race.first_value.wrapping_add(addend.wrapping_mul(nth as u64)));
            let (old, new) =
                (number(word.clone(), |at| values.old_at(at)), number(word.clone(), |at| values.new_at(at)));
            // Under `scan`, `old` is the last value observed, which may be from before writes that were not.
            let old = if self.can_be_unseen(index) { None } else { old };
            if old.is_none() && new.is_none() {
                continue;
            }
            let nth = (1..=race.writes).find(|&nth| {
                old.is_none_or(|old| old == nth_value(nth - 1)) && new.is_none_or(|new| new == nth_value(nth))
            });
            demand(nth.is_some_and(|nth| reached.insert((race.id, nth))), Kind::WrongValue, || {
                format!("{write} adds {}, but has a hit with impossible or repeated {values}", addend as i64)
            })?;
        }
        Ok(())
    }

    /// The way in which a write is accounted for.
    fn account_for(&self, index: usize) -> Result<String, Fault> {
        let (write, hits) = (&self.truth.writes[index], &self.hits[index]);
        let is_one_store = write.writer == Writer::Instruction;
        // Under `scan`, a store that covers several debug registers is a hit for the part in each.
        demand(!is_one_store || hits.len() <= 1 || self.report.used("scan"), Kind::RepeatedHit, || {
            format!("{write} has {} hits", hits.len())
        })?;
        let changed = self.changed_by(write);
        let is_changed_at =
            |offset: &usize| self.report.changes.iter().any(|change| change.span.contains(offset));
        if !hits.is_empty() {
            let is_told = |&offset: &usize| {
                let after = write.at(offset).unwrap().after;
                let tells = |hit: &&Hit| {
                    let shown = hit.values.new_at(offset);
                    hit.values.span.contains(&offset) && (shown.is_none() || shown == after)
                };
                hits.iter().any(tells)
            };
            let can_be_partial =
                self.condition.is_some() || self.excuses[index].is_some() || self.report.lost > 0;
            let untold =
                changed.iter().find(|offset| !can_be_partial && !is_told(offset) && !is_changed_at(offset));
            demand(untold.is_none(), Kind::MissedWrite, || {
                format!("no hit tells of byte {untold:?} of {write}")
            })?;
            return Ok("hit".to_owned());
        }
        // A protected page tells of a copy or a system call only by the bytes that changed.
        let needs_change =
            !is_one_store && (self.report.used("pages") || write.writer == Writer::Replacement);
        let judged = if needs_change { changed.clone() } else { write.offsets().collect() };
        if judged.is_empty() {
            Ok("changed no byte".to_owned())
        } else if !judged.iter().any(|&offset| self.verdict(write, offset) == Some(true)) {
            Ok("filtered".to_owned())
        } else if let Some(excuse) = self.excuses[index] {
            Ok(format!("{excuse:?}"))
        } else if !changed.is_empty()
            && !self.report.is_complete
            && changed.iter().any(is_changed_at)
            && !is_one_store
        {
            Ok("change".to_owned())
        } else {
            Err(Fault { kind: Kind::MissedWrite, detail: format!("nothing accounts for {write}") })
        }
    }

    /// A change must show values that the bytes have had, and bytes that some write without a hit has changed.
    fn check_change(&self, change: &Values) -> Result<(), Fault> {
        let writes_at = |offset| {
            self.truth.writes.iter().enumerate().filter(move |(_, write)| write.at(offset).is_some())
        };
        for offset in change.shown() {
            let written = writes_at(offset).map(|(_, write)| match write.name {
                "sleep_interrupted" => None,
                _ => write.at(offset).unwrap().after,
            });
            let ever = Possible(written.chain([self.place.home.first_byte()]).collect());
            demand(
                ever.allows(change.old_at(offset)) && ever.allows(change.new_at(offset)),
                Kind::WrongValue,
                || format!("byte {offset} never had the value that this change shows: {change}"),
            )?;
        }
        let is_unexplained = |offset: usize| {
            let differs = change.old_at(offset).is_none() || change.old_at(offset) != change.new_at(offset);
            let lacks_hit = |(index, write): (usize, &Write)| {
                write.writer != Writer::Nobody
                    && (self.can_be_unseen(index) || !self.is_hit_at(index, offset))
            };
            differs && writes_at(offset).any(lacks_hit)
        };
        demand(change.span.clone().any(is_unexplained), Kind::FalseChange, || {
            format!("every write there is a hit, but there is a change of {change}")
        })
    }

    /// What a write without a hit has left in memory at its end must be a change, whatever excuses the missing hit.
    /// tripline can compare only memory that is still there: at a traced exit, and when a call returns.
    fn check_lasting_differences(&self, memory: &Memory) -> Result<(), Fault> {
        let last = match &memory.end {
            _ if self.truth.is_local(memory.id) && self.report.used("scan") => return Ok(()),
            Some((Cause::Exit, last)) if self.report.is_traced => last,
            Some((Cause::Call, last)) => last,
            _ => return Ok(()),
        };
        for (offset, &byte) in last.iter().enumerate() {
            let is_told = |values: &Values| {
                values.span.contains(&offset) && values.new_at(offset).is_none_or(|new| new == byte)
            };
            if let Some(write) = self.unseen_last_write(memory, last, offset) {
                let is_in_later_hit = self.histories[&memory.id].iter().any(|&index| {
                    let later = &self.truth.writes[index];
                    // Nothing tells how far a copy has reached, so one with an unknown value explains any bytes.
                    let shows_it = |hit: &&Hit| match hit.values.new_at(offset) {
                        None => later.writer != Writer::Instruction && hit.values.span.contains(&offset),
                        shown => shown == Some(byte),
                    };
                    later.time.end > write.time.start && self.hits[index].iter().any(shows_it)
                });
                demand(
                    is_in_later_hit || self.report.changes.iter().any(is_told),
                    Kind::MissedDifference,
                    || format!("no change tells that byte {offset} ends as {byte:02x}, after {write}"),
                )?;
            }
        }
        Ok(())
    }

    /// The write that gave a byte its last value, if no hit tells of that value, and a comparison must find it.
    fn unseen_last_write(&self, memory: &Memory, last: &[u8], offset: usize) -> Option<&Write> {
        let mut writes =
            self.writes_to(memory.id, offset).filter(|(_, write)| write.writer != Writer::Nobody).peekable();
        let &(index, latest) = writes.peek()?;
        let is_unseen = |index: usize, write: &Write| {
            write.memory == memory.id && self.excuses[index].is_some() && !self.is_hit_at(index, offset)
        };
        let mut unseen =
            self.writes_to(memory.id, offset).take_while(|&(index, write)| is_unseen(index, write));
        if !is_unseen(index, latest)
            || unseen.any(|(index, _)| self.excuses[index].is_some_and(Excuse::allows_lasting_difference))
        {
            return None;
        }
        // `sample` reads no memory at a trap, so a store whose value it does not know explains any bytes.
        let has_unknown_value = |hit: &&Hit| hit.values.old.is_none() || hit.values.new.is_none();
        if self.report.is_sampled
            && self.histories[&memory.id].iter().any(|&index| self.hits[index].iter().any(has_unknown_value))
        {
            return None;
        }
        let after = |(_, write): (usize, &Write)| write.at(offset).unwrap().after;
        let known = match self.condition {
            None => vec![
                writes
                    .find(|&(index, write)| !is_unseen(index, write))
                    .map_or(self.place.home.first_byte(), after),
            ],
            // tripline may have seen any earlier value, and filtered it out.
            Some(condition) => {
                let element = self.element_at(offset);
                let is_last_in_element =
                    element.clone().all(|at| self.writes_to(memory.id, at).all(|(other, _)| other <= index));
                if !is_last_in_element
                    || condition.holds(None, number(element, |at| Some(last[at]))) != Some(true)
                {
                    return None;
                }
                writes.skip(1).map(after).chain([self.place.home.first_byte()]).collect()
            }
        };
        (!Possible(known).allows(Some(last[offset]))).then_some(latest)
    }

    fn check_warning(&self) -> Result<(), Fault> {
        let was_replaced = self.truth.writes.iter().any(|write| write.writer == Writer::Replacement);
        demand(was_replaced || !self.report.is_mapped_over, Kind::FalseWarning, || {
            "a warning says that the place was mapped over, but its pages stayed".to_owned()
        })
    }

    fn check_completeness(&self) -> Result<(), Fault> {
        let Report { changes, lost, gaps, is_complete, .. } = self.report;
        demand(
            !is_complete || changes.is_empty() && *lost == 0 && gaps.is_empty(),
            Kind::FalselyComplete,
            || {
                format!(
                    "the run is called complete, with {} changes, {lost} lost and the gaps {gaps:?}",
                    changes.len()
                )
            },
        )
    }
}
