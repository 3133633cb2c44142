//! A watch's values over time, in a bounded number of columns however long the log is.
//!
//! Each column covers an equal stretch of time. When a record falls past the last column, neighbouring
//! columns are merged in pairs, which doubles that stretch. A column keeps its least and greatest values,
//! so a brief spike stays visible after any number of merges.

use super::scalars::{Scalar, Scalars};

const MAX_COLUMNS: usize = 600;
const MAX_SERIES: usize = 32;
const MAX_WORDS: usize = 12;

/// The values of one scalar during one column.
#[derive(Clone, Copy)]
pub struct ValueRange {
    pub least: f64,
    pub greatest: f64,
    pub last: f64,
}

impl ValueRange {
    /// The range over this stretch of time and the `later` one together.
    pub fn merge(self, later: Self) -> Self {
        Self { least: self.least.min(later.least), greatest: self.greatest.max(later.greatest), ..later }
    }
}

/// What the numbers of a series stand for.
pub enum Scale {
    Numbers,
    /// The numbers are addresses. The field is the lowest one that is not null, where the chart's axis
    /// starts.
    Addresses(Option<u64>),
    /// The numbers are indexes into this list of enumerators or strings.
    Words(Vec<String>),
}

/// The course over time of one scalar of the watched value. Its first value decides its scale.
pub struct ScalarSeries {
    pub path: String,
    pub scale: Scale,
    pub columns: Vec<Option<ValueRange>>,
    /// How many values had no place on the scale, such as a NaN among numbers.
    pub unplotted: u64,
}

impl ScalarSeries {
    fn new(path: String, first: &Scalar) -> Self {
        let scale = match first {
            Scalar::Number(_) => Scale::Numbers,
            Scalar::Address(_) => Scale::Addresses(None),
            Scalar::Word(_) => Scale::Words(Vec::new()),
        };
        Self { path, scale, columns: Vec::new(), unplotted: 0 }
    }

    /// The scalar's position on the scale, which is extended if need be. Returns `None` if it has none.
    fn level(&mut self, scalar: Scalar) -> Option<f64> {
        let (words, word) = match (&mut self.scale, scalar) {
            (Scale::Numbers, Scalar::Number(number)) => return Some(number),
            (Scale::Addresses(lowest), Scalar::Address(addr)) => {
                *lowest = lowest.iter().copied().chain([addr]).filter(|&addr| addr != 0).min();
                return Some(addr as f64);
            }
            (Scale::Words(words), Scalar::Word(word)) => (words, word),
            // An enum that holds none of its enumerators is logged as a number.
            (Scale::Words(words), Scalar::Number(number)) => (words, number.to_string()),
            _ => return None,
        };
        if words.len() < MAX_WORDS && !words.contains(&word) {
            words.push(word.clone());
        }
        words.iter().position(|known| *known == word).map(|index| index as f64)
    }

    fn plot(&mut self, column: usize, scalar: Scalar) {
        let Some(last) = self.level(scalar) else {
            self.unplotted += 1;
            return;
        };
        let range = ValueRange { least: last, greatest: last, last };
        self.columns.resize(self.columns.len().max(column + 1), None);
        self.columns[column] = Some(self.columns[column].map_or(range, |earlier| earlier.merge(range)));
    }
}

/// The counts of what happened during one column.
#[derive(Clone, Copy, Default)]
pub struct Column {
    pub hits: u64,
    pub lost: u64,
    pub changes: u64,
}

impl Column {
    fn plus(self, other: Self) -> Self {
        let lost = self.lost.saturating_add(other.lost);
        Self { hits: self.hits + other.hits, lost, changes: self.changes + other.changes }
    }
}

/// The columns of one watch, from its first record to its last.
#[derive(Default)]
pub struct ValueTimeline {
    pub start_ns: u64,
    pub end_ns: u64,
    /// How much time a column covers.
    column_ns: u64,
    pub columns: Vec<Column>,
    pub series: Vec<ScalarSeries>,
}

impl ValueTimeline {
    /// Adds `counts` and the scalars of a new value to the column for `time_ns`.
    pub fn plot(&mut self, time_ns: u64, counts: Column, scalars: Scalars) {
        if self.columns.is_empty() {
            (self.start_ns, self.column_ns) = (time_ns, 1);
        }
        self.end_ns = self.end_ns.max(time_ns);
        let offset = time_ns.saturating_sub(self.start_ns);
        while offset / self.column_ns >= MAX_COLUMNS as u64 {
            self.merge_pairs();
        }
        let column = (offset / self.column_ns) as usize;
        self.columns.resize(self.columns.len().max(column + 1), Column::default());
        self.columns[column] = self.columns[column].plus(counts);
        for (path, scalar) in scalars {
            let known = self.series.iter().position(|series| series.path == path);
            let index = known.unwrap_or(self.series.len());
            if known.is_none() && index < MAX_SERIES {
                self.series.push(ScalarSeries::new(path, &scalar));
            }
            if let Some(series) = self.series.get_mut(index) {
                series.plot(column, scalar);
            }
        }
    }

    fn merge_pairs(&mut self) {
        self.column_ns *= 2;
        let pairs = self.columns.chunks(2);
        self.columns = pairs.map(|pair| pair.iter().copied().fold(Column::default(), Column::plus)).collect();
        for series in &mut self.series {
            let merged = |pair: &[Option<_>]| pair.iter().flatten().copied().reduce(ValueRange::merge);
            series.columns = series.columns.chunks(2).map(merged).collect();
        }
    }
}
