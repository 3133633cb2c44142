//! Draws a large place from its first byte to its last, as SVG: one strip for each writer, dark where it
//! wrote.

use super::{aside, escaped, svg};
use crate::model::plural;
use crate::report::log::{BUCKETS, Offsets, WriterRow};

/// The left edge of the strips, within a picture that is 900 units wide.
const LEFT: usize = 150;
const BUCKET_WIDTH: usize = 4;
const WIDTH: usize = BUCKETS * BUCKET_WIDTH;
const ROW_HEIGHT: usize = 38;

/// The strip at `index` from the top, for a place of `len` bytes. Neighbouring buckets with one count are one
/// shape.
fn strip(index: usize, row: &WriterRow, len: u64) -> String {
    let (top, busiest) = (index * ROW_HEIGHT + 18, row.buckets.iter().copied().max().unwrap_or(1));
    let (class, noun, name) = match &row.writer {
        Some(writer) => ("written", "hit", escaped(writer)),
        None => ("changed", "change", "not named".into()),
    };
    let ((first, end), count) = (row.reach, plural(row.writes, noun));
    let mut shapes = format!("<text x={LEFT} y={}>{name}, offsets {first} to {}</text>", top - 4, end - 1);
    shapes += &format!("<text x={} y={} text-anchor=end>{count}</text>", LEFT - 8, top + 11);
    shapes += &format!("<rect x={LEFT} y={top} width={WIDTH} height=14 />");
    let (offset_of, mut bucket) = (|bucket| u128::from(len) * bucket as u128 / BUCKETS as u128, 0);
    for run in row.buckets.chunk_by(|a, b| a == b) {
        if run[0] > 0 {
            // The shade is logarithmic and has a floor, so a single stray write is as easy to see as a
            // million.
            let shade = 0.45 + 0.55 * (run[0] as f64).ln_1p() / (busiest as f64).ln_1p();
            let (x, width) = (LEFT + bucket * BUCKET_WIDTH, run.len() * BUCKET_WIDTH);
            let (from, to) = (offset_of(bucket), offset_of(bucket + run.len()));
            shapes +=
                &format!("<rect class={class} x={x} y={top} width={width} height=14 opacity={shade:.2}>");
            shapes += &format!("<title>near offsets {from} to {to}</title></rect>");
        }
        bucket += run.len();
    }
    shapes
}

/// The picture with its heading, the busiest writer first. A place without parts has none.
pub fn picture(offsets: &Offsets) -> String {
    if offsets.rows.is_empty() {
        return String::new();
    }
    let mut rows: Vec<&WriterRow> = offsets.rows.iter().collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.writes));
    let strips: String = rows.iter().enumerate().map(|(index, row)| strip(index, row, offsets.len)).collect();
    let below = rows.len() * ROW_HEIGHT + 12;
    let (right, len) = (LEFT + WIDTH, plural(offsets.len, "byte"));
    let axis =
        format!("<text x={LEFT} y={below}>0</text><text x={right} y={below} text-anchor=end>{len}</text>");
    let picture = svg((below + 6) as f64, "Written offsets", &(strips + &axis));
    let undrawn = aside("Not drawn:", offsets.undrawn, "write", " by further writers");
    format!("<h3>Where it was written</h3>{picture}{undrawn}")
}
