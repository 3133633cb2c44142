//! One self-contained page for a log. It has no script, and its size does not grow with the log's.

use super::log::{History, Log, Moment};
use super::text::{function_of, location_of};
use crate::model::{Frame, Site, Stack, plural, printable};

const MAX_SITES: usize = 100;
const STYLE: &str = include_str!("page.css");
/// The plot's area within a picture of 900 by 240.
const LEFT: f64 = 110.0;
const WIDTH: f64 = 770.0;
const TOP: f64 = 16.0;
const HEIGHT: f64 = 190.0;

fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn seconds(time_ns: u64) -> String {
    format!("{:.6} s", time_ns as f64 / 1e9)
}

fn innermost(stack: &Stack) -> String {
    let frame =
        stack.frames.first().map(|frame| (escaped(&function_of(frame)), escaped(&location_of(frame))));
    frame.map_or("(no stack)".into(), |(function, location)| {
        format!("<b>{function}</b> <span class=faint>{location}</span>")
    })
}

/// The value over time; or, where values are no numbers, the hits.
fn chart(history: &History) -> String {
    let columns = &history.columns;
    let has_values = columns.iter().any(|column| column.values.is_some());
    let points = columns.iter().enumerate().filter_map(|(index, column)| {
        let hits = column.hits as f64;
        Some((index, if has_values { column.values? } else { (0.0, hits, 0.0) }))
    });
    let (low, high) = points
        .clone()
        .fold((f64::MAX, f64::MIN), |(low, high), (_, values)| (low.min(values.0), high.max(values.1)));
    let x = |index: usize| LEFT + WIDTH * index as f64 / (columns.len().max(2) - 1) as f64;
    let y = |value: f64| {
        TOP + HEIGHT * if high > low { (high / 2.0 - value / 2.0) / (high / 2.0 - low / 2.0) } else { 0.5 }
    };
    let mut path = String::new();
    for (index, (least, greatest, last)) in points.clone() {
        path += &if path.is_empty() {
            format!("M{:.1} {:.1}", x(index), y(least))
        } else {
            format!("H{:.1}", x(index))
        };
        path += &format!("V{:.1}V{:.1}V{:.1}", y(least), y(greatest), y(last));
    }
    let dots = points.filter(|_| has_values && history.totals.hits <= 200);
    let dots: String = dots
        .map(|(index, (.., last))| {
            format!("<circle cx={:.1} cy={:.1} r=3><title>{last}</title></circle>", x(index), y(last))
        })
        .collect();
    let marks: String = columns
        .iter()
        .enumerate()
        .filter(|(_, column)| column.lost > 0 || column.changes > 0)
        .map(|(index, column)| {
            let (class, title) = if column.lost > 0 {
                ("lost", format!("{} lost", column.lost))
            } else {
                ("change", "unexplained change".into())
            };
            format!("<path class={class} d=\"M{:.1} {TOP}v{HEIGHT}\"><title>{title}</title></path>", x(index))
        })
        .collect();
    let number = |value: f64| {
        if value.abs() < 1e13 && value.fract() == 0.0 { format!("{value}") } else { format!("{value:.5e}") }
    };
    let label = |x: f64, y: f64, anchor: &str, text: String| {
        format!("<text x={x} y={y:.1} text-anchor={anchor}>{text}</text>")
    };
    let end_ns = history.start_ns.saturating_add(history.column_ns.saturating_mul(columns.len() as u64 - 1));
    let labels = [
        label(LEFT - 10.0, y(high) + 4.0, "end", number(high)),
        label(LEFT - 10.0, y(low) + 4.0, "end", number(low)),
        label(LEFT, TOP + HEIGHT + 24.0, "start", seconds(history.start_ns)),
        label(LEFT + WIDTH, TOP + HEIGHT + 24.0, "end", seconds(end_ns)),
    ];
    let title = if has_values { "Value over time" } else { "Hits over time" };
    let legend = if marks.is_empty() {
        ""
    } else {
        "<p class=faint>Red marks where traps were lost, and amber a change that no hit explains.</p>"
    };
    format!(
        "<h3>{title}</h3><svg viewBox=\"0 0 900 240\" role=img aria-label=\"{title}\"><rect x={LEFT} y={TOP} width={WIDTH} height={HEIGHT} />\
         {marks}<path class=value d=\"{path}\"/>{dots}{}</svg>{legend}",
        labels.concat()
    )
}

fn site(site: &Site, all: u64, open: bool) -> String {
    let frame = |frame: &Frame| {
        let place = frame
            .file
            .as_ref()
            .map(|file| format!("{file}:{}", frame.line.unwrap_or(0)))
            .or(frame.module.clone());
        let inlined = if frame.inlined { " (inlined)" } else { "" };
        format!(
            "<li>{} <span class=faint>{}{inlined}</span>",
            escaped(&function_of(frame)),
            escaped(&place.unwrap_or_default())
        )
    };
    format!(
        "<details{}><summary><span class=count>{}</span> <meter max={all} value={}></meter> {}</summary><ol>{}</ol></details>",
        if open { " open" } else { "" },
        site.count,
        site.count,
        innermost(&site.stack),
        site.stack.frames.iter().map(frame).collect::<String>()
    )
}

fn row(moment: &Moment) -> String {
    let who = moment
        .stack
        .as_deref()
        .map_or("<span class=warning>no hit explains this change</span>".into(), innermost);
    let [thread, old, new] = [&moment.thread, &moment.old, &moment.new].map(|text| escaped(text));
    format!("<tr><td>{}<td>{thread}<td>{old}<td>{new}<td>{who}", seconds(moment.time_ns))
}

fn section(history: &History) -> String {
    let totals = &history.totals;
    let mut html =
        format!("<section><h2>Watch {}: <code>{}</code></h2>", totals.watch, escaped(&totals.spec));
    html += &format!(
        "<p>{}, {} filtered out, {} lost</p>",
        plural(totals.hits, "hit"),
        totals.filtered,
        totals.lost
    );
    html.extend((!history.columns.is_empty()).then(|| chart(history)));
    html.extend((!totals.sites.is_empty()).then_some("<h3>Who accessed it</h3>"));
    html.extend(
        totals
            .sites
            .iter()
            .take(MAX_SITES)
            .enumerate()
            .map(|(index, each)| site(each, totals.hits, index < 3)),
    );
    html.extend(
        (totals.sites.len() > MAX_SITES)
            .then(|| format!("<p class=faint>and {} more places</p>", totals.sites.len() - MAX_SITES)),
    );
    if !history.first.is_empty() {
        html += "<h3>Events</h3><div class=scroll><table><tr><th>Time<th>Thread<th>Old<th>New<th>Where";
        html.extend(history.first.iter().map(row));
        html.extend(
            (history.omitted > 0)
                .then(|| format!("<tr><td colspan=5 class=faint>{} more are in the log", history.omitted)),
        );
        html.extend(history.last.iter().map(row));
        html += "</table></div>";
    }
    html + "</section>"
}

pub fn page(log: &Log, name: &str) -> String {
    let (summary, name) = (&log.summary, escaped(name));
    let verdict = match summary.complete {
        true => "<span class=good>Nothing was lost.</span>".into(),
        false => format!(
            "<span class=warning>Incomplete: {} lost, {}.</span>",
            plural(summary.lost, "trap"),
            plural(summary.changes, "unexplained change")
        ),
    };
    let caveats = log
        .warnings
        .iter()
        .map(|warning| warning.message())
        .chain(summary.blind_spots.iter().map(String::as_str));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <title>tripline: {name}</title><style>{STYLE}</style><h1>tripline: {name}</h1><p>{}. {verdict}</p><ul>{}</ul>{}</html>\n",
        plural(summary.hits, "hit"),
        caveats.map(|caveat| format!("<li class=warning>{}", escaped(caveat))).collect::<String>(),
        log.histories.values().map(section).collect::<String>()
    )
}
