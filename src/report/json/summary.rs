//! The summary, which is written as a stream: with all its stacks it can take hundreds of megabytes.

use super::{RunSoFar, frame_json, gap_json, text_of};
use crate::model::{Frame, PartCount, Site, Summary, WatchSummary};
use rustc_hash::FxHashMap;
use serde_json::{Value as Json, json};
use std::io::{self, Write};

/// The text of each frame, by its address in memory, since stacks share their frames.
type FrameTexts = FxHashMap<*const Frame, String>;

/// Writes the members of `object`, and leaves it open for more.
fn begin_object(object: &Json, out: &mut impl Write) -> io::Result<()> {
    let text = object.to_string();
    out.write_all(&text.as_bytes()[..text.len() - 1])
}

fn write_list<W: Write, T>(
    name: &str,
    items: impl IntoIterator<Item = T>,
    out: &mut W,
    mut write_item: impl FnMut(T, &mut W) -> io::Result<()>,
) -> io::Result<()> {
    write!(out, ",\"{name}\":[")?;
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            out.write_all(b",")?;
        }
        write_item(item, out)?;
    }
    out.write_all(b"]")
}

fn write_site(site: &Site, texts: &mut FrameTexts, out: &mut impl Write) -> io::Result<()> {
    let counts = match site.threads {
        Some(threads) => json!({"count": site.count, "threads": threads, "delta": site.delta}),
        // An older log comes through a report as it was.
        None => json!({"count": site.count}),
    };
    begin_object(&counts, out)?;
    write_list("stack", site.stack.frames.iter(), out, |frame, out| {
        out.write_all(texts.entry(frame).or_insert_with(|| text_of(&frame_json(frame))).as_bytes())
    })?;
    out.write_all(b"}")
}

fn part_json(PartCount { part, offset, len, hits, changes, writers }: &PartCount) -> Json {
    let writers: Json =
        writers.iter().map(|(writer, hits)| json!({"writer": &**writer, "hits": hits})).collect();
    json!({"part": &**part, "offset": offset, "len": len, "hits": hits, "changes": changes, "writers": writers})
}

fn write_watch(watch: &WatchSummary, texts: &mut FrameTexts, out: &mut impl Write) -> io::Result<()> {
    let dismissed: Json = watch.dismissed.iter().filter(|(_, count)| *count > 0).cloned().collect();
    let totals = json!({
        "watch": watch.watch, "spec": watch.spec, "hits": watch.hits, "filtered": watch.filtered,
        "lost": watch.lost, "dismissed": dismissed,
    });
    begin_object(&totals, out)?;
    write_list("sites", &watch.sites, out, |site, out| write_site(site, texts, out))?;
    if !watch.parts.is_empty() {
        write_list("parts", &watch.parts, out, |part, out| write!(out, "{}", part_json(part)))?;
        write!(out, ",\"other_parts\":{}", watch.other_parts)?;
    }
    write!(out, ",\"other_sites\":{}}}", watch.other_sites)
}

pub fn heartbeat_json(time: String, time_ns: u64, totals: &Summary) -> Json {
    let watch = |it: &WatchSummary| {
        let WatchSummary { watch, spec, hits, filtered, lost, .. } = it;
        json!({"watch": watch, "spec": spec, "hits": hits, "filtered": filtered, "lost": lost})
    };
    json!({
        "type": "heartbeat", "time": time, "time_ns": time_ns, "hits": totals.hits, "lost": totals.lost,
        "complete": totals.complete, "changes": totals.changes, "threads": totals.threads,
        "gaps": totals.gaps.iter().map(gap_json).collect::<Json>(),
        "watches": totals.watches.iter().map(watch).collect::<Json>(),
    })
}

/// Writes the record without the end of its line.
pub fn write_summary(summary: &Summary, run: Option<RunSoFar>, out: &mut impl Write) -> io::Result<()> {
    let totals = json!({
        "type": "summary", "hits": summary.hits, "lost": summary.lost, "complete": summary.complete,
        "changes": summary.changes, "threads": summary.threads,
        "gaps": summary.gaps.iter().map(gap_json).collect::<Json>(), "blind_spots": summary.blind_spots,
    });
    begin_object(&totals, out)?;
    // An older log comes through a report as it was.
    if run.is_some() || summary.overhead.is_some() {
        write!(out, ",\"overhead\":{}", text_of(&summary.overhead))?;
    }
    if let Some(RunSoFar { start_time, records }) = run {
        write!(out, ",\"start_time\":{}", text_of(&start_time))?;
        write!(out, ",\"records\":{},\"hit_records\":{}", records.all, records.hits)?;
    }
    let mut texts = FrameTexts::default();
    write_list("watches", &summary.watches, out, |watch, out| write_watch(watch, &mut texts, out))?;
    out.write_all(b"}")
}
