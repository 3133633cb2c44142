use super::*;
use crate::testing::seeded;
use proptest::prelude::*;
use std::collections::BTreeSet;

fn bytes_of(slots: impl IntoIterator<Item = AddrRange>) -> BTreeSet<u64> {
    slots.into_iter().flat_map(|slot| slot.addr.get()..slot.end().get()).collect()
}

fn is_legal(rules: SlotRules, slot: AddrRange) -> bool {
    if rules.any_run {
        slot.len > 0 && slot.addr.misalignment(8) + slot.len <= 8
    } else {
        slot.len.is_power_of_two() && slot.len <= rules.word && slot.addr.misalignment(slot.len) == 0
    }
}

fn any_rules() -> impl Strategy<Value = SlotRules> {
    prop::sample::select(vec![SlotRules::X86_64, SlotRules::AARCH64, SlotRules::ARM])
}

fn any_needs() -> impl Strategy<Value = Vec<Need<usize>>> {
    let access = prop::sample::select(vec![Access::Write, Access::Write, Access::Read]);
    let need = |(purpose, (addr, len, access, holds))| Need {
        purpose,
        bytes: AddrRange { addr: Addr::new(addr), len },
        access,
        modes: Modes::USER,
        holds,
        shareable: true,
    };
    prop::collection::vec((0..40u64, 1..12u64, access, any::<bool>()), 1..7)
        .prop_map(move |wanted| wanted.into_iter().enumerate().map(need).collect())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_count_is_that_of_the_cover(rules in any_rules(), addr in 0..64u64, len in 0..300u64) {
        let bytes = AddrRange { addr: Addr::new(addr), len };
        prop_assert_eq!(rules.count(bytes), rules.cover(bytes).count() as u64);
    }

    #[test]
    fn a_plan_covers_exactly_what_is_needed_with_legal_slots(rules in any_rules(), needs in any_needs()) {
        let planned = plan(rules, &needs);
        prop_assert!(planned.iter().all(|breakpoint| is_legal(rules, breakpoint.slot)));
        prop_assert!(rules.read_only || planned.iter().all(|breakpoint| breakpoint.access != Access::Read));
        let covered = bytes_of(planned.iter().map(|breakpoint| breakpoint.slot));
        prop_assert_eq!(covered, bytes_of(needs.iter().map(|need| need.bytes)));
        for need in &needs {
            let own: Vec<_> = planned.iter().filter(|breakpoint| breakpoint.purposes.contains(&need.purpose)).collect();
            prop_assert!(bytes_of([need.bytes]).is_subset(&bytes_of(own.iter().map(|breakpoint| breakpoint.slot))));
            prop_assert!(own.iter().all(|breakpoint| breakpoint.slot.overlaps(need.bytes)));
            prop_assert!(own.iter().all(|breakpoint| breakpoint.holds == own[0].holds && breakpoint.holds >= need.holds));
        }
    }
}
