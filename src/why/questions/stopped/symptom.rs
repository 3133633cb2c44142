//! From a failure to the values that it came of: a bad address, a bad jump, or the test before an abort.

use super::lead::Lead;
use super::path::{Fate, Known, Step, little_endian};
use super::rewind::Trail;
use super::runtime;
use super::scene::Scene;
use super::slice::{Load, Role, Seed};
use crate::arch::{self, Cell, Control, Lane};
use crate::explain;
use crate::model::{Addr, AddrRange, Crash, Layout, Record};
use crate::session::{Crashed, Whereabouts};

/// How far below the stack pointer a return address may have been, where it is not popped by the return.
const MAX_FRAME_WORDS: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A load or store. `is_mapped` says that there is memory, and it does not allow that.
    Access {
        is_mapped: bool,
    },
    Jump,
    Return,
    Canary,
    /// The allocator has aborted or faulted.
    Heap,
    /// Some test has failed.
    Test,
    /// The user has asked for it.
    Value,
    /// No value is at fault.
    Other,
}

#[derive(Clone)]
pub struct Symptom {
    pub kind: Kind,
    pub record: Record,
    pub trail: Trail,
    pub leads: Vec<Lead>,
    /// The place of a constant that is all there is to the value.
    pub constant_site: Option<String>,
    /// For a value that was asked for.
    pub layout: Option<Layout>,
}

struct Cause {
    kind: Kind,
    words: String,
    trail: Trail,
}

impl Symptom {
    pub fn of_crash(scene: &mut Scene, crashed: &Crashed) -> Self {
        let pc = scene.frames().first().map_or(Addr::NULL, |frame| frame.step.pc);
        let stack = scene.stack(pc);
        let allocator = runtime::allocator_in(&stack);
        let cause = if crashed.is_fault { fault(scene, crashed) } else { abort(scene) };
        let Cause { mut kind, words, trail } =
            cause.unwrap_or(Cause { kind: Kind::Other, words: String::new(), trail: Trail::of_nothing() });
        let mut leads = scene.leads(&trail, allocator.is_some());
        if allocator.is_some() && kind != Kind::Other {
            kind = Kind::Heap;
            leads.extend(sizes_beside(scene, &leads));
        }
        let helper = allocator.or_else(|| crashed.is_fault.then(|| super::write::routine(scene, &stack))?);
        let (signal, site) = (&crashed.crash.signal, runtime::site(&stack));
        let note = match helper {
            _ if kind == Kind::Return
                && stack.frames.len() == 1
                && stack.frames.iter().all(|it| it.module.is_none()) =>
            {
                format!("{signal}{words}")
            }
            _ if stack.frames.first().is_some_and(|it| it.module.is_none()) && stack.frames.len() > 1 => {
                format!("{signal} in {}{words}", runtime::site(&scene.stack_at(scene.frames()[1].step)))
            }
            Some(helper) => format!("{signal} in {helper}, called from {site}{words}"),
            None => format!("{signal} in {site}{words}"),
        };
        let record = Record::Crash(
            Crash { note: Some(note), last_writes: Vec::new(), ..crashed.crash.clone() }.into(),
        );
        Self { kind, record, constant_site: constant_site(scene, &trail), trail, leads, layout: None }
    }

    /// `record` shows the value, which is at `whereabouts` in frame `index`.
    pub fn of_value(scene: &mut Scene, record: Record, (index, whereabouts): (usize, Whereabouts)) -> Self {
        let (trail, layout) = match whereabouts {
            Whereabouts::Memory(range, layout) => {
                (Trail::of_bytes(range, scene.memory().vector(range)), Some(layout))
            }
            Whereabouts::Register(number) => {
                let cell = number
                    .checked_sub(arch::FIRST_VECTOR)
                    .map_or(Cell::General(number as u8), |it| Cell::Vector(it as u8));
                let newest = if index == 0 { pending(scene) } else { scene.call_in(index) };
                (
                    newest.map_or_else(Trail::of_nothing, |it| {
                        follow(scene, it, &[Seed::Input(Lane::low(cell, 8))])
                    }),
                    None,
                )
            }
        };
        let mut leads = scene.leads(&trail, false);
        leads.extend(
            trail
                .slice
                .loads
                .first()
                .filter(|_| leads.is_empty() && layout.is_some())
                .map(|it| scene.lead(it.clone(), false)),
        );
        Self { kind: Kind::Value, record, constant_site: constant_site(scene, &trail), trail, leads, layout }
    }
}

fn constant_site(scene: &mut Scene, trail: &Trail) -> Option<String> {
    let pc = *trail.slice.constants.first()?;
    Some(runtime::site(&scene.stack_at(explain::Step { pc, is_return: false, frame_address: None })))
}

/// A chunk's size says how the word before it is read, so it may be the one that is damaged.
fn sizes_beside(scene: &Scene, leads: &[Lead]) -> Vec<Lead> {
    let size_of = |lead: &Lead| {
        let addr = match &lead.load.value {
            _ if lead.load.role != Role::Value => return None,
            _ if lead.is_metadata => lead.load.range.addr + 8,
            Some(pointer) if lead.points_somewhere => Addr::new(little_endian(pointer)).wrapping_sub(8),
            _ => return None,
        };
        let range = AddrRange { addr, len: 8 };
        let is_new =
            addr.misalignment(16) == 8 && leads.iter().all(|other| !other.load.range.overlaps(range));
        let load = Load {
            range,
            value: scene.memory().vector(range),
            role: Role::Address,
            later_stores: 0,
            ..lead.load.clone()
        };
        is_new.then(|| Lead { is_metadata: true, ..scene.lead(load, false) })
    };
    leads.iter().filter_map(size_of).collect()
}

/// The instruction that the innermost frame is at.
fn pending(scene: &Scene) -> Option<Step> {
    let registers = scene.frames().first()?.registers;
    Some(Step::new(scene.code().operation_at(registers.pc_addr())?, Fate::Pending, scene.known(&registers)))
}

/// A constant that the function has put into its own variable is worth naming as a write.
fn follow(scene: &Scene, newest: Step, seeds: &[Seed]) -> Trail {
    let trail = scene.trail(newest.clone(), Known::default(), seeds, true);
    let is_constant = trail.is_whole() && trail.slice.loads.iter().all(|load| load.role != Role::Value);
    if is_constant && trail.slice.has_spill && !trail.slice.has_counter {
        scene.trail(newest, Known::default(), seeds, false)
    } else {
        trail
    }
}

fn fault(scene: &Scene, crashed: &Crashed) -> Option<Cause> {
    let Some(step) = pending(scene) else { return lost_jump(scene) };
    let (operation, fault_addr) = (step.operation.clone(), crashed.crash.fault_addr);
    let inputs = |lanes: &[Lane]| lanes.iter().copied().map(Seed::Input).collect::<Vec<_>>();
    if crashed.signal == libc::SIGFPE && !operation.subject.is_empty() {
        return Some(Cause {
            kind: Kind::Test,
            words: ", in a division".into(),
            trail: follow(scene, step, &inputs(&operation.subject)),
        });
    }
    if operation.control == Control::Trap {
        return Some(Cause {
            kind: Kind::Test,
            words: ", at a trap".into(),
            trail: follow(scene, step, &[Seed::Decision]),
        });
    }
    let is_bad = |&index: &u8| {
        step.access(index).is_some_and(|bytes| match fault_addr {
            Some(addr) => bytes.contains(arch::untagged(addr)),
            None => scene.mapping(bytes.addr).is_none(),
        })
    };
    let indexes = 0..operation.accesses.len() as u8;
    let is_jump = matches!(operation.control, Control::Return | Control::Call(None) | Control::Jump(None));
    // With no other sign, the access needs an alignment that it does not have.
    match indexes.clone().find(is_bad).or(indexes.take(1).next().filter(|_| !is_jump)) {
        Some(index) => bad_access(scene, step, index),
        None => bad_jump(scene, step),
    }
}

fn bad_access(scene: &Scene, step: Step, index: u8) -> Option<Cause> {
    let (access, bytes) = (step.operation.accesses[usize::from(index)], step.access(index)?);
    let form = access.address?;
    let is_mapped = scene.has_memory_at(bytes.addr);
    // A read there may come of a damaged stack pointer, and a write above a sound one of an overrun.
    let is_at_stack_end =
        |sp: Addr| sp.abs_diff(bytes.addr) < 4096 && (bytes.addr < sp || !scene.has_memory_at(sp));
    if access.writes && step.before.stack_pointer().is_some_and(is_at_stack_end) {
        return Some(Cause {
            kind: Kind::Other,
            words: ": the stack is used up".into(),
            trail: Trail::of_nothing(),
        });
    }
    let registers = form.base.into_iter().chain(form.index).filter(|&it| Some(it) != arch::THREAD_BASE);
    let seeds: Vec<Seed> = registers.map(|number| Seed::Input(Lane::general(number))).collect();
    let (verb, before) = (if access.writes { "writing" } else { "reading" }, step.before);
    let trail = follow(scene, step, &seeds);
    let named_base = form.base.and_then(|register| {
        let base = before.get(register)?;
        Some((scene.pointer_called(&trail.path, register, Addr::new(base))?, base))
    });
    let words = match named_base {
        Some((name, base)) if bytes.addr.get().abs_diff(base) < 4096 => {
            format!(", {verb} through `{name}`, which is {base:#x}")
        }
        _ => format!(", {verb} at {:#x}", bytes.addr),
    };
    Some(Cause { kind: Kind::Access { is_mapped }, words, trail })
}

fn bad_jump(scene: &Scene, step: Step) -> Option<Cause> {
    let (operation, is_return) = (step.operation.clone(), step.operation.control == Control::Return);
    let seeds = [Seed::Input(*operation.subject.first()?)];
    let trail = if is_return {
        scene.trail(step, Known::default(), &seeds, false)
    } else {
        follow(scene, step, &seeds)
    };
    let target = trail.path.steps()[0]
        .value(operation.subject[0])
        .map_or("a bad address".into(), |it| format!("{it:#x}"));
    let (kind, verb) = if is_return { (Kind::Return, "returning to") } else { (Kind::Jump, "calling") };
    Some(Cause { kind, words: format!(", {verb} {target}"), trail })
}

/// The thread is where there is no code.
fn lost_jump(scene: &Scene) -> Option<Cause> {
    let registers = scene.frames().first()?.registers;
    let Some(call) = scene.call_in(1) else {
        let words = if arch::LINK_REGISTER.is_some() { MAX_FRAME_WORDS } else { 1 };
        let mut below = (1..=words).map(|back| arch::stack_pointer(&registers).wrapping_sub(8 * back));
        let addr = below.find(|&addr| {
            scene.memory().word(addr).map(arch::code_address) == Some(arch::code_address(registers.pc))
        })?;
        let range = AddrRange { addr, len: 8 };
        let trail = Trail::of_bytes(range, scene.memory().vector(range));
        return Some(Cause {
            kind: Kind::Return,
            words: format!(" after a return to {:#x}", registers.pc),
            trail,
        });
    };
    let now = scene.known(&registers);
    let jumps = scene.code().tail_calls_between(&call.operation, registers.pc_addr());
    let at_jump = jumps
        .into_iter()
        .filter(|it| it.control == Control::Jump(None))
        .map(|it| Step::new(it, Fate::Pending, now));
    let mut before = now;
    before.0[usize::from(arch::STACK_POINTER)] = call.before.get(arch::STACK_POINTER);
    let goes_there = |step: &Step| {
        let target = step.operation.subject.first().and_then(|&lane| match lane.cell {
            Cell::Memory(index) => scene.memory().word(step.access(index)?.addr),
            _ => step.value(lane),
        });
        target == Some(registers.pc)
    };
    bad_jump(scene, at_jump.chain([Step { before, ..call }]).find(goes_there)?)
}

/// The frames of the runtime that never return come first, and the test is in the one after them.
fn abort(scene: &mut Scene) -> Option<Cause> {
    let (mut decider, mut is_in_runtime) = (None, true);
    for (index, frame) in scene.frames().to_vec().into_iter().enumerate() {
        let named = scene.stack_at(frame.step);
        // A sanitizer tests its own flags before it aborts, and those say nothing about the program.
        if is_in_runtime && named.frames.iter().any(runtime::is_sanitizer) {
            return None;
        }
        is_in_runtime &= named.frames.iter().next_back().is_some_and(runtime::is_runtime);
        let Some(function) = scene.code().function_at(frame.step.code()) else { break };
        // A helper of the program's own may print a message first.
        if !function.can_return() && (is_in_runtime || decider == Some(index) && !function.has_branch()) {
            decider = Some(index + 1);
        } else if !is_in_runtime {
            break;
        }
    }
    let call = scene.call_in(decider?)?;
    let message = scene.abort_message().filter(|it| !it.is_empty());
    let is_canary = scene.code().callee_name(&call.operation).is_some_and(|it| it.contains("stack_chk_fail"))
        || message.as_ref().is_some_and(|it| it.contains("stack smashing"));
    let words = message
        .map(|it| format!(": {}", it.find("Assertion").map_or(&*it, |at| &it[at..])))
        .unwrap_or_default();
    if !is_canary {
        return Some(Cause { kind: Kind::Test, words, trail: follow(scene, call, &[Seed::Decision]) });
    }
    let mut trail = scene.trail(call, Known::default(), &[Seed::Decision], false);
    trail.slice.loads.retain(|load| load.role == Role::Value && scene.owner_of(load.range.addr).is_some());
    Some(Cause { kind: Kind::Canary, words, trail })
}
