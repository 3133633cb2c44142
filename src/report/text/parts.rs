//! The summary of a large place: which parts each writer wrote, and which were written most.

use super::Style;
use crate::model::{PartCount, WatchSummary, plural, printable};
use std::cmp::Reverse;

/// The text shows this many writers and parts for each watch; JSON has them all.
const MAX_WRITERS: usize = 200;
const MAX_PARTS: usize = 10;
const NOT_NAMED: &str = "changes, writer not known";

/// Each writer of a part with its count, and the changes as one more.
fn writers_of(part: &PartCount) -> impl Iterator<Item = (&str, u64)> {
    let named = part.writers.iter().map(|(writer, hits)| (&**writer, *hits));
    named.chain((part.changes > 0).then_some((NOT_NAMED, part.changes)))
}

fn row(count: u64, name: &str, rest: &str, style: Style) -> String {
    format!("{}  {}  {}\n", style.strong(&format!("{count:>10}")), style.function(name), printable(rest))
}

fn by_writer(parts: &[PartCount], style: Style) -> String {
    let mut writers = Vec::<(&str, u64, Vec<&str>)>::new();
    let mut indexes = rustc_hash::FxHashMap::default();
    for part in parts {
        for (writer, count) in writers_of(part) {
            let index = *indexes.entry(writer).or_insert(writers.len());
            writers.extend((index == writers.len()).then_some((writer, 0, Vec::new())));
            writers[index].1 = writers[index].1.saturating_add(count);
            writers[index].2.push(&part.part);
        }
    }
    writers.sort_by_key(|&(_, count, _)| Reverse(count));
    let describe = |(writer, count, parts): &(&str, u64, Vec<&str>)| match parts[..] {
        [first, _, _, .., last] => {
            row(*count, writer, &format!("{} parts, from {first} to {last}", parts.len()), style)
        }
        _ => row(*count, writer, &parts.join(", "), style),
    };
    let rest = writers.len().saturating_sub(MAX_WRITERS) as u64;
    let rest = (rest > 0).then(|| format!("{:12}and {}\n", "", plural(rest, "more writer")));
    writers.iter().take(MAX_WRITERS).map(describe).chain(rest).collect()
}

fn by_part(parts: &[PartCount], style: Style) -> String {
    let total = |part: &PartCount| part.hits.saturating_add(part.changes);
    let mut busiest: Vec<&PartCount> = parts.iter().collect();
    busiest.sort_by_key(|part| Reverse(total(part)));
    let describe = |part: &&PartCount| {
        let writers: Vec<String> =
            writers_of(part).map(|(writer, count)| format!("{writer} ({count})")).collect();
        row(total(part), &part.part, &writers.join(", "), style)
    };
    let rest = parts.len().saturating_sub(MAX_PARTS) as u64;
    let rest = (rest > 0).then(|| format!("{:12}and {} (--json has them)\n", "", plural(rest, "more part")));
    busiest.iter().take(MAX_PARTS).map(describe).chain(rest).collect()
}

pub fn part_rows(watch: &WatchSummary, style: Style) -> String {
    if watch.parts.is_empty() {
        return String::new();
    }
    let heading = |text: &str| format!("  {}\n", style.faint(text));
    let mut text = heading("by writer:") + &by_writer(&watch.parts, style);
    text += &(heading("by part:") + &by_part(&watch.parts, style));
    if watch.other_parts > 0 {
        text += &format!("{:>10}  in parts beyond the first {}\n", watch.other_parts, watch.parts.len());
    }
    text
}
