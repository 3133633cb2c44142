//! Puts a chain and its ruling into words and records.

use super::Request;
use super::chain::{Chain, Link, Standing};
use super::history::Finding;
use super::judge::{ChainEnd, Evidence, judge, provenance};
use super::runner::{Runner, Setback};
use super::runtime::{is_sanitizer, site};
use super::symptom::{Kind, Symptom};
use super::write::Write;
use crate::model::{Bytes, Layout, Mode, Origin, Record, Type, Value, Verdict, plural, position_in_block};

pub fn name_of(link: &Link) -> String {
    let range = link.lead.load.range;
    match (link.place(), link.lead.block) {
        _ if link.standing == Standing::Record => format!("the allocator's word at {:#x}", range.addr),
        (Some(place), _) => place.name.clone(),
        (None, Some(block)) => {
            let offset = range.addr.wrapping_offset_from(block.addr) as i64;
            format!("{:#x} ({})", range.addr, position_in_block(offset, Some(block.len), None))
        }
        (None, None) => format!("{:#x}", range.addr),
    }
}

/// Such as "by strcpy in set_name (user.c:12)". No watchpoint sees the kernel's writes, so of those it is only
/// known during which system call the bytes changed.
fn writer(write: &Write) -> String {
    let routine = write.allocator().or_else(|| write.facts.as_ref()?.routine.clone());
    let in_sanitizer = write.stack().frames.first().is_some_and(is_sanitizer);
    let routine = if in_sanitizer { Some("the sanitizer".into()) } else { routine };
    let site = site(write.stack());
    // A stack that is all the library's has no frame of the program to name.
    let routine = routine.filter(|routine| !site.starts_with(&format!("{routine} ")));
    match (routine, write.by_system_call) {
        (Some(routine), true) => format!("during a system call of {routine} in {site}"),
        (None, true) => format!("during a system call in {site}"),
        (Some(routine), false) => format!("by {routine} in {site}"),
        (None, false) => format!("by {site}"),
    }
}

pub fn setback(request: &Request, setback: &Setback, runs: u32) -> Record {
    let repeat = "time, process ids, threads, the network, and files that a run changes are not the same in each run; \
        fix them, reset such files in a script, run on one CPU with `taskset 1`, or raise --runs";
    let (reason, hint) = match setback {
        Setback::Failed(error) => (error.to_string(), None),
        Setback::Interrupted => ("interrupted; the chain is shown as far as it was followed".into(), None),
        Setback::NoFailure(instead) => match &request.at {
            Some(at) => (format!("the command did not get to {}: {instead}", at.text()), None),
            None => (
                format!("the command did not crash: {instead}"),
                Some("to explain a wrong value, name it: `tripline why EXPR -- COMMAND`"),
            ),
        },
        Setback::TimedOut => {
            let awaited = match (&request.at, &request.expr) {
                (Some(at), _) => format!("got to {}", at.text()),
                (None, Some(_)) => "crashed or exited".into(),
                (None, None) => "crashed".into(),
            };
            (format!("--timeout ended the command before it {awaited}"), Some("give it more time"))
        }
        Setback::OutOfRuns => ("out of runs before the end of the chain".into(), Some("raise --runs")),
        Setback::NotRepeatable { unlike, timeouts } => {
            let slow = if *timeouts > 0 {
                format!(", and {timeouts} of those were ended by --timeout for taking too long")
            } else {
                String::new()
            };
            (
                format!(
                    "the failure is not repeatable: {unlike} of {} went differently{slow}",
                    plural((runs - 1).into(), "later run")
                ),
                Some(repeat),
            )
        }
        Setback::TooSlow { stops } => (
            format!("what had to be watched is used too often: watching was given up after {stops} stops"),
            Some("give the command a smaller job that still fails"),
        ),
        Setback::Incomplete(why) => (format!("a run could not be watched completely. {why}"), None),
    };
    Record::Verdict(Verdict { found: false, reason, runs, hint: hint.map(Into::into), command: None })
}

pub struct Story<'a> {
    pub request: &'a Request,
    pub runner: &'a Runner<'a>,
    pub symptom: &'a Symptom,
    pub chain: &'a Chain,
}

impl Story<'_> {
    /// The links, and then the verdict. `ended_by` is what has kept the chain from being followed further.
    pub fn records(&self, ended_by: Option<Setback>) -> Vec<Record> {
        let (ruling, links, runs) = (judge(self.chain), &self.chain.links, self.runner.runs());
        let shown: Vec<usize> =
            ruling.line.iter().copied().filter(|&index| links[index].finding.is_some()).collect();
        let origin = |&index: &usize| {
            let evidence = if shown.last() == Some(&index) { ruling.outcome.as_ref().ok() } else { None };
            Record::Origin(self.origin(index, evidence).into())
        };
        let last = ruling.line.last().map(|&index| &links[index]);
        let verdict = match (&ruling.outcome, last, ended_by) {
            (Ok(evidence), Some(link), ended_by) => {
                let (command, needs) = self.command(link);
                let mut hints = Vec::new();
                if *evidence == Evidence::LastWrite {
                    hints.extend(self.sources_of_asked_bytes());
                    hints.extend(ended_by.map(|_| "its value could not be followed further back".into()));
                }
                hints.extend(needs);
                let hint = (!hints.is_empty()).then(|| hints.join("; "));
                Record::Verdict(Verdict {
                    found: true,
                    reason: self.accusation(link, evidence),
                    runs,
                    hint,
                    command,
                })
            }
            (_, _, Some(ended_by)) => setback(self.request, &ended_by, runs),
            (outcome, ..) => {
                let end = outcome.clone().err().unwrap_or(ChainEnd::Unasked);
                let (reason, hint) = self.without_proof(end, last, !shown.is_empty());
                Record::Verdict(Verdict { found: false, reason, runs, hint, command: None })
            }
        };
        shown.iter().map(origin).chain([verdict]).collect()
    }

    /// The copies that came before the last write to EXPR, if there were any.
    fn sources_of_asked_bytes(&self) -> Option<String> {
        let is_known = |&index: &usize| self.chain.links[index].finding.is_some();
        let line: Vec<usize> = provenance(self.chain).0.into_iter().filter(is_known).collect();
        let accounts: Vec<String> = line.iter().map(|&index| self.account(index)).collect();
        (line.len() > 1).then(|| format!("where the value came from: {}", accounts.join("; ")))
    }

    fn layout(&self, link: &Link) -> Layout {
        let asked =
            self.symptom.layout.clone().filter(|_| link.parent.is_none() && link.standing == Standing::Bad);
        let own =
            [link.lead.place.as_ref(), link.place()].into_iter().flatten().find_map(|place| place.ty.clone());
        let len = link.lead.load.range.len;
        let is_address = len == 8 && !matches!(self.chain.kind, Kind::Test | Kind::Value);
        let plain = if is_address { Type::pointer_to(Type::void()) } else { Type::untyped(len) };
        asked.unwrap_or_else(|| own.unwrap_or(plain).into())
    }

    fn value(&self, link: &Link, bytes: Option<&[u8]>) -> (Value, Bytes) {
        let bytes = bytes.map_or_else(|| Bytes::unknown(link.lead.load.range.len as usize), Bytes::known);
        (Value::decode(&self.layout(link), bytes.as_slice()), bytes)
    }

    fn origin(&self, index: usize, evidence: Option<&Evidence>) -> Origin {
        let link = &self.chain.links[index];
        let (write, read) = (link.write(), link.lead.load.value.as_deref());
        Origin {
            depth: self.chain.line_to(index).len() as u32,
            range: link.lead.load.range,
            symbol: link
                .place()
                .filter(|_| link.standing != Standing::Record)
                .map(|place| place.name.clone()),
            old: self.value(link, write.map(|write| &*write.old)),
            new: self.value(link, write.map(|write| &*write.new).or(read)),
            instruction: write.and_then(|write| write.instruction.clone()),
            mode: write.map(|write| if write.by_system_call { Mode::Kernel } else { Mode::User }),
            stack: write.map(|write| write.stack().clone()),
            note: evidence.map_or_else(|| self.account(index), |evidence| self.accusation(link, evidence)),
            culprit: evidence.is_some(),
        }
    }

    /// What is said of a link that is not the culprit.
    fn account(&self, index: usize) -> String {
        let (link, links) = (&self.chain.links[index], &self.chain.links);
        let name = name_of(link);
        let Some(write) = link.write() else {
            return match (&link.finding, link.lead.owner) {
                (Some(Finding::Unexplained), _) => format!("{name} was changed by a write that was not seen"),
                (_, Some(_)) => format!("nothing wrote {name} in this call of its function"),
                _ => format!("nothing wrote {name} until then"),
            };
        };
        let sources: Vec<String> =
            links.iter().filter(|other| other.parent == Some(index)).map(name_of).collect();
        let (by, from) = (writer(write), sources.join(" and "));
        if write.allocator().is_some() {
            format!("{name} was written {by}, as the allocator's own work")
        } else if sources.is_empty() {
            format!("{name} was set to {} {by}", self.value(link, Some(&write.new)).0)
        } else if link.facts().is_some_and(|facts| facts.original().is_some()) {
            format!("{name} was copied from {from} {by}")
        } else {
            format!("{name} was worked out from {from} {by}")
        }
    }

    fn accusation(&self, link: &Link, evidence: &Evidence) -> String {
        let Some(write) = link.write() else { return String::new() };
        let is_symptom = link.parent.is_none() && link.standing == Standing::Bad;
        let name = match self.chain.kind {
            Kind::Canary if is_symptom => "the stack protector's canary".into(),
            Kind::Return if is_symptom && link.facts().is_some_and(|facts| facts.hits_return_address) => {
                "the return address".into()
            }
            _ => name_of(link),
        };
        let by = writer(write);
        match evidence {
            Evidence::Overrun(words) => format!("{name} was overwritten {by}, {words}"),
            Evidence::OverChunkSize => {
                format!("{name} was overwritten {by}, outside every block that was handed out")
            }
            Evidence::OverFreeBlock(site) => {
                format!("{name} was overwritten {by}, in a block that {site} had freed")
            }
            Evidence::OverCanary | Evidence::OverReturnAddress => format!("{name} was overwritten {by}"),
            Evidence::LastWrite => {
                let name = self.request.expr.as_ref().map_or(name, |expr| expr.text().to_owned());
                format!("{name} was last written {by}")
            }
        }
    }

    /// The reason and the hint for a chain without a culprit. Both say only what was seen, never what is likely.
    fn without_proof(&self, end: ChainEnd, link: Option<&Link>, has_links: bool) -> (String, Option<String>) {
        let name = link.map(name_of).unwrap_or_default();
        let detail = match end {
            ChainEnd::NoSuspect => self.no_suspect(),
            ChainEnd::Unasked => Some(format!("{name} could not be followed further")),
            ChainEnd::Unwritten => Some(format!("nothing wrote {name} until then")),
            ChainEnd::Unexplained => Some(format!(
                "no instruction of the program was seen to write {name}, and no watchpoint sees the kernel, \
                 a device or another process"
            )),
            ChainEnd::Leftover => {
                Some(format!("after the last write to {name}, its block was freed and handed out again"))
            }
            ChainEnd::NotUnderstood => {
                Some(format!("what was written to {name} could not be followed further"))
            }
            ChainEnd::Origin | ChainEnd::Records => None,
        };
        let shown = match self.chain.kind {
            _ if !has_links => None,
            Kind::Heap => Some("where the values came from that the allocator read"),
            // That test may be the abort path's own, and have nothing to do with the cause.
            Kind::Test => Some("where the value came from that was tested last before the signal"),
            _ if end == ChainEnd::NoSuspect => Some("where the values came from that were read on the way"),
            _ => Some("where the value came from"),
        };
        let mut parts = vec!["no write is proven wrong".to_owned()];
        parts.extend(shown.map(|shown| format!("the chain shows {shown}")));
        parts.extend(detail);
        let hint = "to see who last wrote a variable that looks wrong, run `tripline why EXPR -- COMMAND`";
        (parts.join("; "), self.request.expr.is_none().then(|| hint.into()))
    }

    fn no_suspect(&self) -> Option<String> {
        let Symptom { kind, trail, constant_site, leads, .. } = self.symptom;
        let has_value_load = leads.iter().any(|lead| lead.load.role == super::slice::Role::Value);
        match (kind, trail.blocked_at, constant_site) {
            (Kind::Other, ..) => Some("this kind of failure is not followed back to a value".into()),
            (_, Some(pc), _) => {
                Some(format!("the value could not be followed back past the instruction at {pc:#x}"))
            }
            _ if !trail.is_whole() => Some("the way to the failure could not be followed".into()),
            (.., Some(site)) if !has_value_load => Some(format!("the value was made in {site}")),
            _ => None,
        }
    }

    /// The `watch` that stops at the culprit, and what it needs; or why there is none.
    fn command(&self, link: &Link) -> (Option<String>, Option<String>) {
        let Some(write) = link.write() else { return (None, None) };
        let (range, value) = (link.lead.load.range, self.value(link, Some(&write.new)).0);
        let named = link.facts().and_then(|facts| facts.home.as_ref().zip(facts.place.as_ref()));
        let is_own = |home: &str| {
            self.runner.is_of_command() && self.runner.program().is_some_and(|it| it.ends_with(home))
        };
        let is_plain = matches!(value, Value::Signed(_) | Value::Unsigned(_) | Value::Pointer(_))
            && self.layout(link).bits.is_none();
        let number = format!("{:#x}", super::path::little_endian(&write.new));
        let spec = match named.filter(|(_, place)| {
            is_plain && place.ty.as_ref().is_none_or(|ty| ty.name == self.layout(link).ty.name)
        }) {
            Some((home, place)) if is_own(home) => format!("{} if new == {value}", place.name),
            Some((home, place)) => format!("{}@{home} if new == {value}", place.name),
            None if self.runner.has_helped() => {
                return (
                    None,
                    Some(
                        "its address may differ from run to run, so no `tripline watch` command is given"
                            .into(),
                    ),
                );
            }
            None if range.len.is_power_of_two() && range.len <= 8 => {
                format!("mem:{:#x}/{}:w if new == {number}", range.addr, range.len)
            }
            None => return (None, None),
        };
        let skip =
            write.ordinal_of_value.checked_sub(1).filter(|&it| it > 0).map(|it| format!("--skip={it}"));
        let options = ["tripline", "watch", &spec, "--no-aslr"]
            .into_iter()
            .chain(skip.as_deref())
            .chain(["--on-hit", "stop", "--"]);
        let command: Vec<_> = self.request.command.iter().map(|word| word.to_string_lossy()).collect();
        let needs = match (write.by_system_call, self.runner.had_input()) {
            (true, _) => {
                Some("only root sees a system call's write as a hit; give the command the same input")
            }
            (_, true) => Some("give the command the same standard input"),
            _ => None,
        };
        (shlex::try_join(options.chain(command.iter().map(AsRef::as_ref))).ok(), needs.map(Into::into))
    }
}
