//! The records that end an investigation: the links that the judge has chosen, and then the verdict. A verdict
//! without a culprit says what the links show and why they end.

use super::links::{Narrator, name_of};
use super::setback::verdict_of_setback;
use crate::model::{Record, Verdict};
use crate::why::proofs::{
    ChainEnd, Evidence, Judgement, Link, LoadRole, Symptom, SymptomKind, judge, provenance,
};
use crate::why::questions::question::Setback;

impl Narrator<'_> {
    /// The links, and then the verdict. `setback` is what has kept the chain from being followed further.
    pub fn records(&self, setback: Option<Setback>) -> Vec<Record> {
        let (Judgement { line, outcome }, runs) = (judge(self.chain), self.runs.runs);
        let replays = self.runs.replays;
        let (shown, last) = (self.watched(&line), line.last().map(|&index| &self.chain.links[index]));
        let verdict = match (&outcome, last, setback) {
            (Ok(evidence), Some(link), setback) => {
                let (command, needs) = self.watch_command(link);
                let mut hints = Vec::new();
                if *evidence == Evidence::LastWrite {
                    hints.extend(self.sources_of_asked_bytes());
                    if setback.is_some() {
                        hints.push("its value could not be followed further back".into());
                    }
                }
                hints.extend(needs.map(String::from));
                let (reason, hint) =
                    (self.accusation(link, evidence), (!hints.is_empty()).then(|| hints.join("; ")));
                Record::Verdict(Verdict { found: true, reason, runs, replays, hint, command })
            }
            (_, _, Some(setback)) => verdict_of_setback(self.request, &setback, self.runs),
            _ => {
                let end = outcome.clone().err().unwrap_or(ChainEnd::Unasked);
                let reason = self.without_proof(end, last, !shown.is_empty());
                let hint =
                    "to see who last wrote a variable that looks wrong, run `tripline why EXPR -- COMMAND`";
                let hint = self.request.expr.is_none().then(|| hint.into());
                Record::Verdict(Verdict { found: false, reason, runs, replays, hint, command: None })
            }
        };
        let origin = |&index: &usize| {
            let evidence = if shown.last() == Some(&index) { outcome.as_ref().ok() } else { None };
            Record::Origin(self.origin(index, evidence).into())
        };
        shown.iter().map(origin).chain([verdict]).collect()
    }

    /// The links among `line` that some run has watched.
    fn watched(&self, line: &[usize]) -> Vec<usize> {
        line.iter().copied().filter(|&index| self.chain.links[index].last_write.is_some()).collect()
    }

    /// A hint with the copies that came before the last write to EXPR, if there were any.
    fn sources_of_asked_bytes(&self) -> Option<String> {
        let line = self.watched(&provenance(self.chain).0);
        let accounts: Vec<String> = line.iter().map(|&index| self.account(index)).collect();
        (line.len() > 1).then(|| format!("where the value came from: {}", accounts.join("; ")))
    }

    /// The verdict's reason for a chain that has no culprit, and ends at `link`.
    fn without_proof(&self, end: ChainEnd, link: Option<&Link>, has_links: bool) -> String {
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
            SymptomKind::Heap => "where the values came from that the allocator read",
            // That test may be the abort path's own, and have nothing to do with the cause.
            SymptomKind::Test => "where the value came from that was tested last before the signal",
            _ if end == ChainEnd::NoSuspect => "where the values came from that were read on the way",
            _ => "where the value came from",
        };
        let mut parts = vec!["no write is proven wrong".to_owned()];
        if has_links {
            parts.push(format!("the chain shows {shown}"));
        }
        parts.extend(detail);
        parts.join("; ")
    }

    /// Why no load is known to hold the bad value, if the symptom tells.
    fn no_suspect(&self) -> Option<String> {
        let Symptom { kind, trail, constant_site, reads, .. } = self.symptom;
        let has_value_load = reads.iter().any(|read| read.load.role == LoadRole::Value);
        match (kind, trail.blocked_at, constant_site) {
            (SymptomKind::Other, ..) => Some("this kind of failure is not followed back to a value".into()),
            (_, Some(pc), _) => {
                Some(format!("the value could not be followed back past the instruction at {pc:#x}"))
            }
            _ if !trail.is_whole() => Some("the way to the failure could not be followed".into()),
            (.., Some(site)) if !has_value_load => Some(format!("the value was made in {site}")),
            _ => None,
        }
    }
}
