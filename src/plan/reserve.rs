//! The slots that a place will take, known before its address is; and what to say when they are too many.

use super::slots::{Need, demand, plan};
use crate::arch::SlotRules;
use crate::model::{
    Access, Addr, AddrRange, Backend, Environment, Error, ErrorKind, Hooked, Input, Kind, Lifecycle, Modes,
    Placed, Rank, SizeSource, Term, Type, plural,
};
use crate::sizer::Place;
use crate::spec::{Spec, Subject};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Data,
    Pointer,
    /// A breakpoint that tells when the place comes to be.
    Hook,
}

/// Stands in for what is not known yet with well-aligned addresses that collide with nothing.
struct Imagined(u64);

impl Environment for Imagined {
    fn input(&self, _: Input) -> Option<u64> {
        Some(self.0)
    }

    fn load(&self, addr: Addr, len: u8) -> Option<u128> {
        Some(if len < 4 {
            0
        } else {
            (self.0 + (addr.get().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 52 << 16)).into()
        })
    }
}

/// What one thread needs for `place`. Each `watch` imagines different addresses.
pub fn reservation(place: &Place, watch: u32, modes: Modes, pinned: bool) -> Vec<Need<(u32, Role)>> {
    let imagined = Imagined(1 << 60 | u64::from(watch) << 32);
    let need = |role, term: &Term, len, access, modes| {
        let bytes = AddrRange { addr: term.address(&imagined).unwrap_or(Addr::NULL), len };
        Need { purpose: (watch, role), bytes, access, modes, holds: false, shareable: true }
    };
    let hooks = place.sites.iter().filter_map(|site| Some(site.call.as_ref()?.hook)).chain(place.resolver);
    let mut needs: Vec<_> =
        hooks.map(|hook| need(Role::Hook, &hook.into(), 1, Access::Execute, Modes::USER)).collect();
    for site in place.sites.iter().take(if place.is_in_frames() || place.lifecycle.is_some() {
        1
    } else {
        usize::MAX
    }) {
        needs.push(need(Role::Data, &site.addr, place.len, place.access, modes));
        let in_moving_stack = site.call.as_ref().is_some_and(|call| call.moving_stack.is_some());
        if in_moving_stack && site.addr.uses(|input| input == Input::FrameAddress) && !pinned {
            needs.push(need(Role::Pointer, &Term::Input(Input::Tid), 8, Access::Write, modes));
        }
        let pointers = site.addr.pointers().into_iter().filter(|_| !pinned && place.lifecycle.is_none());
        needs.extend(
            pointers.map(|(addr, field)| need(Role::Pointer, addr, field.len.into(), Access::Write, modes)),
        );
    }
    needs
}

/// The same for a place in objects, which take what slots their hooks leave.
pub fn reservation_of_hooks(lifecycle: &Lifecycle, watch: u32) -> Vec<Need<(u32, Role)>> {
    let needed = lifecycle.hooked.iter().filter(|it| it.enters_by_register() && it.rank == Rank::Needed);
    // A thread returns from one call at a time, so all watches share that slot.
    let returns = lifecycle.hooked.iter().any(Hooked::returns_by_register).then_some(Addr::new(1));
    let need = |addr| Need {
        purpose: (watch, Role::Hook),
        bytes: AddrRange { addr, len: 1 },
        access: Access::Execute,
        modes: Modes::USER,
        holds: false,
        shareable: true,
    };
    needed.map(|hooked| hooked.addr).chain(returns).map(need).collect()
}

/// A gap is only an upper bound, so one that does not fit in `free` slots is cut to its first word.
/// Gives the sentence that says so, without its full stop.
pub fn shrink_estimate(place: &mut Place, label: &str, rules: SlotRules, free: u64) -> Option<String> {
    let needs = reservation(place, 0, Modes::USER, true);
    let bytes = needs.iter().find(|need| need.purpose.1 == Role::Data)?.bytes;
    if place.size_source != SizeSource::Gap || place.access == Access::Execute || rules.count(bytes) <= free {
        return None;
    }
    let (gap, len) = (place.len, place.len.min(rules.word - bytes.addr.misalignment(rules.word)));
    (place.len, place.layout) = (len, Type::untyped(len).into());
    Some(format!(
        "Only the first {len} bytes of `{label}` are watched; \
         the gap to the next symbol allows for up to {gap}"
    ))
}

fn origin_of(spec: &Spec) -> String {
    spec.origin().map(|origin| format!("@{origin}")).unwrap_or_default()
}

/// `place` as it is shown. Where its address varies, `addr` is the present one, if any.
pub fn describe(
    place: &Place,
    spec: &Spec,
    watch: u32,
    rules: SlotRules,
    pinned: bool,
    addr: Option<Addr>,
) -> Placed {
    let needs = reservation(place, watch, Modes::USER, pinned);
    let (data, execute) = demand(&plan(rules, &needs));
    let bytes = AddrRange { addr: addr.unwrap_or(Addr::NULL), len: place.len };
    // Pieces that share a site cannot be told apart in a slot.
    let piece_slots = rules.count(AddrRange { len: place.layout.byte_len(), ..bytes });
    let pieces = if place.has_piece_sites() { 0 } else { place.shape.count() };
    let data = if pieces > 1 { pieces.saturating_mul(piece_slots).max(rules.data_slots + 1) } else { data };
    let (slots_needed, slots_available) = match (place.access, rules.execute_slots) {
        (Access::Execute, available) => {
            (execute + u64::from(spec.at_returns), available.unwrap_or(rules.data_slots))
        }
        (_, available) => {
            (data.max(piece_slots) + if available.is_none() { execute } else { 0 }, rules.data_slots)
        }
    };
    let slots = match addr {
        _ if place.access == Access::Execute => {
            needs.iter().filter(|n| n.purpose.1 == Role::Data).map(|n| n.bytes).collect()
        }
        Some(_) if rules.count(bytes) <= 64 && pieces <= 1 => rules.cover(bytes).collect(),
        _ => Vec::new(),
    };
    let pinned = pinned || place.lifecycle.is_some();
    let pointers = place.sites.iter().take(usize::from(!pinned)).flat_map(|site| site.addr.pointers());
    let scope = [(Input::ThreadPointer, "in each thread"), (Input::CpuOffset, "on each CPU")];
    let scope = scope.into_iter().find(|(input, _)| place.uses(*input)).map(|(_, scope)| scope);
    let scope = match &place.lifecycle {
        _ if spec.at_returns => Some("at each return"),
        Some(lifecycle) if lifecycle.after_free => Some("in each freed object"),
        Some(_) => Some("in each object"),
        None => scope,
    };
    Placed {
        watch,
        spec: spec.text().to_owned(),
        label: spec.label().to_owned(),
        whole_spec: match spec.subject {
            Subject::Address(addr) => format!("mem:{addr:#x}/{}", place.len),
            _ => {
                let len = spec.len.map(|len| format!("/{len}")).unwrap_or_default();
                format!("{}{}{len}", spec.label(), origin_of(spec))
            }
        },
        addr,
        len: place.len,
        shape: place.shape.clone(),
        needs_live_stack: false,
        moved: None,
        backend: (slots_needed <= slots_available).then_some(Backend::Registers),
        access: place.access,
        size_source: place.size_source,
        layout: place.layout.clone(),
        slots,
        pointer_slots: pointers.map(|(addr, field)| (addr.constant_address(), field.len.into())).collect(),
        slots_needed,
        slots_available,
        pinned: pinned && place.pointer_count() > 0,
        scope: scope.or(place.is_in_frames().then_some("in each call")).map(str::to_owned),
        notes: place.notes.clone(),
    }
}

/// The refusal of a place that alone needs more slots than there are, with specs that would fit.
pub fn too_large(placed: &Placed, spec: &Spec, rules: SlotRules) -> Error {
    let Placed { label, len, slots_needed, slots_available, .. } = placed;
    let addr = placed.addr.unwrap_or(Addr::NULL);
    let own = rules.count(AddrRange { addr, len: *len });
    let spare = slots_available.saturating_sub(slots_needed.saturating_sub(own));
    let (what, hint) = match placed.access {
        Access::Execute => (
            format!("has {slots_needed} copies"),
            "name one of them by FILE:LINE, or build with -fno-inline".into(),
        ),
        _ if !placed.shape.every.is_empty() && spare > 0 => {
            (format!("is {} places", placed.shape.count()), "watch single elements, or a short slice".into())
        }
        _ if spare == 0 => {
            ("is reached through too many pointers".into(), "add --pin, which follows no pointer".into())
        }
        _ => (
            format!("is {len} bytes"),
            format!("watch a part of it: {}", parts_that_fit(placed, spec, rules, spare).join("  or  ")),
        ),
    };
    let message = format!(
        "`{label}` {what} and needs {}, but there are {slots_available}",
        plural(*slots_needed, "slot")
    );
    spec.blame(Error::new(message).with_kind(ErrorKind::TooFewSlots).with_hint(hint))
}

fn parts_that_fit(placed: &Placed, spec: &Spec, rules: SlotRules, slots: u64) -> Vec<String> {
    let (addr, ty) = (placed.addr.unwrap_or(Addr::NULL), &placed.layout.ty);
    let fits = |&len: &u64| rules.count(AddrRange { addr, len }) <= slots;
    let reach = (1..=rules.reach(addr, slots).min(placed.len)).rfind(fits).unwrap_or(1);
    let origin = origin_of(spec);
    let access = spec.access.map(|access| format!(":{}", access.letters())).unwrap_or_default();
    let label = match spec.subject {
        Subject::Address(_) => format!("mem:{}", placed.label),
        _ => placed.label.clone(),
    };
    let base = if label.starts_with('*') { format!("({label})") } else { label.clone() };
    let mut parts: Vec<String> = match &ty.kind {
        _ if spec.len.is_some() => Vec::new(),
        Kind::Array { element, .. } if (1..=reach).contains(&element.size) => {
            let (base, first) =
                match base.rsplit_once('[').and_then(|(base, slice)| Some((base, slice.split_once("..")?.0)))
                {
                    Some((base, first)) => (base, first.parse().unwrap_or(0)),
                    None => (base.as_str(), 0),
                };
            let count = (1..=reach / element.size).rfind(|count| fits(&(count * element.size))).unwrap_or(1);
            vec![format!("{base}[{first}..{}]", first + count), format!("{base}[{first}]")]
        }
        _ => {
            let members = ty.visible_members().into_iter().filter(|member| {
                (1..=slots).contains(
                    &rules.count(AddrRange { addr: addr + member.offset, len: member.layout.byte_len() }),
                )
            });
            members.take(3).map(|member| format!("{base}.{}", member.name)).collect()
        }
    };
    for part in &mut parts {
        *part += &origin;
    }
    parts.push(format!("{label}{origin}/{reach}"));
    parts.into_iter().map(|part| part + &access).collect()
}
