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

/// Adds the totals of a watch in one `run` to those of the same watch in earlier ones, or as a new one.
pub fn add(watches: &mut Vec<WatchSummary>, run: &WatchSummary) {
    let Some(sum) = watches.iter_mut().find(|it| (it.watch, &it.spec) == (run.watch, &run.spec)) else {
        return watches.push(run.clone());
    };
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
