//! One self-contained page for a log. It has no script, and its size does not grow with the log's.

mod chain;
mod chart;
mod offsets;

use super::coverage::{SharedGap, count_gaps, distinct_gaps, other_blind_spots, why_incomplete};
use super::log::{Happening, History, Log, Moment};
use super::stacks::{Accessor, by_accessor, places_past_limit};
use crate::model::{Frame, Site, Stack, Summary, WatchSummary, plural, printable};

const MAX_ACCESSORS: usize = 200;
const MAX_STACKS_EACH: usize = 5;
const MAX_FRAMES: usize = 64;
const MAX_GAPS: usize = 200;
/// This many accessors start unfolded.
const UNFOLDED: usize = 3;
const STYLE: &str = include_str!("style.css");

fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn seconds(time_ns: u64) -> String {
    format!("{:.6} s", time_ns as f64 / 1e9)
}

fn code_place(function: &str, location: &str) -> String {
    format!("<b>{}</b> <span class=faint>{}</span>", escaped(function), escaped(location))
}

/// Says what a limit has left out, if anything.
fn omitted(tag: &str, all: usize, limit: usize, noun: &str) -> String {
    match all.saturating_sub(limit) {
        0 => String::new(),
        count => format!("<{tag} class=faint>and {} in the log</{tag}>", plural(count as u64, noun)),
    }
}

fn frame_item(frame: &Frame) -> String {
    let place = match (&frame.file, frame.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        _ => frame.location(),
    };
    let inlined = if frame.inlined { " (inlined)" } else { "" };
    format!("<li>{} <span class=faint>{}{inlined}</span>", escaped(&frame.name()), escaped(&place))
}

fn frame_list(stack: &Stack) -> String {
    let items: String = stack.frames.iter().take(MAX_FRAMES).map(frame_item).collect();
    format!("<ol>{items}{}</ol>", omitted("li", stack.frames.len(), MAX_FRAMES, "more frame"))
}

fn stack_list(site: &Site) -> String {
    format!("<div class=stack><span class=count>{}</span>{}</div>", site.count, frame_list(&site.stack))
}

fn accessor_block(accessor: &Accessor, all_hits: u64, is_open: bool) -> String {
    let Accessor { function, location, count, sites } = accessor;
    let stacks: String = sites.iter().take(MAX_STACKS_EACH).map(|site| stack_list(site)).collect();
    format!(
        "<details{}><summary><span class=count>{count}</span> <meter max={all_hits} value={count}></meter> \
         {}</summary>{stacks}{}</details>",
        if is_open { " open" } else { "" },
        code_place(function, location),
        omitted("p", sites.len(), MAX_STACKS_EACH, "more stack"),
    )
}

fn accessors(totals: &WatchSummary) -> String {
    let all = by_accessor(&totals.sites);
    if all.is_empty() {
        return String::new();
    }
    let mut html = "<h3>Who accessed it</h3>".to_owned();
    for (index, accessor) in all.iter().take(MAX_ACCESSORS).enumerate() {
        html += &accessor_block(accessor, totals.hits, index < UNFOLDED);
    }
    html += &omitted("p", all.len(), MAX_ACCESSORS, "more place");
    if let Some(places) = places_past_limit(totals) {
        html += &format!("<p class=faint>And {} {places}.</p>", plural(totals.other_sites, "hit"));
    }
    if totals.without_stack() > 0 {
        html +=
            &format!("<p class=faint>Not counted by stack: {}.</p>", plural(totals.without_stack(), "hit"));
    }
    html
}

fn row(moment: &Moment) -> String {
    let time = moment.time_ns.map(seconds).unwrap_or_default();
    let (thread, who) = match &moment.what {
        Happening::Remark(text) => {
            return format!("<tr><td>{time}<td colspan=4 class=warning>{}", escaped(text));
        }
        Happening::Change => ("", "<span class=warning>no hit explains this change</span>".into()),
        Happening::Hit { thread, stack, note } => {
            let frame = stack.frames.first();
            let mut who =
                frame.map_or("(no stack)".into(), |frame| code_place(&frame.name(), &frame.location()));
            who.extend(note.as_ref().map(|note| format!("<br><span class=warning>{}</span>", escaped(note))));
            (thread.as_str(), who)
        }
    };
    let [thread, old, new] = [thread, &moment.old, &moment.new].map(escaped);
    let part =
        if moment.part.is_empty() { String::new() } else { format!("<b>{}</b>: ", escaped(&moment.part)) };
    format!("<tr><td>{time}<td>{thread}<td>{part}{old}<td>{new}<td>{who}")
}

fn events(history: &History) -> String {
    let (mut rows, mut next) = (String::new(), 0);
    for moment in history.moments() {
        if moment.ordinal > next {
            rows += &format!("<tr><td colspan=5 class=faint>{} more in the log", moment.ordinal - next);
        }
        rows += &row(moment);
        next = moment.ordinal + 1;
    }
    if rows.is_empty() {
        return rows;
    }
    let head = "<tr><th>Time<th>Thread<th>Old<th>New<th>Where";
    format!("<h3>Events</h3><div class=scroll><table>{head}{rows}</table></div>")
}

fn section(history: &History) -> String {
    let totals = &history.totals;
    let mut counts =
        format!("{}, {} filtered out, {} lost", plural(totals.hits, "hit"), totals.filtered, totals.lost);
    let gaps = count_gaps(&distinct_gaps(&history.gaps));
    counts.extend(gaps.map(|count| format!(", <b class=bad>{count}</b>")));
    format!(
        "<section><h2>Watch {}: <code>{}</code> <small class=faint>{}</small></h2><p>{counts}</p>\
         {}{}{}{}</section>",
        totals.watch,
        escaped(&totals.spec),
        escaped(&history.description),
        offsets::picture(&history.offsets),
        chart::charts(&history.timeline),
        accessors(totals),
        events(history),
    )
}

fn gap_item(gap: &SharedGap) -> String {
    format!("<li><b>Gap</b> <span class=faint>({})</span> {}", escaped(gap.kind), escaped(&gap.sentence()))
}

fn verdict(summary: &Summary) -> String {
    let hits = plural(summary.hits, "hit");
    let Some(why) = why_incomplete(summary) else {
        return format!("<p>{hits}. <span class=good>Nothing was lost.</span></p>");
    };
    let gaps = distinct_gaps(&summary.gaps);
    let items: String = gaps.iter().take(MAX_GAPS).map(gap_item).collect();
    let rest = omitted("li", gaps.len(), MAX_GAPS, "more gap");
    let list = if gaps.is_empty() { String::new() } else { format!("<ul>{items}{rest}</ul>") };
    format!("<p>{hits}.</p><div class=incomplete><b class=bad>Incomplete: {why}.</b>{list}</div>")
}

pub fn page(log: &Log, name: &str) -> String {
    let (summary, name) = (&log.summary, escaped(name));
    let warnings = log.warnings.iter().map(|warning| warning.message());
    let caveats = warnings.chain(other_blind_spots(summary));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\
         <meta name=viewport content=\"width=device-width\">\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <title>tripline: {name}</title><style>{STYLE}</style>\
         <h1>tripline: {name}</h1>{}<ul>{}</ul>{}{}</html>\n",
        if log.has_only_chains() { String::new() } else { verdict(summary) },
        caveats.map(|caveat| format!("<li class=warning>{}", escaped(caveat))).collect::<String>(),
        chain::section(&log.chains),
        log.histories.values().map(section).collect::<String>()
    )
}
