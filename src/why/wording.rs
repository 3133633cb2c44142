//! Puts a chain and its ruling into words and records.

use super::Request;
use super::chain::{Chain, Link, Standing};
use super::history::Finding;
use super::judge::{Doubt, Evidence, judge, plain_evidence};
use super::runner::{Runner, Setback};
use super::runtime::site;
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

/// Such as "strcpy in set_name (user.c:12)".
fn writer(write: &Write) -> String {
    let routine = write.allocator().or_else(|| write.facts.as_ref()?.routine.clone());
    match (routine, write.by_system_call) {
        (Some(routine), true) => format!("a system call of {routine} in {}", site(write.stack())),
        (None, true) => format!("a system call in {}", site(write.stack())),
        (Some(routine), false) => format!("{routine} in {}", site(write.stack())),
        (None, false) => site(write.stack()),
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
        Setback::OutOfRuns => ("out of runs before the end of the chain".into(), Some("raise --runs")),
        Setback::NotRepeatable { unlike, timeouts } => {
            let slow = if *timeouts > 0 {
                format!(", and {timeouts} of those were ended for taking too long")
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
            format!("what had to be watched is used too often: a run was ended after {stops} stops"),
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
    pub fn records(&self, ended_by: Option<Setback>) -> Vec<Record> {
        let (ruling, links) = (judge(self.chain), &self.chain.links);
        let shown: Vec<usize> =
            ruling.line.iter().copied().filter(|&index| links[index].finding.is_some()).collect();
        let last = ruling.line.last().map(|&index| &links[index]);
        let (mut records, runs) = (vec![self.symptom.record.clone()], self.runner.runs());
        // Without plain evidence, a ruling stands only if every link that could overturn it was followed.
        let is_open = links.iter().any(|link| link.standing != Standing::Side && !link.is_expanded);
        let stands = ended_by.is_none()
            || !is_open
            || last.is_some_and(|it| plain_evidence(self.chain.kind, it).is_some());
        let evidence = ruling.outcome.as_ref().ok().filter(|_| stands);
        for (position, &index) in shown.iter().enumerate() {
            let evidence = evidence.filter(|_| position + 1 == shown.len());
            records.push(Record::Origin(self.origin(index, evidence).into()));
        }
        records.push(match (evidence.zip(last), ended_by, ruling.outcome.clone()) {
            (Some((evidence, link)), ..) => {
                let (command, hint) = self.command(link);
                Record::Verdict(Verdict {
                    found: true,
                    reason: self.accusation(link, evidence),
                    runs,
                    hint,
                    command,
                })
            }
            (_, Some(ended_by), _) => setback(self.request, &ended_by, runs),
            (.., outcome) => {
                let (reason, hint) = self.doubt(outcome.err().unwrap_or(Doubt::Unasked), last);
                Record::Verdict(Verdict { found: false, reason, runs, hint, command: None })
            }
        });
        records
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
                (Some(Finding::Unexplained), _) => format!("{name} was changed, and not by this program"),
                (_, Some(_)) => format!("nothing wrote {name} in this call of its function"),
                _ => format!("nothing wrote {name}"),
            };
        };
        let source = links.iter().find(|other| other.parent == Some(index)).map(name_of);
        match (link.facts().and_then(|facts| facts.original()), source) {
            _ if write.allocator().is_some() => {
                format!("{name} was written by {}, as the allocator's own work", writer(write))
            }
            (Some(_), Some(source)) => format!("{name} was copied from {source} by {}", writer(write)),
            (None, Some(source)) => format!("{name} was worked out from {source} by {}", writer(write)),
            _ => format!("{name} was written by {}", writer(write)),
        }
    }

    fn accusation(&self, link: &Link, evidence: &Evidence) -> String {
        let Some(written) = link.written() else { return String::new() };
        let (write, by) = (&written.write, writer(&written.write));
        let is_control = link.parent.is_none() && link.standing == Standing::Bad;
        let name = match self.chain.kind {
            Kind::Canary if is_control => "the stack protector's canary".into(),
            Kind::Return if is_control => "the return address".into(),
            _ => name_of(link),
        };
        let freed = written
            .earlier
            .iter()
            .rev()
            .find(|it| it.allocator().is_some())
            .filter(|it| it.allocator().as_deref() == Some("free"));
        match evidence {
            Evidence::Overrun(words) => format!("{name} was overwritten by {by}, {words}"),
            Evidence::OverRecord => match freed.filter(|_| link.lead.block.is_some()) {
                Some(free) => format!(
                    "{name} was overwritten by {by}, in a block that {} had freed",
                    site(free.stack())
                ),
                None => format!("{name} was overwritten by {by}, outside every block that was handed out"),
            },
            Evidence::OverControl => format!("{name} was overwritten by {by}"),
            Evidence::BehindText(array) => {
                format!("{name} was overwritten by {by}, with bytes that run on behind {array}")
            }
            Evidence::OverPointer => {
                format!("{name} held a pointer until {by} copied something else over it")
            }
            Evidence::First => {
                let value = self.value(link, Some(&write.new)).0;
                format!("{name} was set to {value} by {by}, which is where that value first appears")
            }
        }
    }

    fn doubt(&self, doubt: Doubt, link: Option<&Link>) -> (String, Option<String>) {
        let name = link.map(name_of).unwrap_or_default();
        let by = link.and_then(Link::write).map(writer).unwrap_or_default();
        let other_value = "ask about a variable that looks wrong, with `tripline why EXPR`";
        let (reason, hint) = match doubt {
            Doubt::NoSuspect => (self.no_suspect(), other_value),
            Doubt::Unasked => ("the chain could not be followed to its end".into(), "raise --runs"),
            Doubt::Unwritten => (
                format!("nothing wrote {name}: it still has its first value, so it may never have been set"),
                "",
            ),
            Doubt::Unexplained => {
                (format!("{name} was changed by another program, a device or a mapped file"), "")
            }
            Doubt::Allocator if by.starts_with("free") => {
                (format!("{name} was read after its block was freed, by {by}"), "")
            }
            Doubt::Allocator => (format!("nothing wrote {name} after its block was handed out, by {by}"), ""),
            Doubt::Leftover => (
                format!(
                    "nothing wrote {name} after its block was handed out: the value is left from an earlier use"
                ),
                "",
            ),
            Doubt::NotUnderstood => (
                format!("the chain breaks at {by}: where its value came from could not be followed"),
                other_value,
            ),
            Doubt::Local => {
                let from = link.and_then(Link::facts).and_then(|facts| facts.constant_site.clone());
                (
                    from.map_or(format!("{name} only holds what {by} has worked out"), |it| {
                        format!("{name} only holds a constant from {it}")
                    }),
                    other_value,
                )
            }
            Doubt::Dangling => (
                format!(
                    "{name} pointed to memory when {by} set it, and that has been freed or unmapped since"
                ),
                "",
            ),
            Doubt::Ambiguous => ("more than one of these writes could be the bad one".into(), other_value),
            Doubt::SoundRecords => (
                "only the allocator wrote its records, so a block was probably freed twice, or was never one"
                    .into(),
                "",
            ),
        };
        (reason, (!hint.is_empty()).then(|| hint.into()))
    }

    fn no_suspect(&self) -> String {
        let Symptom { kind, trail, constant_site, leads, .. } = self.symptom;
        match (kind, trail.blocked_at, constant_site) {
            (Kind::Other, ..) => "no value in memory leads to this signal".into(),
            (_, Some(pc), _) => {
                format!("the value could not be followed back past the instruction at {pc:#x}")
            }
            _ if !trail.is_whole() => "the way to the failure could not be followed".into(),
            (.., Some(site)) if leads.iter().all(|lead| lead.load.role != super::slice::Role::Value) => {
                format!("the value was never in memory: it was made in {site}")
            }
            _ => "what the failure has read from memory looks sound, so the mistake is in how it was used"
                .into(),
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
