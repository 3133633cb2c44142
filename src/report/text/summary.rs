//! The closing summary, and its live form: who accessed each watch, how often, and what was missed.

use super::Style;
use super::folding::Folding;
use super::parts::part_rows;
use super::stack::{render_stack, stack_in_short};
use crate::model::{Site, Summary, WatchSummary, plural, printable};
use crate::report::coverage::{
    SharedGap, count_gaps, count_gaps_of, distinct_gaps, is_loss_known, other_blind_spots, why_incomplete,
};
use crate::report::stacks::{Accessor, by_accessor, places_past_limit};

/// The text shows this many stacks for each watch; JSON has them all.
const MAX_SITES: usize = 20;
const MAX_OTHER_ACCESSORS: usize = 200;

fn watch_heading(watch: &WatchSummary, gaps: &[SharedGap], counted_only: bool, style: Style) -> String {
    let mut counts = vec![plural(watch.hits, if counted_only { "trap" } else { "hit" })];
    counts.extend((watch.filtered > 0).then(|| format!("{} filtered out", watch.filtered)));
    counts.extend((watch.lost > 0).then(|| format!("{} lost", watch.lost)));
    counts.extend(count_gaps_of(watch.watch, gaps));
    format!("watch {}: {}  {}\n", watch.watch, style.strong(&watch.spec), counts.join(", "))
}

/// Such as "net +3, in 2 threads". What says nothing is left out.
fn effect(site: &Site) -> Option<String> {
    let delta = site.delta.filter(|&delta| delta != 0).map(|delta| format!("net {delta:+}"));
    let threads = site.threads.filter(|&threads| threads > 1).map(|threads| format!("in {threads} threads"));
    delta.into_iter().chain(threads).reduce(|a, b| a + ", " + &b)
}

fn short_row(site: &Site, folding: &Folding, style: Style) -> String {
    let number = folding.number_of(&site.stack).map(|number| format!("stack {number}: ")).unwrap_or_default();
    let (count, effect) =
        (style.strong(&format!("{:>10}", site.count)), effect(site).map(|it| format!("  ({it})")));
    format!(
        "{count}  {number}{}{}\n",
        style.function(&stack_in_short(&site.stack, 4)),
        effect.unwrap_or_default()
    )
}

/// The end of a terminal is what is seen, so the writers that are likeliest to be at fault come there once more.
fn rarest_rows(summary: &Summary, folding: &Folding, style: Style) -> String {
    const RAREST: usize = 5;
    let watches = summary.watches.iter().filter(|watch| !watch.is_silent);
    let mut accessors: Vec<_> = watches
        .flat_map(|it| by_accessor(&it.sites).into_iter().map(|accessor| (accessor, it.watch)))
        .collect();
    let (busiest, stacks) = accessors
        .iter()
        .fold((0, 0), |(most, stacks), (it, _)| (it.count.max(most), stacks + it.sites.len()));
    accessors.retain(|(accessor, _)| accessor.count <= busiest / 10 && stacks > 3);
    accessors.sort_by_key(|(accessor, _)| accessor.count);
    let row = |(accessor, watch): &(Accessor, u32)| {
        let site = Site { count: accessor.count, threads: None, delta: None, ..accessor.sites[0].clone() };
        format!("{}  (watch {watch})\n", short_row(&site, folding, style).trim_end())
    };
    let rows: String = accessors.iter().take(RAREST).map(row).collect();
    if rows.is_empty() { rows } else { format!("{}\n{rows}\n", style.strong("rarest:")) }
}

fn site_rows(watch: &WatchSummary, folding: Option<&Folding>, style: Style) -> String {
    let mut text = String::new();
    let (busiest, others) = watch.sites.split_at(watch.sites.len().min(MAX_SITES));
    for site @ Site { count, stack, .. } in busiest {
        if let Some(folding) = folding.filter(|folding| folding.number_of(stack).is_some()) {
            text += &short_row(site, folding, style);
            continue;
        }
        let frames = render_stack(stack, &" ".repeat(12), style);
        text += &format!(
            "{}  {}",
            style.strong(&format!("{count:>10}")),
            frames.get(12..).unwrap_or("(no stack)\n")
        );
        text.extend(
            effect(site).filter(|_| watch.hits > 1).map(|it| format!("{:12}{}\n", "", style.value(&it))),
        );
    }
    let accessors = by_accessor(others);
    let (listed, unlisted) = accessors.split_at(accessors.len().min(MAX_OTHER_ACCESSORS));
    if !listed.is_empty() {
        let stacks = plural(others.len() as u64, "more stack");
        text += &format!(
            "{:12}{}\n",
            "",
            style.faint(&format!("{stacks}, by innermost frame (--json has them whole):"))
        );
    }
    for accessor in listed {
        let (count, function) =
            (style.strong(&format!("{:>10}", accessor.count)), style.function(&accessor.function));
        text += format!("{count}  {function}  {}", printable(&accessor.location)).trim_end();
        text.push('\n');
    }
    let rest =
        unlisted.iter().fold(watch.without_stack(), |rest, accessor| rest.saturating_add(accessor.count));
    text.extend((rest > 0).then(|| format!("{rest:>10}  from other places\n")));
    text.extend(places_past_limit(watch).map(|places| format!("{:>10}  {places}\n", watch.other_sites)));
    text
}

pub fn totals_line(summary: &Summary, style: Style) -> String {
    let places = summary.watches.iter().map(|watch| watch.sites.len() as u64).sum();
    let more_than = if summary.watches.iter().any(|watch| watch.other_sites > 0) { "more than " } else { "" };
    let mut totals = vec![match summary.hits {
        traps if summary.counted_only => plural(traps, "trap"),
        0 => "0 hits".into(),
        hits => format!("{} from {more_than}{}", plural(hits, "hit"), plural(places, "place")),
    }];
    totals.extend(match summary.lost {
        0 => is_loss_known(summary).then(|| "none lost".into()),
        lost => Some(style.bad(&format!("{} lost", plural(lost, "trap")))),
    });
    totals.extend(
        (summary.changes > 0).then(|| style.doubtful(&plural(summary.changes, "unexplained change"))),
    );
    totals.extend(count_gaps(&distinct_gaps(&summary.gaps)).map(|count| style.bad(&count)));
    totals.extend(summary.threads.map(|threads| format!("{} covered", plural(threads, "thread"))));
    totals.extend(summary.cpus.map(|cpus| format!("{} covered", plural(cpus, "CPU"))));
    totals.join(", ") + "\n"
}

pub fn render(summary: &Summary, with_sites: bool, folding: Option<&Folding>, style: Style) -> String {
    let gaps = distinct_gaps(&summary.gaps);
    let is_plain = (!with_sites || summary.hits == 0)
        && summary.watches.len() == 1
        && summary.watches[0].filtered == 0
        && summary.watches[0].parts.len() <= 1;
    let mut text = "\n".to_owned();
    for watch in summary.watches.iter().filter(|_| !is_plain) {
        text += &watch_heading(watch, &gaps, summary.counted_only, style);
        text.extend(
            (with_sites && !summary.counted_only && !watch.is_silent)
                .then(|| site_rows(watch, folding, style)),
        );
        text += &part_rows(watch, style);
        text.push('\n');
    }
    text.extend(folding.map(|folding| rarest_rows(summary, folding, style)));
    text += &totals_line(summary, style);
    let line = |label: String, sentence: &str| format!("{label} {}\n", printable(sentence));
    text.extend(other_blind_spots(summary).map(|sentence| line(style.doubtful("blind spot:"), sentence)));
    text.extend(gaps.iter().map(|gap| line(style.bad("gap:"), &gap.sentence())));
    text.extend(why_incomplete(summary).map(|why| line(style.bad("incomplete:"), &why)));
    text
}

/// `earlier` is an older summary and its age in seconds, from which rates are worked out.
pub fn live_table(summary: &Summary, earlier: Option<(&Summary, f64)>, rows: usize) -> Vec<String> {
    let mut sites: Vec<_> =
        summary.watches.iter().flat_map(|watch| watch.sites.iter().map(move |site| (watch, site))).collect();
    sites.sort_by_key(|(_, site)| std::cmp::Reverse(site.count));
    let row = |(watch, site): (&WatchSummary, &Site)| {
        let rate = earlier.map_or(0.0, |(earlier, age)| {
            let before =
                earlier.watches.iter().filter(|old| old.watch == watch.watch).flat_map(|old| &old.sites);
            (site.count
                - before.filter(|old| old.stack.id == site.stack.id).map(|old| old.count).sum::<u64>())
                as f64
                / age
        });
        let callers: Vec<String> = site.stack.frames.iter().take(4).map(crate::model::Frame::name).collect();
        let at = site.stack.frames.first().map(crate::model::Frame::location).unwrap_or_default();
        printable(&format!("{:>10} {rate:>9.0}  {}  {at}  {}", site.count, watch.spec, callers.join(" < ")))
            .into_owned()
    };
    let mut header = format!(
        "{:>10} {:>9}  {} so far, {} lost",
        "hits",
        "per sec",
        plural(summary.hits, "hit"),
        summary.lost
    );
    header.extend(count_gaps(&distinct_gaps(&summary.gaps)).map(|count| format!(", {count}")));
    std::iter::once(header).chain(sites.into_iter().map(row)).take(rows).collect()
}
