//! Decides what each run is to find out, until there is a culprit or nothing more to ask.

use super::Request;
use super::chain::{Chain, Standing};
use super::history::{Finding, History, Written};
use super::judge::{proof, proven};
use super::path::little_endian;
use super::probe::{Findings, Mark, Plan};
use super::rewind::Start;
use super::runner::{Runner, Setback};
use super::runtime::site;
use super::stepper::Stepping;
use super::symptom::{Kind, Symptom};
use super::targets::{Target, too_few_registers};
use super::watching::Wanted;
use super::wording::{Story, name_of};
use crate::model::{Addr, AddrRange, Record, Result, Stack};

/// How many runs may go to seeing how one value was made.
const MAX_STEPPED_RUNS: usize = 4;
/// Links that do not hold the bad value are looked at only within this many runs. `why EXPR` has an answer without them.
const RUNS_FOR_SIDE_LINKS: u32 = 8;
const RUNS_FOR_SIDE_LINKS_OF_VALUE: u32 = 4;

struct Hunt<'a, 'b> {
    runner: &'b mut Runner<'a>,
    symptom: Symptom,
    chain: Chain,
}

/// The records to show, of which the last is the verdict.
pub fn hunt(request: &Request, runner: &mut Runner) -> Result<Vec<Record>> {
    let symptom = match runner.first() {
        Ok(symptom) => symptom,
        Err(Setback::Failed(error)) => return Err(error),
        Err(setback) => return Ok(vec![super::wording::setback(request, &setback, runner.runs())]),
    };
    // After `--at` the program may run for long, so the user gets the value before the wait.
    let mut records = Vec::new();
    if request.at.is_some() {
        runner.show(symptom.record.clone());
    } else {
        records.push(symptom.record.clone());
    }
    let mut hunt = Hunt { chain: Chain::of(&symptom), runner, symptom };
    let setback = match hunt.pursue() {
        Err(Setback::Failed(error)) => return Err(error),
        ended => ended.err(),
    };
    let story = Story { request, runner: hunt.runner, symptom: &hunt.symptom, chain: &hunt.chain };
    records.extend(story.records(setback));
    Ok(records)
}

fn return_addresses(stack: Option<&Stack>) -> Vec<Addr> {
    stack.iter().flat_map(|stack| stack.frames.iter()).map(|frame| Addr::new(frame.addr)).collect()
}

/// glibc's tcache key: the word of a block that `free` sets, and `malloc` clears when it hands the block out.
fn tcache_key(block: AddrRange) -> AddrRange {
    AddrRange { addr: block.addr + 8, len: 8 }
}

fn is_handed_out_since(history: &History, sequence: u64) -> bool {
    let later = history.writes().filter(|write| write.sequence > sequence);
    let mut calls = later.filter_map(|write| write.allocator()).skip_while(|name| name != "free");
    calls.any(|name| name.ends_with("alloc"))
}

/// Where the block was freed, if it was in the tcache at the write: one call of `free` has set its link, which are
/// the written bytes, and its key, whose history is `key`; and no `malloc` has cleared the key since.
fn freed_at(key: &History, written: &Written) -> Option<String> {
    let keyed = key.writes().rfind(|write| write.sequence < written.write.sequence)?;
    let linked = written.earlier.iter().rfind(|write| write.allocator().is_some())?;
    // In the other bins that word is a pointer, which `malloc` leaves as it is. The key is a random number.
    let is_key = little_endian(&keyed.new) >> crate::arch::USER_ADDRESS_BITS != 0;
    let is_free = |write: &super::write::Write| write.allocator().as_deref() == Some("free");
    let is_one_call = is_free(keyed) && is_free(linked) && keyed.sequence.abs_diff(linked.sequence) <= 2;
    (is_key && is_one_call).then(|| site(linked.stack()))
}

impl Hunt<'_, '_> {
    fn pursue(&mut self) -> Result<(), Setback> {
        self.step_to_symptom()?;
        while let Some(index) = self.next_link() {
            match self.chain.links[index].finding {
                None => self.watch(index)?,
                Some(_) => self.follow(index)?,
            }
        }
        Ok(())
    }

    fn next_link(&self) -> Option<usize> {
        if proven(&self.chain).is_some() {
            return None;
        }
        let links = &self.chain.links;
        let allowance =
            if self.chain.kind == Kind::Value { RUNS_FOR_SIDE_LINKS_OF_VALUE } else { RUNS_FOR_SIDE_LINKS };
        let is_worth_it = |&index: &usize| {
            let link = &links[index];
            !link.is_expanded
                && (link.standing == Standing::Bad
                    || link.finding.is_some()
                    || self.runner.trusted_runs() < allowance)
        };
        (0..links.len())
            .filter(is_worth_it)
            .min_by_key(|&index| (links[index].finding.is_none(), links[index].standing))
    }

    fn mark_of(&self, index: usize) -> Option<Mark> {
        let link = &self.chain.links[index];
        link.write().map(|write| Mark {
            target: link.target(),
            pc: write.pc,
            new: write.new.clone(),
            ordinal: write.ordinal,
        })
    }

    /// The data registers that a run to `mark` has left.
    fn free_slots(&self, mark: Option<&Mark>) -> u64 {
        let rules = self.runner.rules();
        rules.data_slots.saturating_sub(mark.map_or(0, |mark| rules.count(mark.target.range)))
    }

    /// Watches link `first`, and as many as fit of the others that were read before the same moment.
    fn watch(&mut self, first: usize) -> Result<(), Setback> {
        let (links, rules) = (&self.chain.links, self.runner.rules());
        let mark = links[first].parent.and_then(|parent| self.mark_of(parent));
        let mut others: Vec<usize> = (0..links.len())
            .filter(|&it| {
                it != first && links[it].parent == links[first].parent && links[it].finding.is_none()
            })
            .collect();
        others.sort_by_key(|&index| links[index].standing);
        let mut free = self.free_slots(mark.as_ref());
        let mut fits = |range| free.checked_sub(rules.count(range)).map(|left| free = left).is_some();
        if !fits(links[first].lead.load.range) {
            return Err(too_few_registers().into());
        }
        let witness =
            links[first].lead.block.map(tcache_key).filter(|_| links[first].standing != Standing::Side);
        let witness = witness.filter(|&range| !range.overlaps(links[first].lead.load.range) && fits(range));
        let asked: Vec<usize> = [first]
            .into_iter()
            .chain(others.into_iter().filter(|&it| fits(links[it].lead.load.range)))
            .collect();
        let wanted = asked.iter().map(|&index| Wanted {
            target: links[index].target(),
            value: links[index].lead.load.value.clone(),
        });
        let beside =
            witness.map(|range| Wanted { target: Target { range, owner: None }, value: Some(Vec::new()) });
        let needed = asked.iter().filter(|&&index| links[index].standing != Standing::Side).count();
        let mut plan = Plan { mark, wanted: wanted.chain(beside).collect(), needed, ..Plan::default() };
        let names: Vec<String> = asked.iter().map(|&index| name_of(&links[index])).collect();
        let (_, findings) = self.runner.again(&plan, &format!("watching {}", names.join(", ")))?;
        self.take_findings(&asked, &findings);
        if asked
            .iter()
            .take(needed.max(1))
            .any(|&index| matches!(self.chain.links[index].finding, Some(Finding::Unexplained)))
        {
            plan.follows_calls = true;
            let (_, findings) = self.runner.again(&plan, "checking each system call for the write")?;
            self.take_findings(&asked, &findings);
        }
        Ok(())
    }

    /// After the histories of `asked` comes that of the first one's block, if it was watched.
    fn take_findings(&mut self, asked: &[usize], findings: &Findings) {
        let bits = self.symptom.layout.as_ref().and_then(|layout| layout.bits);
        for (&index, found) in asked.iter().zip(&findings.histories) {
            let link = &mut self.chain.links[index];
            let Some((history, now)) = found else {
                link.is_expanded = true;
                continue;
            };
            let mask = bits
                .filter(|_| link.parent.is_none())
                .map(|it| (((1u128 << it.width) - 1) << it.shift).to_le_bytes()[..now.len()].to_vec());
            let load = &link.lead.load;
            let mut finding = history.finding(load.value.as_deref(), load.later_stores, now, mask.as_deref());
            if let (Finding::Written(written), Some(Some((block, _)))) =
                (&mut finding, findings.histories.get(asked.len()).filter(|_| index == asked[0]))
            {
                written.is_leftover = is_handed_out_since(block, written.write.sequence);
                written.freed_at = freed_at(block, written);
            }
            log::debug!(
                "{:x?}: {} writes, the last {:#x?}",
                link.lead,
                history.count(),
                history.writes().next_back().map(|it| (it.pc, &it.facts))
            );
            link.finding = Some(finding);
        }
    }

    /// Finds out what the write of link `index` was made from, where that matters and is not known yet.
    fn follow(&mut self, index: usize) -> Result<(), Setback> {
        let link = &self.chain.links[index];
        let (mark, name) = (self.mark_of(index), name_of(link));
        let needs_sources = match (link.standing, link.write().and_then(|write| write.allocator())) {
            (Standing::Bad, allocator) => allocator.is_none_or(|name| name.starts_with("realloc")),
            (standing, allocator) => standing == Standing::Record && allocator.is_some(),
        };
        if mark.is_some() && link.facts().is_none() && (needs_sources || link.standing == Standing::Record) {
            let plan = Plan { mark: mark.clone(), ..Plan::default() };
            let (_, findings) = self.runner.again(&plan, &format!("stopping at the last write to {name}"))?;
            self.take_facts(index, findings);
        }
        let link = &self.chain.links[index];
        if let Some(facts) = link.facts().filter(|_| needs_sources && proof(self.chain.kind, link).is_none())
        {
            let (starts, through) = (facts.starts.clone(), return_addresses(Some(&facts.stack)));
            self.step(
                mark,
                (starts, through),
                &format!("stepping to the write to {name}"),
                |hunt, _, findings| {
                    hunt.take_facts(index, findings);
                    hunt.chain.links[index].facts().map(|facts| facts.starts.clone()).unwrap_or_default()
                },
            )?;
        }
        if proof(self.chain.kind, &self.chain.links[index]).is_some() {
            self.chain.links[index].is_expanded = true;
        } else {
            self.chain.expand(index);
        }
        Ok(())
    }

    fn take_facts(&mut self, index: usize, findings: Findings) {
        if let Some(Finding::Written(written)) = &mut self.chain.links[index].finding {
            log::debug!("{:#x?}", findings.facts);
            written.write.facts = findings.facts.map(Into::into).or(written.write.facts.take());
        }
    }

    fn step_to_symptom(&mut self) -> Result<(), Setback> {
        let stack =
            if let Record::Crash(crash) = &self.symptom.record { crash.stack.as_deref() } else { None };
        let known = (self.symptom.trail.starts.clone(), return_addresses(stack));
        log::debug!("{:x?}", self.symptom.trail.slice);
        self.step(None, known, "stepping to the failure", |hunt, symptom, _| {
            log::debug!("{:x?}", symptom.trail.slice);
            // The first run's record has the process that the user has seen.
            hunt.symptom = Symptom { record: hunt.symptom.record.clone(), ..symptom };
            hunt.chain = Chain::of(&hunt.symptom);
            hunt.symptom.trail.starts.clone()
        })
    }

    /// Steps to the moment from `starts`, and from further back for as long as `take` gives new ones.
    fn step(
        &mut self,
        mark: Option<Mark>,
        (mut starts, through): (Vec<Start>, Vec<Addr>),
        purpose: &str,
        mut take: impl FnMut(&mut Self, Symptom, Findings) -> Vec<Start>,
    ) -> Result<(), Setback> {
        // One more register is for running on through a long call.
        let slots =
            self.runner.rules().execute_slots.unwrap_or(self.free_slots(mark.as_ref())).saturating_sub(1)
                as usize;
        let (mut tried, mut counted) = (Vec::<Stepping>::new(), None);
        while let Some((&entry, sites)) =
            starts.split_last().filter(|_| tried.len() < MAX_STEPPED_RUNS && slots > 0)
        {
            let with_entry = sites.iter().copied().take(slots - 1).chain([entry]).collect();
            let choices =
                [sites.to_vec(), with_entry].into_iter().filter(|it| (1..=slots).contains(&it.len()));
            let fresh =
                choices.map(|starts| Stepping { starts, through: through.clone(), skipped_arrivals: 0 });
            let Some(stepping) = counted.take().into_iter().chain(fresh).find(|it| !tried.contains(it))
            else {
                break;
            };
            tried.push(stepping.clone());
            log::debug!("stepping from {:x?}, after {} arrivals", stepping.starts, stepping.skipped_arrivals);
            let plan = Plan { mark: mark.clone(), stepping, ..Plan::default() };
            let (symptom, findings) = self.runner.again(&plan, purpose)?;
            let arrivals = findings.unstepped_arrivals.filter(|_| plan.stepping.skipped_arrivals == 0);
            counted =
                arrivals.map(|all| Stepping { skipped_arrivals: all.saturating_sub(1), ..plan.stepping });
            starts = take(self, symptom, findings);
        }
        Ok(())
    }
}
