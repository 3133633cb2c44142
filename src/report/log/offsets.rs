//! Which offsets of a large place were written, and by whom, in a size that does not grow with the log.

use crate::model::PartCount;

pub const BUCKETS: usize = 185;
const MAX_ROWS: usize = 40;

/// One writer's writes, counted in equal stretches of the place.
pub struct Row {
    /// `None` for changes, whose writer is not known.
    pub writer: Option<String>,
    pub writes: u64,
    pub buckets: [u64; BUCKETS],
    /// Its lowest offset, and the end of its highest.
    pub reach: (u64, u64),
}

#[derive(Default)]
pub struct Offsets {
    /// The place's length.
    pub len: u64,
    pub rows: Vec<Row>,
    /// The writes of those for whom there was no row left.
    pub undrawn: u64,
}

impl Offsets {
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
            self.rows.push(Row { writer, writes: 0, buckets: [0; BUCKETS], reach: (offset, end) });
        }
        let (row, len) = (&mut self.rows[index], u128::from(self.len));
        let scaled = |offset: u64| u128::from(offset) * BUCKETS as u128;
        for bucket in &mut row.buckets[(scaled(offset) / len) as usize..scaled(end).div_ceil(len) as usize] {
            *bucket = bucket.saturating_add(writes);
        }
        row.writes = row.writes.saturating_add(writes);
        row.reach = (row.reach.0.min(offset), row.reach.1.max(end));
    }

    /// Starts again from a summary's parts.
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
