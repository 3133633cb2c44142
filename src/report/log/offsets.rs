//! Counts which offsets of a large place were written, and by whom, for the page's picture.
//!
//! The place is divided into [`BUCKETS`] equal stretches, and each writer gets one row of them, so the size
//! does not grow with the log or with the place.

use crate::model::PartCount;

/// At four pixels each, this many buckets are as wide as the page's other charts.
pub const BUCKETS: usize = 185;
const MAX_ROWS: usize = 40;

/// A writer's writes, counted in equal stretches of the place.
pub struct WriterRow {
    /// The function and line. It is `None` for unexplained changes, whose writer is not known.
    pub writer: Option<String>,
    pub writes: u64,
    pub buckets: [u64; BUCKETS],
    /// The lowest offset that was written, and the end of the highest.
    pub reach: (u64, u64),
}

/// The writes to one place, by writer and offset.
#[derive(Default)]
pub struct Offsets {
    /// The place's length.
    pub len: u64,
    pub rows: Vec<WriterRow>,
    /// How many writes were made by writers for whom no row was left.
    pub undrawn: u64,
}

impl Offsets {
    /// Counts `writes` writes of the `len` bytes at `offset`, in every bucket that those bytes touch.
    pub fn plot(&mut self, writer: Option<&str>, (offset, len): (u64, u64), writes: u64) {
        let end = offset.saturating_add(len.max(1)).min(self.len);
        if offset >= end || writes == 0 {
            return;
        }
        let index =
            self.rows.iter().position(|row| row.writer.as_deref() == writer).unwrap_or(self.rows.len());
        if index == MAX_ROWS {
            self.undrawn = self.undrawn.saturating_add(writes);
            return;
        }
        if index == self.rows.len() {
            let writer = writer.map(str::to_owned);
            self.rows.push(WriterRow { writer, writes: 0, buckets: [0; BUCKETS], reach: (offset, end) });
        }
        let (row, len) = (&mut self.rows[index], u128::from(self.len));
        let scaled = |offset: u64| u128::from(offset) * BUCKETS as u128;
        for bucket in &mut row.buckets[(scaled(offset) / len) as usize..scaled(end).div_ceil(len) as usize] {
            *bucket = bucket.saturating_add(writes);
        }
        row.writes = row.writes.saturating_add(writes);
        row.reach = (row.reach.0.min(offset), row.reach.1.max(end));
    }

    /// Discards what was counted, and counts a summary's parts instead.
    pub fn restart_with(&mut self, parts: &[PartCount]) {
        let end = parts.iter().map(|part| part.offset.saturating_add(part.len)).max().unwrap_or(0);
        *self = Self { len: self.len.max(end), ..Self::default() };
        for part in parts {
            let writers = part.writers.iter().map(|(writer, hits)| (Some(&**writer), *hits));
            for (writer, writes) in writers.chain([(None, part.changes)]) {
                self.plot(writer, (part.offset, part.len), writes);
            }
        }
    }
}
