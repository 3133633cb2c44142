//! A watch's values over time, in a bounded number of columns however long the log is.

use super::reading::{Reading, Readings};

const MAX_COLUMNS: usize = 600;
const MAX_SERIES: usize = 32;
const MAX_WORDS: usize = 12;

/// The values of one scalar during one column.
#[derive(Clone, Copy)]
pub struct Extent {
    pub least: f64,
    pub greatest: f64,
    pub last: f64,
}

impl Extent {
    pub fn of(value: f64) -> Self {
        Self { least: value, greatest: value, last: value }
    }

    pub fn then(self, later: Self) -> Self {
        Self { least: self.least.min(later.least), greatest: self.greatest.max(later.greatest), ..later }
    }
}

/// What the numbers of a series stand for.
pub enum Scale {
    Numbers,
    /// With the lowest one that is not null.
    Addresses(Option<u64>),
    /// Each is an index into these.
    Words(Vec<String>),
}

/// One scalar of the watched value.
pub struct Series {
    pub path: String,
    pub scale: Scale,
    pub columns: Vec<Option<Extent>>,
    /// Values that have no place on the scale, such as a NaN among numbers.
    pub unplotted: u64,
}

impl Series {
    fn new(path: String, first: &Reading) -> Self {
        let scale = match first {
            Reading::Number(_) => Scale::Numbers,
            Reading::Address(_) => Scale::Addresses(None),
            Reading::Word(_) => Scale::Words(Vec::new()),
        };
        Self { path, scale, columns: Vec::new(), unplotted: 0 }
    }

    fn level(&mut self, reading: Reading) -> Option<f64> {
        let (words, word) = match (&mut self.scale, reading) {
            (Scale::Numbers, Reading::Number(number)) => return Some(number),
            (Scale::Addresses(lowest), Reading::Address(addr)) => {
                *lowest = lowest.iter().copied().chain([addr]).filter(|&addr| addr != 0).min();
                return Some(addr as f64);
            }
            (Scale::Words(words), Reading::Word(word)) => (words, word),
            // An enum that holds none of its enumerators.
            (Scale::Words(words), Reading::Number(number)) => (words, number.to_string()),
            _ => return None,
        };
        if words.len() < MAX_WORDS && !words.contains(&word) {
            words.push(word.clone());
        }
        words.iter().position(|known| *known == word).map(|index| index as f64)
    }

    fn plot(&mut self, column: usize, reading: Reading) {
        let Some(extent) = self.level(reading).map(Extent::of) else {
            self.unplotted += 1;
            return;
        };
        self.columns.resize(self.columns.len().max(column + 1), None);
        self.columns[column] = Some(self.columns[column].map_or(extent, |earlier| earlier.then(extent)));
    }
}

/// What happened during one column.
#[derive(Clone, Copy, Default)]
pub struct Column {
    pub hits: u64,
    pub lost: u64,
    pub changes: u64,
}

impl Column {
    fn plus(self, other: Self) -> Self {
        Self {
            hits: self.hits + other.hits,
            lost: self.lost.saturating_add(other.lost),
            changes: self.changes + other.changes,
        }
    }
}

#[derive(Default)]
pub struct Timeline {
    pub start_ns: u64,
    pub end_ns: u64,
    /// Doubles whenever the columns would become too many.
    column_ns: u64,
    pub columns: Vec<Column>,
    pub series: Vec<Series>,
}

impl Timeline {
    pub fn plot(&mut self, time_ns: u64, news: Column, readings: Readings) {
        if self.columns.is_empty() {
            (self.start_ns, self.column_ns) = (time_ns, 1);
        }
        self.end_ns = self.end_ns.max(time_ns);
        let offset = time_ns.saturating_sub(self.start_ns);
        while offset / self.column_ns >= MAX_COLUMNS as u64 {
            self.halve();
        }
        let column = (offset / self.column_ns) as usize;
        self.columns.resize(self.columns.len().max(column + 1), Column::default());
        self.columns[column] = self.columns[column].plus(news);
        for (path, reading) in readings {
            let known = self.series.iter().position(|series| series.path == path);
            let index = known.unwrap_or(self.series.len());
            if known.is_none() && index < MAX_SERIES {
                self.series.push(Series::new(path, &reading));
            }
            if let Some(series) = self.series.get_mut(index) {
                series.plot(column, reading);
            }
        }
    }

    fn halve(&mut self) {
        self.column_ns *= 2;
        let pairs = self.columns.chunks(2);
        self.columns = pairs.map(|pair| pair.iter().copied().fold(Column::default(), Column::plus)).collect();
        for series in &mut self.series {
            let pairs = series.columns.chunks(2);
            series.columns = pairs.map(|pair| pair.iter().flatten().copied().reduce(Extent::then)).collect();
        }
    }
}
