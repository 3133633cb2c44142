//! Tests of the backward slice, on made-up operations that hold for every processor.
use super::*;
use crate::arch::{CellWrite, MemoryAccess, Operation};
use crate::why::proofs::path::KnownRegisters;

/// Two registers that no processor uses for its stack pointer, its frame pointer or a result.
const A: u8 = 2;
const B: u8 = 3;
const WORD: Lane = Lane::low(Cell::Memory(0), 8);

fn operation(to: Lane, formula: Formula) -> Operation {
    Operation { effects: [CellWrite { to, formula }].into_iter().collect(), ..Operation::default() }
}

fn accessing(base: Option<u8>, displacement: u64, operation: Operation) -> Operation {
    let (address, writes) =
        (Some(AddressForm { base, displacement, ..Default::default() }), operation.changes(WORD.cell));
    Operation {
        accesses: [MemoryAccess { address, width: 8, reads: !writes, writes }].into_iter().collect(),
        ..operation
    }
}

fn load(to: u8, base: Option<u8>, displacement: u64) -> Operation {
    accessing(base, displacement, operation(Lane::general(to), Formula::Copy(WORD)))
}

fn copy(to: u8, from: u8) -> Operation {
    operation(Lane::general(to), Formula::Copy(Lane::general(from)))
}

fn control(control: Control, subject: u8) -> Operation {
    Operation { control, subject: [Lane::general(subject)].into_iter().collect(), ..Operation::default() }
}

/// Slices a path on which the operations have run in this order, with 0x1000 in every register.
fn slice_of(operations: Vec<Operation>, criterion: Criterion, follows_spills: bool) -> Slice {
    let known = KnownRegisters([Some(0x1000); 32]);
    let mut path = CodePath::new(
        PathStep::new(Operation::default().into(), Execution::Pending, known),
        KnownRegisters::default(),
    );
    for operation in operations.into_iter().rev() {
        let execution =
            if operation.control == Control::Call(None) { Execution::Skipped } else { Execution::Ran };
        path.add_older(PathStep::new(operation.into(), execution, known));
    }
    slice(&path, &[criterion], follows_spills)
}

fn sources_of(register: u8, operations: Vec<Operation>) -> Slice {
    slice_of(operations, Criterion::Input(Lane::general(register)), true)
}

fn loads(slice: &Slice) -> Vec<(u64, LoadRole, bool)> {
    slice.loads.iter().map(|load| (load.range.addr.get(), load.role, load.is_copy)).collect()
}

#[test]
fn a_value_goes_back_through_moves_to_its_last_load_and_that_loads_pointer() {
    let slice = sources_of(
        A,
        vec![load(A, None, 8), load(B, None, 16), load(B, Some(B), 24), copy(A, B), load(B, None, 32)],
    );
    assert_eq!(loads(&slice), [(0x1018, LoadRole::Value, true), (16, LoadRole::Address, false)]);
    assert_eq!(slice.dead_ends, []);
}

#[test]
fn a_sum_is_no_copy_of_either_part() {
    let sum = Formula::Sum(AddressForm { base: Some(A), index: Some(B), ..Default::default() });
    let mut found =
        loads(&sources_of(A, vec![load(A, None, 8), load(B, None, 16), operation(Lane::general(A), sum)]));
    found.sort();
    assert_eq!(found, [(8, LoadRole::Value, false), (16, LoadRole::Value, false)]);
}

#[test]
fn only_the_bytes_that_are_left_of_a_load_count() {
    let low_half = operation(Lane::low(Cell::General(A), 4), Formula::Constant(0));
    let slice = sources_of(A, vec![load(A, None, 8), low_half]);
    assert_eq!((slice.loads[0].range, slice.constants.len()), (AddrRange { addr: Addr::new(12), len: 4 }, 1));
}

#[test]
fn a_spill_is_seen_through_unless_a_call_may_have_changed_it() {
    let stack = Some(arch::STACK_POINTER);
    let spill = || accessing(stack, 8, operation(WORD, Formula::Copy(Lane::general(B))));
    let through =
        |between| loads(&sources_of(A, vec![load(B, None, 64), spill(), between, load(A, stack, 8)]))[0].0;
    assert_eq!([through(copy(B, A)), through(control(Control::Call(None), B))], [64, 0x1008]);
}

#[test]
fn what_the_path_does_not_show_is_an_obstacle_and_no_guess() {
    let returned = sources_of(0, vec![load(0, None, 8), control(Control::Call(None), B)]);
    assert_eq!((loads(&returned), returned.dead_ends), (vec![], vec![DeadEnd::Call(1)]));
    assert_eq!(sources_of(A, vec![copy(A, B)]).dead_ends, [DeadEnd::Start]);
    assert_eq!(
        sources_of(A, vec![operation(Lane::general(A), Formula::Mix([].into_iter().collect()))]).dead_ends,
        [DeadEnd::Instruction(1)]
    );
}

#[test]
fn a_decision_comes_from_the_last_branch_and_the_one_before_only_guards() {
    let branch = |register| control(Control::Branch(Addr::NULL), register);
    let slice =
        slice_of(vec![load(A, None, 8), load(B, None, 16), branch(A), branch(B)], Criterion::Decision, false);
    assert_eq!(loads(&slice), [(16, LoadRole::Value, false), (8, LoadRole::Guard, false)]);
}
