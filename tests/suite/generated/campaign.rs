//! Runs a series of seeds on every core, goes on after a failure, and keeps what is needed to repeat each.

use super::checker::{Fault, Findings, Kind, check, check_reads, compare_behaviour};
use super::generator::generate;
use super::plan::Plan;
use super::report::Report;
use super::truth::Truth;
use super::variant::{Tools, Variant};
use crate::support::*;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::ops::Range;
use std::process::Command;
use std::sync::Mutex;

#[derive(Default)]
pub struct Tally {
    /// How many runs there were with each user, method and backend.
    runs: BTreeMap<String, u64>,
    /// How many writes were accounted for in each way.
    pub writes: BTreeMap<String, u64>,
    /// The seeds that had each kind of fault.
    pub faults: BTreeMap<Kind, BTreeSet<u64>>,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "runs: {:#?}\nwrites: {:#?}", self.runs, self.writes)?;
        self.faults
            .iter()
            .try_for_each(|(kind, seeds)| writeln!(f, "{kind:?} in {} seeds: {seeds:?}", seeds.len()))
    }
}

pub fn run_seeds(seeds: Range<u64>) -> Tally {
    let (tools, seeds, tally) = (Tools::new(), Mutex::new(seeds), Mutex::new(Tally::default()));
    // A run waits about half of its time: for the kernel to set breakpoints up, and in the program's pauses.
    let workers = 2 * std::thread::available_parallelism().map_or(1, usize::from);
    let next_seed = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in 0..workers {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    run_seed(seed, &tools, &tally);
                }
            });
        }
    });
    tally.into_inner().unwrap()
}

fn run_seed(seed: u64, tools: &Tools, tally: &Mutex<Tally>) {
    let (plan, scratch, mut random) = (generate(seed), Scratch::new(), Random(!seed));
    let runtime = tools.runtime(&mut random);
    scratch.write("plan", plan.to_string());
    let unwatched = Run::of(Command::new(runtime).args(["plan", "truth"]).current_dir(&scratch.0));
    for (index, variant) in Variant::choose(&plan, &mut random).into_iter().enumerate() {
        let watched = variant.run(&plan, tools, runtime, &scratch);
        let (findings, evidence) = judge(&plan, variant, (&unwatched, &watched), &scratch);
        let mut backends =
            BTreeSet::from_iter(watched.all("armed").iter().filter_map(|armed| armed["backend"].as_str()));
        let backend = backends.pop_last().unwrap_or("none");
        let mut tally = tally.lock().unwrap();
        *tally
            .runs
            .entry(format!(
                "{:?}, {}, {backend}",
                variant.user,
                if variant.replays { "replay" } else { variant.method }
            ))
            .or_default() += 1;
        for (way, count) in findings.writes {
            *tally.writes.entry(way).or_default() += count;
        }
        if findings.faults.is_empty() {
            continue;
        }
        let kept = format!("{}/generated/{seed}-{index}", env!("CARGO_TARGET_TMPDIR"));
        let mut story =
            format!("seed {seed}, `{}`, {backend}, {variant:?}; kept in {kept}\n", plan.place.spec());
        let mut told = BTreeSet::new();
        for Fault { kind, detail } in &findings.faults {
            tally.faults.entry(*kind).or_default().insert(seed);
            if told.insert(kind) {
                writeln!(story, "    {kind:?}: {detail:.600}").unwrap();
            }
        }
        print!("{story}");
        let all_faults: String = findings.faults.iter().map(|fault| format!("{fault:?}\n")).collect();
        scratch.write("story", format!("{story}\n{all_faults}\n{evidence}\n{}", watched.stderr));
        scratch.write("command", variant.command_line(&plan) + "\n");
        scratch.sh(&format!(
            "mkdir -p {kept}; cp plan story command {kept}; cp {runtime} {kept}/runtime
            for file in log truth tripline.rec; do ! [ -e $file ] || cp $file {kept}; done"
        ));
    }
}

/// The findings, and the writes and changes in words for whoever looks into a fault.
fn judge(
    plan: &Plan,
    variant: Variant,
    (unwatched, watched): (&Run, &Run),
    scratch: &Scratch,
) -> (Findings, String) {
    let only = |fault| (Findings { faults: vec![fault], ..Findings::default() }, String::new());
    // A shell gives 128 plus the signal for a command that a signal has ended, and so does tripline.
    let status = |run: &Run| if run.status < 0 { 128 - run.status } else { run.status };
    if unwatched.stdout.is_empty() || !unwatched.stderr.is_empty() {
        return only(Fault {
            kind: Kind::BadTruth,
            detail: format!("the program fails unwatched: {unwatched:?}"),
        });
    }
    if watched.all("summary").is_empty() {
        return only(Fault { kind: Kind::NoSummary, detail: watched.stderr.clone() });
    }
    if let Some(fault) =
        compare_behaviour((status(unwatched), &unwatched.stdout), (status(watched), &watched.stdout))
    {
        return only(fault);
    }
    let truth = Truth::read(plan, &scratch.path("truth"));
    let report = Report::read(&watched.records, &plan.place, &truth).unwrap();
    let mut findings =
        check(plan.place, if variant.has_condition { plan.condition } else { None }, &truth, &report);
    if variant.sees_reads {
        findings.faults.extend(check_reads(&truth, &report).err());
        findings.writes.insert("(reads that are hits)".into(), report.reads.len() as u64);
    }
    let mut evidence = String::new();
    if !findings.faults.is_empty() {
        for write in &truth.writes {
            writeln!(evidence, "{write}").unwrap();
            for hit in report.hits.iter().filter(|hit| hit.step == Some(write.step)) {
                writeln!(
                    evidence,
                    "    hit: {}{}",
                    hit.values,
                    if hit.is_undecided { ", undecided" } else { "" }
                )
                .unwrap();
            }
        }
        report.changes.iter().for_each(|change| writeln!(evidence, "change: {change}").unwrap());
        writeln!(evidence, "gaps: {:?}\nblind spots: {:?}", report.gaps, report.blind_spots).unwrap();
    }
    (findings, evidence)
}
