//! Adds up the runs of a log that was appended to.

use crate::model::{Site, WatchSummary};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// Without its addresses, which differ from run to run.
fn identity(site: &Site) -> String {
    let frames = site.stack.frames.iter().map(|it| {
        (&it.function, &it.file, it.line, &it.module, it.offset.or(it.function.is_none().then_some(it.addr)))
    });
    format!("{:?}", frames.collect::<Vec<_>>())
}

/// The totals of each watch over all runs. A watch is the same in two runs if its number and spec are.
#[derive(Default)]
pub struct Sums {
    watches: Vec<WatchSummary>,
    positions: FxHashMap<(u32, String), usize>,
}

impl Sums {
    /// Adds the totals of a watch in one run.
    pub fn add(&mut self, run: &WatchSummary) {
        let position = *self.positions.entry((run.watch, run.spec.clone())).or_insert(self.watches.len());
        match self.watches.get_mut(position) {
            Some(sum) => add_to(sum, run),
            None => self.watches.push(run.clone()),
        }
    }

    pub fn into_watches(self) -> Vec<WatchSummary> {
        self.watches
    }
}

fn add_to(sum: &mut WatchSummary, run: &WatchSummary) {
    for (total, more) in [
        (&mut sum.hits, run.hits),
        (&mut sum.filtered, run.filtered),
        (&mut sum.lost, run.lost),
        (&mut sum.other_sites, run.other_sites),
        (&mut sum.other_parts, run.other_parts),
    ] {
        *total = total.saturating_add(more);
    }
    merge(&mut sum.dismissed, &run.dismissed, |it| it.0.clone(), |a, b| a.1 = a.1.saturating_add(b.1));
    merge(&mut sum.sites, &run.sites, identity, Site::absorb);
    sum.sites.sort_by_key(|site| Reverse(site.count));
    merge(
        &mut sum.parts,
        &run.parts,
        |it| it.part.to_string(),
        |a, b| {
            (a.hits, a.changes) = (a.hits.saturating_add(b.hits), a.changes.saturating_add(b.changes));
            merge(&mut a.writers, &b.writers, |it| it.0.to_string(), |a, b| a.1 = a.1.saturating_add(b.1));
        },
    );
    sum.parts.sort_by_key(|part| part.offset);
}

fn merge<T: Clone>(sum: &mut Vec<T>, more: &[T], key: impl Fn(&T) -> String, absorb: impl Fn(&mut T, &T)) {
    let positions: FxHashMap<String, usize> = sum.iter().map(&key).zip(0..).collect();
    for item in more {
        match positions.get(&key(item)) {
            Some(&position) => absorb(&mut sum[position], item),
            None => sum.push(item.clone()),
        }
    }
}
