//! Shows that the checker can fail: each test spoils a faithful report in one way.

use super::checker::{Kind, check, compare_behaviour};
use super::operations::Writer;
use super::plan::{Condition, Home, Place, Race};
use super::report::{Hit, Report, Values};
use super::truth::{Cause, Memory, Stored, Truth, Write};

const ADDRESS: u64 = 0x1000;
const UNSEEN_SYSCALLS: &str = "Accesses by the kernel, as in read(2), are not seen.";

/// A one-byte place, its writes, and what tripline says of them.
struct Case {
    truth: Truth,
    report: Report,
    condition: Option<Condition>,
}

fn values(old: u8, new: u8) -> Values {
    Values { offset: 0, old: Some(vec![old]), new: Some(vec![new]), span: 0..1 }
}

impl Case {
    /// The place goes from 0 to 10 by a store, to 21 by a store, and to 30 by a system call. Each write is a hit.
    fn faithful() -> Self {
        let steps = [(Writer::Instruction, 0, 10), (Writer::Instruction, 10, 21), (Writer::Syscall, 21, 30)];
        let (mut truth, mut report) = (Truth::default(), Report::default());
        let end = Some((Cause::Exit, vec![30]));
        truth.memories.push(Memory { id: 1, cause: Cause::Start, parent: None, address: ADDRESS, end });
        for (step, (writer, old, new)) in steps.into_iter().enumerate() {
            let (name, start) =
                (if writer == Writer::Syscall { "read" } else { "mov" }, 10 * (step as u64 + 1));
            let (time, bytes) = (start..start + 1, vec![Some(Stored { before: None, after: Some(new) })]);
            let (pid, tid) = (7, 7);
            truth.writes.push(Write {
                step,
                name,
                writer,
                pid,
                tid,
                memory: 1,
                is_in_vfork: false,
                time,
                offset: 0,
                bytes,
                counts: None,
            });
            report.hits.push(Hit {
                step: Some(step),
                pid,
                tid,
                address: ADDRESS,
                function: format!("op_{name}"),
                is_in_kernel: writer == Writer::Syscall,
                is_undecided: false,
                doubts_mask: false,
                values: values(old, new),
            });
        }
        (report.is_complete, report.is_traced, report.backends) = (true, true, vec!["registers".into()]);
        Self { truth, report, condition: None }
    }

    fn add_gap(&mut self, kind: &str) {
        self.report.gaps.push((kind.into(), String::new()));
        self.report.is_complete = false;
    }

    fn add_change(&mut self, old: u8, new: u8) {
        self.report.changes.push(values(old, new));
        self.report.is_complete = false;
    }

    fn faults(&self) -> Vec<Kind> {
        let place = Place { home: Home::Bss, offset: 4096, element_size: 1, elements: 1 };
        check(place, self.condition, &self.truth, &self.report)
            .faults
            .iter()
            .map(|fault| fault.kind)
            .collect()
    }
}

fn faults_after(spoil: impl FnOnce(&mut Case)) -> Vec<Kind> {
    let mut case = Case::faithful();
    spoil(&mut case);
    case.faults()
}

#[test]
fn a_faithful_report_passes_also_with_unknown_values() {
    assert_eq!(faults_after(|_| {}), []);
    assert_eq!(
        faults_after(|case| case.report.hits[1].values = Values { span: 0..1, ..Values::default() }),
        []
    );
}

#[test]
fn a_dropped_hit_fails_unless_it_is_counted_as_lost() {
    let mut case = Case::faithful();
    case.report.hits.remove(0);
    assert_eq!(case.faults(), [Kind::MissedWrite]);
    case.report.lost = 1;
    assert_eq!(case.faults(), [Kind::FalselyComplete]);
    case.report.is_complete = false;
    assert_eq!(case.faults(), []);
    case.report.hits.remove(0);
    assert_eq!(case.faults(), [Kind::MissedWrite]);
}

#[test]
fn a_wrong_value_or_writer_fails() {
    assert_eq!(faults_after(|case| case.report.hits[1].values = values(0, 21)), [Kind::WrongValue]);
    assert!(faults_after(|case| case.report.hits[1].values = values(10, 30)).contains(&Kind::WrongValue));
    assert_eq!(faults_after(|case| case.report.hits[1].tid = 8), [Kind::WrongWriter]);
    assert_eq!(faults_after(|case| case.report.hits[1].is_in_kernel = true), [Kind::WrongWriter]);
}

#[test]
fn a_hit_or_a_change_without_a_write_fails() {
    let copy_of_first =
        |step| move |case: &mut Case| case.report.hits.push(Hit { step, ..case.report.hits[0].clone() });
    assert_eq!(faults_after(copy_of_first(Some(9))), [Kind::FalseHit]);
    assert_eq!(faults_after(copy_of_first(None)), [Kind::FalseHit]);
    assert_eq!(faults_after(copy_of_first(Some(0))), [Kind::RepeatedHit]);
    assert_eq!(faults_after(|case| case.add_change(10, 21)), [Kind::FalseChange]);
    assert_eq!(faults_after(|case| case.report.is_mapped_over = true), [Kind::FalseWarning]);
    assert_eq!(faults_after(|case| case.add_change(10, 99)), [Kind::WrongValue]);
}

#[test]
fn a_scan_gap_excuses_missing_hits_but_no_lasting_difference() {
    let mut case = Case::faithful();
    case.report.hits.clear();
    case.add_gap("scan");
    assert_eq!(case.faults(), [Kind::MissedWrite; 3], "the place was never scanned");
    case.report.backends = vec!["scan".into()];
    assert_eq!(case.faults(), [Kind::MissedDifference]);
    case.add_change(0, 21);
    assert_eq!(case.faults(), [Kind::MissedDifference]);
    case.add_change(21, 30);
    assert_eq!(case.faults(), []);
}

#[test]
fn a_blind_spot_for_system_calls_excuses_no_store_and_no_lasting_difference() {
    let mut case = Case::faithful();
    case.report.blind_spots.push(UNSEEN_SYSCALLS.into());
    case.report.hits.pop();
    assert_eq!(case.faults(), [Kind::MissedDifference]);
    case.add_change(21, 30);
    assert_eq!(case.faults(), []);
    case.report.hits.pop();
    assert_eq!(case.faults(), [Kind::MissedWrite]);
}

#[test]
fn a_gap_of_another_kind_excuses_nothing() {
    for kind in ["process", "thread", "call", "object"] {
        let mut case = Case::faithful();
        case.report.hits.remove(0);
        case.report.is_traced = false;
        case.add_gap(kind);
        assert_eq!(case.faults(), [Kind::MissedWrite], "{kind}");
    }
}

#[test]
fn a_condition_decides_which_writes_are_hits() {
    let mut case = Case::faithful();
    case.condition = Some(Condition::NewIsOdd);
    assert_eq!(case.faults(), [Kind::WrongVerdict; 2]);
    case.report.hits.pop();
    case.report.hits[0].is_undecided = true;
    assert_eq!(case.faults(), []);
    case.report.hits.pop();
    assert_eq!(case.faults(), [Kind::MissedWrite]);
}

#[test]
fn racing_additions_may_come_in_any_order_but_each_adds_once() {
    let race_shown_as = |first: (u8, u8), second: (u8, u8)| {
        faults_after(|case| {
            case.truth.writes.pop();
            case.report.hits.pop();
            for (write, (hit, (old, new))) in
                case.truth.writes.iter_mut().zip(case.report.hits.iter_mut().zip([first, second]))
            {
                (write.time, write.bytes) = (10..20, vec![Some(Stored { before: None, after: None })]);
                write.counts = Some((Race { id: 0, first_value: 0, writes: 2 }, 1));
                hit.values = values(old, new);
            }
        })
    };
    assert_eq!(race_shown_as((1, 2), (0, 1)), []);
    assert_eq!(race_shown_as((0, 1), (0, 1)), [Kind::WrongValue]);
    assert_eq!(race_shown_as((0, 2), (2, 2)), [Kind::WrongValue]);
}

#[test]
fn a_write_that_the_program_did_not_log_is_noticed() {
    assert_eq!(
        faults_after(|case| case.truth.memories[0].end = Some((Cause::Exit, vec![31]))),
        [Kind::BadTruth]
    );
}

#[test]
fn changed_output_or_status_fails() {
    let kind = |watched| compare_behaviour((3, "a\nb\n"), watched).map(|fault| fault.kind);
    assert_eq!(kind((3, "a\nb\n")), None);
    assert_eq!([(3, "a\nc\n"), (3, "a\n"), (0, "a\nb\n")].map(kind), [Some(Kind::ChangedOutput); 3]);
}
