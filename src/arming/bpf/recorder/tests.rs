use super::*;
use crate::model::{Access, Addr, AddrRange, Modes, SpaceId, Term, Tid, ValueId, WatchId};
use crate::plan::{Filter, Response};
use crate::target::{Memory, ThreadInfo};

#[test]
fn a_program_that_the_kernel_refuses_leaks_no_cell() {
    let Ok(mut recorder) = Recorder::new(false) else {
        return crate::testing::skip("BPF maps need CAP_BPF");
    };
    let slot = AddrRange { addr: Addr::new(0x1_0000), len: 8 };
    let breakpoint = Rc::new(Breakpoint {
        slot,
        access: Access::Write,
        modes: Modes::USER,
        response: Response::Record,
        // More than a record can hold, so the verifier refuses the program.
        capture: AddrRange { len: 31_900, ..slot },
        filter: Some(Filter { condition: Some(Term::Const(1)), changed_only: false, own_bits: None }),
        value: Some(ValueId::of(WatchId { row: 0, number: 1 }, SpaceId(1), slot.addr, None)),
        loads: Vec::new(),
        is_kretprobe: false,
    });
    let (context, thread, free) = (Context::Thread(Tid(0)), ThreadInfo::default(), recorder.cells.free());
    let insertion = Insertion {
        context,
        thread,
        id: BreakpointId(1),
        breakpoint: &breakpoint,
        inherit: None,
        memory: &Memory::default(),
    };
    assert!(
        matches!(recorder.insert(&insertion), Err(Refusal::Explained(error)) if error.message().contains("BPF"))
    );
    assert_eq!(recorder.cells.free(), free);
}
