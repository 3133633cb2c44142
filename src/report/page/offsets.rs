//! A large place from its first byte to its last, as SVG: one strip for each writer, dark where it wrote.

use super::escaped;
use crate::model::plural;
use crate::report::log::{BUCKETS, Offsets, Row};

/// The strips' area within a picture that is 900 wide.
const LEFT: usize = 150;
const BUCKET_WIDTH: usize = 4;
const ROW_HEIGHT: usize = 38;

fn strip(index: usize, row: &Row, len: u64) -> String {
    let (top, busiest) = (index * ROW_HEIGHT + 18, row.buckets.iter().copied().max().unwrap_or(1));
    let (class, noun, name) = match &row.writer {
        Some(writer) => ("written", "hit", escaped(writer)),
        None => ("changed", "change", "not named".into()),
    };
    let (first, end) = row.reach;
    let mut svg = format!(
        "<text x={LEFT} y={}>{name}, offsets {first} to {}</text><text x={} y={} text-anchor=end>{}</text>\
         <rect x={LEFT} y={top} width={} height=14 />",
        top - 4,
        end - 1,
        LEFT - 8,
        top + 11,
        plural(row.writes, noun),
        BUCKETS * BUCKET_WIDTH,
    );
    let mut bucket = 0;
    for run in row.buckets.chunk_by(|a, b| a == b) {
        let [from, to] =
            [bucket, bucket + run.len()].map(|at| u128::from(len) * at as u128 / BUCKETS as u128);
        if run[0] > 0 {
            // A single stray write must be as easy to see as a million.
            let shade = 0.45 + 0.55 * (run[0] as f64).ln_1p() / (busiest as f64).ln_1p();
            svg += &format!(
                "<rect class={class} x={} y={top} width={} height=14 opacity={shade:.2}>\
                 <title>near offsets {from} to {to}</title></rect>",
                LEFT + bucket * BUCKET_WIDTH,
                run.len() * BUCKET_WIDTH,
            );
        }
        bucket += run.len();
    }
    svg
}

pub fn picture(offsets: &Offsets) -> String {
    if offsets.rows.is_empty() {
        return String::new();
    }
    let mut rows: Vec<&Row> = offsets.rows.iter().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.writes));
    let strips: String = rows.iter().enumerate().map(|(index, row)| strip(index, row, offsets.len)).collect();
    let below = rows.len() * ROW_HEIGHT + 12;
    let mut html = format!(
        "<h3>Where it was written</h3><svg viewBox=\"0 0 900 {}\" role=img aria-label=\"Written offsets\">{strips}\
         <text x={LEFT} y={below}>0</text><text x={} y={below} text-anchor=end>{}</text></svg>",
        below + 6,
        LEFT + BUCKETS * BUCKET_WIDTH,
        plural(offsets.len, "byte"),
    );
    if offsets.undrawn > 0 {
        html += &format!(
            "<p class=faint>Not drawn: {} by further writers.</p>",
            plural(offsets.undrawn, "write")
        );
    }
    html
}
