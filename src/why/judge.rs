//! Which link of a chain is the culprit. It is pure, and would rather name none than a wrong one.

use super::chain::{Chain, Link, Standing};
use super::history::Finding;
use super::naming::{Place, Reach};
use super::symptom::Kind;
use crate::model::Kind as TypeKind;

/// Why a write is the culprit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It has run off an array or a block, in these words.
    Overrun(String),
    /// It has replaced what the allocator wrote.
    OverRecord,
    /// It has replaced a return address or a canary.
    OverControl,
    /// It has copied bytes to just behind this array of characters.
    BehindText(String),
    /// It has put something else in place of a pointer.
    OverPointer,
    /// It is where the bad value first came to be.
    First,
}

/// Why no write is. Each is said of the last link of a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// No load holds the bad value.
    NoSuspect,
    Unasked,
    Unwritten,
    Unexplained,
    /// The allocator wrote it last, so the block was free or new.
    Allocator,
    Leftover,
    /// It is not known what the value was made from.
    NotUnderstood,
    /// It is a variable that only holds what its function was given, or has worked out.
    Local,
    /// The pointer was sound when it was written.
    Dangling,
    /// Either of two writes may be the bad one.
    Ambiguous,
    /// The allocator's records were written by the allocator alone.
    SoundRecords,
}

pub struct Ruling {
    /// The links to show, from the symptom backwards.
    pub line: Vec<usize>,
    /// Of the last of them.
    pub outcome: Result<Evidence, Doubt>,
}

fn has_held_pointer(link: &Link) -> bool {
    let earlier = link.written().into_iter().flat_map(|written| &written.earlier);
    link.facts().is_some_and(|facts| facts.replaces_pointer)
        || earlier
            .filter_map(|write| write.facts.as_ref())
            .any(|facts| facts.stores_pointer || facts.replaces_pointer)
}

/// `None` if its type is not known to the code that uses it.
fn is_typed_as_pointer(place: Option<&Place>) -> Option<bool> {
    let place = place.filter(|place| place.reach != Reach::CallersPointee)?;
    let of_type = place
        .ty
        .as_ref()
        .filter(|ty| ty.number().is_some())
        .map(|ty| matches!(ty.kind, TypeKind::Pointer(_)));
    of_type.or(place.is_text.then_some(false))
}

/// Whether it is just bytes, and never was a value of some type.
fn is_raw(link: &Link) -> bool {
    match link.place() {
        Some(place) if place.is_text => true,
        Some(place) if place.ty.as_ref().is_some_and(|ty| ty.number().is_some()) => false,
        _ => link.finding.is_some() && link.facts().is_none_or(|facts| facts.is_bulk || facts.is_partial),
    }
}

/// Whether its writer meant it as a number, and nothing shows that write to be wrong.
fn may_be_sound_number(link: &Link) -> bool {
    link.facts().is_some_and(|facts| {
        facts.overrun.is_none() && !facts.is_local && is_typed_as_pointer(facts.place.as_ref()) == Some(false)
    })
}

/// What makes a write the culprit wherever its value came from.
pub fn plain_evidence(kind: Kind, link: &Link) -> Option<Evidence> {
    let written = link.written().filter(|it| it.write.allocator().is_none() && !it.is_leftover)?;
    let overrun = link.facts().and_then(|facts| facts.overrun.clone());
    let is_symptom = link.parent.is_none() && link.standing == Standing::Bad;
    let other = match kind {
        _ if link.standing == Standing::Record => {
            written.earlier.iter().any(|it| it.allocator().is_some()).then_some(Evidence::OverRecord)
        }
        Kind::Canary if is_symptom => Some(Evidence::OverControl),
        Kind::Return if is_symptom && has_held_pointer(link) => Some(Evidence::OverControl),
        _ => None,
    };
    overrun.filter(|it| it.is_certain || other.is_some()).map(|it| Evidence::Overrun(it.words)).or(other)
}

/// What makes a copy the culprit, though its `source` had the same bytes: they were not bad there.
fn evidence_against_copy(
    kind: Kind,
    link: &Link,
    source: &Link,
    was_pointer_before: bool,
) -> Result<Option<Evidence>, Doubt> {
    let Some((write, facts)) = link.write().zip(link.facts()).filter(|(it, _)| it.allocator().is_none())
    else {
        return Ok(None);
    };
    let is_address = link.lead.load.range.len == 8 && !matches!(kind, Kind::Test | Kind::Value);
    let follows = link.place().filter(|place| !place.is_text).and_then(|place| place.follows.clone());
    match (&facts.overrun, follows) {
        (Some(overrun), _) if is_raw(source) => return Ok(Some(Evidence::Overrun(overrun.words.clone()))),
        (None, Some(array))
            if is_raw(source)
                && (facts.is_bulk || facts.is_partial || is_address)
                && facts.routine.is_none() =>
        {
            return Ok(Some(Evidence::BehindText(array)));
        }
        _ => {}
    }
    let is_null = write.new.iter().all(|&byte| byte == 0);
    if !has_held_pointer(link)
        || facts.stores_pointer
        || was_pointer_before
        || is_typed_as_pointer(source.place()) == Some(true)
    {
        return Ok(None);
    }
    // The source counts as the copy has seen it. Its own writer may have had a stale pointer.
    match (is_typed_as_pointer(link.place()), is_typed_as_pointer(source.lead.place.as_ref())) {
        _ if facts.is_local => Ok(None),
        _ if facts.is_partial => Ok(Some(Evidence::OverPointer)),
        (Some(false), _) | (_, Some(false)) => Ok(Some(Evidence::OverPointer)),
        _ if is_null => Ok(None),
        _ if facts.is_bulk => Ok(is_raw(source).then_some(Evidence::OverPointer)),
        (Some(true), None) if !may_be_sound_number(source) => Ok(None),
        _ => Err(Doubt::Ambiguous),
    }
}

/// What the last link of a line of copies comes to.
fn origin(kind: Kind, link: &Link, is_root: bool) -> Result<Evidence, Doubt> {
    let written = match &link.finding {
        None => return Err(Doubt::Unasked),
        Some(Finding::Unwritten) => return Err(Doubt::Unwritten),
        Some(Finding::Unexplained) => return Err(Doubt::Unexplained),
        Some(Finding::Written(written)) => written,
    };
    let facts = link.facts().ok_or(Doubt::Unasked)?;
    let only_holds = facts.is_local && (facts.constant_site.is_some() || !facts.sources.is_empty());
    match &facts.overrun {
        _ if written.write.allocator().is_some() => Err(Doubt::Allocator),
        _ if written.is_leftover => Err(Doubt::Leftover),
        Some(overrun) => Ok(Evidence::Overrun(overrun.words.clone())),
        None if !link.is_expanded => Err(Doubt::Unasked),
        None if !facts.is_understood => Err(Doubt::NotUnderstood),
        None if only_holds && !(kind == Kind::Value && is_root) => Err(Doubt::Local),
        None if facts.stores_pointer && kind == (Kind::Access { is_mapped: false }) => Err(Doubt::Dangling),
        None => Ok(Evidence::First),
    }
}

/// For the line of copies that begins at `root`.
fn weigh(chain: &Chain, root: usize) -> Ruling {
    let mut line = chain.line_from(root);
    let links: Vec<&Link> = line.iter().map(|&index| &chain.links[index]).collect();
    let mut outcome = origin(chain.kind, links[links.len() - 1], links.len() == 1);
    if outcome == Err(Doubt::Unasked) {
        return Ruling { line, outcome };
    }
    let mut was_pointer_before = false;
    for (depth, pair) in links.windows(2).enumerate().rev() {
        was_pointer_before |= has_held_pointer(pair[1]);
        match evidence_against_copy(chain.kind, pair[0], pair[1], was_pointer_before) {
            Ok(Some(evidence)) => {
                line.truncate(depth + 1);
                return Ruling { line, outcome: Ok(evidence) };
            }
            Ok(None) => {}
            Err(doubt) => outcome = outcome.and(Err(doubt)),
        }
    }
    // A function that only passes a value on is not where it went wrong, but storing it for good is.
    if outcome == Err(Doubt::Local)
        && let Some(depth) = links.iter().rposition(|it| it.facts().is_some_and(|it| !it.is_local))
    {
        line.truncate(depth + 1);
        outcome = Ok(Evidence::First);
    }
    Ruling { line, outcome }
}

/// Of several values that do not agree, one that was set once is less likely bad than one that was changed.
fn restlessness(link: &Link) -> usize {
    link.written().map_or(0, |written| {
        1 + usize::from(
            written.earlier.iter().any(|it| it.allocator().is_none())
                || written.write.old.iter().any(|&it| it != 0),
        )
    })
}

pub fn judge(chain: &Chain) -> Ruling {
    let plain = (0..chain.links.len())
        .filter_map(|index| Some((index, plain_evidence(chain.kind, &chain.links[index])?)));
    if let Some((index, evidence)) = plain.min_by_key(|&(index, _)| chain.links[index].standing) {
        return Ruling { line: chain.line_to(index), outcome: Ok(evidence) };
    }
    let mut rulings: Vec<Ruling> = chain.roots(Standing::Bad).map(|root| weigh(chain, root)).collect();
    if rulings.is_empty() {
        let records: Vec<usize> =
            (0..chain.links.len()).filter(|&it| chain.links[it].standing == Standing::Record).collect();
        let doubt = match records.iter().all(|&index| chain.links[index].finding.is_some()) {
            _ if records.is_empty() => Doubt::NoSuspect,
            true => Doubt::SoundRecords,
            false => Doubt::Unasked,
        };
        let line = chain
            .roots(Standing::Record)
            .chain(chain.roots(Standing::Side))
            .filter(|&it| chain.links[it].finding.is_some());
        return Ruling { line: line.collect(), outcome: Err(doubt) };
    }
    let rank = |ruling: &Ruling| match &ruling.outcome {
        Err(Doubt::Unasked) => 4,
        Ok(Evidence::First) | Err(_) => restlessness(&chain.links[ruling.line[0]]),
        Ok(_) => 3,
    };
    rulings.sort_by_key(|ruling| std::cmp::Reverse(rank(ruling)));
    match &rulings[..] {
        [best, next, ..] if rank(best) == rank(next) && (1..4).contains(&rank(best)) => Ruling {
            line: rulings.iter().flat_map(|ruling| ruling.line.clone()).collect(),
            outcome: Err(Doubt::Ambiguous),
        },
        _ => rulings.swap_remove(0),
    }
}

#[cfg(test)]
mod tests;
