//! Draws a watch's timeline as SVG: one chart for each scalar of its value, or else one chart of its hits.
//!
//! The line is a step function with a vertical stroke over each column's range, so that a value which lasted
//! only an instant still shows. Coloured marks show where traps were lost, and changes that no hit explains.

use super::{aside, escaped, seconds, svg};
use crate::model::plural;
use crate::report::log::{ScalarSeries, Scale, ValueRange, ValueTimeline};

/// The left edge, width and top edge of the plot, within a picture that is 900 units wide.
const LEFT: f64 = 150.0;
const WIDTH: f64 = 740.0;
const TOP: f64 = 12.0;
/// A chart with no more points than this gets a dot on each, which shows its value under the mouse.
const MAX_DOTS: usize = 100;
const MAX_LABEL_CHARS: usize = 18;

/// The chart of one scalar.
struct Chart<'a> {
    timeline: &'a ValueTimeline,
    scale: &'a Scale,
    /// The index and the range of each column that has a value.
    points: Vec<(usize, ValueRange)>,
    /// The range over all columns.
    range: ValueRange,
    height: f64,
}

impl<'a> Chart<'a> {
    /// Returns `None` for a series without any value.
    fn new(timeline: &'a ValueTimeline, series: &'a ScalarSeries, height: f64) -> Option<Self> {
        let columns = series.columns.iter().enumerate();
        let points: Vec<_> = columns.filter_map(|(index, range)| Some((index, (*range)?))).collect();
        let range = points.iter().map(|&(_, range)| range).reduce(ValueRange::merge)?;
        Some(Self { timeline, scale: &series.scale, points, range, height })
    }

    fn x(&self, column: usize) -> f64 {
        LEFT + WIDTH * column as f64 / (self.timeline.columns.len().max(2) - 1) as f64
    }

    fn y(&self, value: f64) -> f64 {
        // Null is far from every real address, so it gets the bottom quarter to itself.
        let (least, share) = match self.scale {
            Scale::Addresses(Some(_)) if value == 0.0 => return TOP + self.height,
            Scale::Addresses(Some(lowest)) if self.range.least == 0.0 => (*lowest as f64, 0.75),
            _ => (self.range.least, 1.0),
        };
        // The numbers are halved so that the distance between any two of them is finite.
        let [low, high, value] = [least, self.range.greatest, value].map(|number| number / 2.0);
        TOP + self.height * share * if high > low { (high - value) / (high - low) } else { 0.5 }
    }

    /// The label for a position on the scale.
    fn name_of(&self, value: f64) -> String {
        match self.scale {
            Scale::Words(words) => words.get(value as usize).cloned().unwrap_or_default(),
            // A float holds a user address exactly, and rounds a kernel one.
            Scale::Addresses(_) if value < 2f64.powi(53) => format!("{:#x}", value as u64),
            Scale::Addresses(_) => format!("~{:#x}", value as u64),
            Scale::Numbers if value.to_string().len() <= 13 => value.to_string(),
            Scale::Numbers => format!("{value:.5e}"),
        }
    }

    fn line(&self) -> String {
        let mut path = String::new();
        for &(column, range) in &self.points {
            let (x, last) = (self.x(column), self.y(range.last));
            path += &if path.is_empty() { format!("M{x:.1} {last:.1}") } else { format!("H{x:.1}") };
            path += &format!("V{:.1}V{:.1}V{last:.1}", self.y(range.least), self.y(range.greatest));
        }
        format!("<path class=value d=\"{path}\"/>")
    }

    fn dots(&self) -> String {
        let dot = |&(column, ValueRange { last, .. }): &(usize, ValueRange)| {
            let (x, y, title) = (self.x(column), self.y(last), escaped(&self.name_of(last)));
            format!("<circle cx={x:.1} cy={y:.1} r=3><title>{title}</title></circle>")
        };
        if self.points.len() <= MAX_DOTS { self.points.iter().map(dot).collect() } else { String::new() }
    }

    /// A vertical mark on each column in which traps were lost, or the value changed with no hit.
    fn marks(&self) -> String {
        let mut marks = String::new();
        for (index, column) in self.timeline.columns.iter().enumerate() {
            let (class, title) = match (column.lost, column.changes) {
                (0, 0) => continue,
                (0, changes) => ("change", plural(changes, "unexplained change")),
                (lost, _) => ("lost", format!("{lost} lost")),
            };
            let path = format!("M{:.1} {TOP}v{}", self.x(index), self.height);
            marks += &format!("<path class={class} d=\"{path}\"><title>{title}</title></path>");
        }
        marks
    }

    fn labels(&self) -> String {
        let label = |x: f64, y: f64, anchor: &str, text: &str| {
            format!("<text x={x} y={y:.1} text-anchor={anchor}>{}</text>", escaped(text))
        };
        let mut levels = match self.scale {
            Scale::Words(words) => (0..words.len()).map(|index| index as f64).collect(),
            Scale::Addresses(Some(lowest)) => vec![self.range.least, *lowest as f64, self.range.greatest],
            _ => vec![self.range.least, self.range.greatest],
        };
        levels.dedup();
        let mut labels = String::new();
        for level in levels {
            let mut name = self.name_of(level);
            if name.chars().count() > MAX_LABEL_CHARS + 1 {
                name = name.chars().take(MAX_LABEL_CHARS).chain(['…']).collect();
            }
            labels += &label(LEFT - 8.0, self.y(level) + 4.0, "end", &name);
        }
        let below = TOP + self.height + 20.0;
        labels += &label(LEFT, below, "start", &seconds(self.timeline.start_ns));
        labels + &label(LEFT + WIDTH, below, "end", &seconds(self.timeline.end_ns))
    }

    fn svg(&self, title: &str) -> String {
        let (height, parts) = (self.height, [self.marks(), self.line(), self.dots(), self.labels()].concat());
        let frame = format!("<rect x={LEFT} y={TOP} width={WIDTH} height={height} />");
        svg(height + TOP + 28.0, title, &(frame + &parts))
    }
}

/// A series with a bar for each column's count of hits, for a watch that has no values to draw.
fn hit_counts(timeline: &ValueTimeline) -> ScalarSeries {
    let bar = |hits: u64| Some(ValueRange { least: 0.0, greatest: hits as f64, last: 0.0 });
    let columns = timeline.columns.iter().map(|column| bar(column.hits)).collect();
    ScalarSeries { path: String::new(), scale: Scale::Numbers, columns, unplotted: 0 }
}

fn varies(series: &ScalarSeries) -> bool {
    let range = series.columns.iter().flatten().copied().reduce(ValueRange::merge);
    series.unplotted > 0 || range.is_some_and(|range| range.least < range.greatest)
}

/// All the charts of a watch. Scalars that kept one value are left out, unless all of them did.
pub fn charts(timeline: &ValueTimeline) -> String {
    if timeline.columns.is_empty() {
        return String::new();
    }
    let mut plotted: Vec<&ScalarSeries> = timeline.series.iter().collect();
    let (steady, hits) = (plotted.iter().filter(|series| !varies(series)).count(), hit_counts(timeline));
    let title = if plotted.is_empty() { "Hits over time" } else { "Value over time" };
    let mut html = format!("<h3>{title}</h3>");
    if plotted.is_empty() {
        plotted.push(&hits);
    } else if (1..plotted.len()).contains(&steady) {
        plotted.retain(|series| varies(series));
        html += &aside("Not shown:", steady as u64, "part", " that kept one value");
    }
    for series in &plotted {
        let is_tall = plotted.len() == 1 || matches!(&series.scale, Scale::Words(words) if words.len() > 5);
        if !series.path.is_empty() {
            html += &format!("<h4><code>{}</code></h4>", escaped(&series.path));
        }
        let height = if is_tall { 190.0 } else { 80.0 };
        html.extend(Chart::new(timeline, series, height).map(|chart| chart.svg(title)));
        html += &aside("Not on this scale:", series.unplotted, "value", "");
    }
    let has_marks = timeline.columns.iter().any(|column| column.lost > 0 || column.changes > 0);
    let key = "<p class=faint>Red marks where traps were lost, and amber a change that no hit explains.</p>";
    if has_marks { html + key } else { html }
}
