//! A watch's timeline as SVG: one chart for each scalar of its value, or else one of its hits.

use super::{escaped, seconds};
use crate::model::plural;
use crate::report::log::{Extent, Scale, Series, Timeline};

/// The plot's area within a picture that is 900 wide.
const LEFT: f64 = 150.0;
const WIDTH: f64 = 740.0;
const TOP: f64 = 12.0;
/// With no more values than this, each gets a dot.
const MAX_DOTS: usize = 100;
const MAX_LABEL_CHARS: usize = 18;

struct Chart<'a> {
    timeline: &'a Timeline,
    scale: &'a Scale,
    points: Vec<(usize, Extent)>,
    range: Extent,
    height: f64,
}

impl<'a> Chart<'a> {
    fn new(timeline: &'a Timeline, series: &'a Series, height: f64) -> Option<Self> {
        let columns = series.columns.iter().enumerate();
        let points: Vec<_> = columns.filter_map(|(index, extent)| Some((index, (*extent)?))).collect();
        let range = points.iter().map(|&(_, extent)| extent).reduce(Extent::then)?;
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
        // Halved, the distance between any two floats is finite.
        let [low, high, value] = [least, self.range.greatest, value].map(|number| number / 2.0);
        TOP + self.height * share * if high > low { (high - value) / (high - low) } else { 0.5 }
    }

    fn name_of(&self, value: f64) -> String {
        match self.scale {
            Scale::Words(words) => words.get(value as usize).cloned().unwrap_or_default(),
            // A float holds a user address exactly, and rounds a kernel one.
            Scale::Addresses(_) => {
                format!("{}{:#x}", if value < 2f64.powi(53) { "" } else { "~" }, value as u64)
            }
            Scale::Numbers if value.to_string().len() <= 13 => value.to_string(),
            Scale::Numbers => format!("{value:.5e}"),
        }
    }

    fn line(&self) -> String {
        let mut path = String::new();
        for &(column, extent) in &self.points {
            let [least, greatest, last] =
                [extent.least, extent.greatest, extent.last].map(|value| self.y(value));
            let x = self.x(column);
            path += &if path.is_empty() { format!("M{x:.1} {last:.1}") } else { format!("H{x:.1}") };
            path += &format!("V{least:.1}V{greatest:.1}V{last:.1}");
        }
        format!("<path class=value d=\"{path}\"/>")
    }

    fn dots(&self) -> String {
        let dot = |&(column, Extent { last, .. }): &(usize, Extent)| {
            let (x, y, title) = (self.x(column), self.y(last), escaped(&self.name_of(last)));
            format!("<circle cx={x:.1} cy={y:.1} r=3><title>{title}</title></circle>")
        };
        self.points.iter().filter(|_| self.points.len() <= MAX_DOTS).map(dot).collect()
    }

    /// Where traps were lost, and where the value changed with no hit.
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
        format!(
            "<svg viewBox=\"0 0 900 {}\" role=img aria-label=\"{title}\">\
             <rect x={LEFT} y={TOP} width={WIDTH} height={height} />{parts}</svg>",
            height + TOP + 28.0
        )
    }
}

fn hit_counts(timeline: &Timeline) -> Series {
    let columns = timeline
        .columns
        .iter()
        .map(|column| Some(Extent { least: 0.0, greatest: column.hits as f64, last: 0.0 }));
    Series { path: String::new(), scale: Scale::Numbers, columns: columns.collect(), unplotted: 0 }
}

fn varies(series: &Series) -> bool {
    let range = series.columns.iter().flatten().copied().reduce(Extent::then);
    series.unplotted > 0 || range.is_some_and(|range| range.least < range.greatest)
}

pub fn charts(timeline: &Timeline) -> String {
    if timeline.columns.is_empty() {
        return String::new();
    }
    let mut plotted: Vec<&Series> = timeline.series.iter().collect();
    let (steady, hits) = (plotted.iter().filter(|series| !varies(series)).count(), hit_counts(timeline));
    let title = if plotted.is_empty() { "Hits over time" } else { "Value over time" };
    let mut html = format!("<h3>{title}</h3>");
    if plotted.is_empty() {
        plotted.push(&hits);
    } else if (1..plotted.len()).contains(&steady) {
        plotted.retain(|series| varies(series));
        html +=
            &format!("<p class=faint>Not shown: {} that kept one value.</p>", plural(steady as u64, "part"));
    }
    for series in &plotted {
        let is_tall = plotted.len() == 1 || matches!(&series.scale, Scale::Words(words) if words.len() > 5);
        if !series.path.is_empty() {
            html += &format!("<h4><code>{}</code></h4>", escaped(&series.path));
        }
        html.extend(
            Chart::new(timeline, series, if is_tall { 190.0 } else { 80.0 }).map(|chart| chart.svg(title)),
        );
        if series.unplotted > 0 {
            html += &format!("<p class=faint>Not on this scale: {}.</p>", plural(series.unplotted, "value"));
        }
    }
    if timeline.columns.iter().any(|column| column.lost > 0 || column.changes > 0) {
        html +=
            "<p class=faint>Red marks where traps were lost, and amber a change that no hit explains.</p>";
    }
    html
}
