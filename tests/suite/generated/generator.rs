//! Makes a plan from a seed.
//!
//! Every plan prints the same output in every run. To that end, steps that run at the same time write disjoint
//! bytes or race with their results unprinted, and bytes that vary, such as the time, are overwritten right away.
//! The plan also depends on the processor, because it uses only the instructions that this one has.

use super::operations::{self, ALIASES, COPIES, INTEGERS, Mask, Operation, STORES, SYSCALLS, Size};
use super::plan::{AREA_SIZE, Condition, Home, PAGE, Place, Plan, Race, Step};
use crate::support::Random;
use std::ops::Range;
use std::sync::LazyLock;

/// The bytes on each side of the place that the program's checksum covers.
const MARGIN: usize = 64;
/// Room for a signal frame with every vector register, and for the handler.
const ALTERNATE_STACK: usize = 5 * PAGE;

fn processor_has(feature: &str) -> bool {
    static CPUINFO: LazyLock<String> = LazyLock::new(|| std::fs::read_to_string("/proc/cpuinfo").unwrap());
    let flags = CPUINFO.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    flags.split(' ').any(|flag| flag == feature)
}

pub fn generate(seed: u64) -> Plan {
    let mut random = Random(Random(seed).next());
    let place = choose_place(&mut random);
    // In a short array, `new` is the whole array and not an element.
    let can_have_condition = place.elements == 1 || place.shows_parts();
    let limit = Condition::NewAbove(u64::MAX >> (65 - 8 * place.element_size));
    let condition = random.pick(&[limit, Condition::NewIsOdd, Condition::OldIsEven, Condition::Grows]);
    let mut generator = Generator { random, place, steps: Vec::new() };
    generator.image(Nesting::default());
    Plan { place, condition: can_have_condition.then_some(condition), steps: generator.steps }
}

fn choose_place(random: &mut Random) -> Place {
    use Home::{Bss, Data, Heap, Local, Mapping, Shared};
    let home = random.pick(&[Data, Data, Bss, Bss, Heap, Mapping, Mapping, Shared, Local, Local]);
    let element_size = random.pick(&[1, 2, 4, 4, 8, 8]);
    let length = random.pick(&[0, 0, 0, 0, 8, 16, 24, 56, 72, 200, 200, 1000, 4200, 9000]);
    let elements = (length / element_size).max(1);
    let length = elements * element_size;
    let boundary = 6 * PAGE;
    let offset = match random.below(5) {
        0 => boundary,
        1 => boundary - length.min(PAGE / 2),
        2 => boundary - 1 - random.below(length.min(PAGE / 2)),
        // The frames of the calls that the local's function makes are on the same page then.
        3 if home == Local => 256 + random.below(64),
        _ => boundary + 256 + random.below(PAGE - 512),
    };
    Place { home, offset: offset / element_size * element_size, element_size, elements }
}

/// What the steps that are being made will run inside.
#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    is_in_storm: bool,
    /// The steps run in another thread than the one that made the local's call.
    is_in_thread: bool,
}

struct Generator {
    random: Random,
    place: Place,
    steps: Vec<Step>,
}

impl Generator {
    fn one_in(&mut self, chances: usize) -> bool {
        self.random.below(chances) == 0
    }

    fn between(&mut self, least: usize, most: usize) -> usize {
        least + self.random.below(most + 1 - least)
    }

    fn push(&mut self, name: &'static str, bytes: Range<usize>, value: u64) -> &mut Step {
        let varies = operations::named(name).is_some_and(|operation| operation.varies);
        self.steps.push(Step {
            name,
            offset: bytes.start,
            length: bytes.len(),
            value,
            varies,
            ..Step::default()
        });
        self.steps.last_mut().unwrap()
    }

    fn block(&mut self, name: &'static str, offset: usize, value: u64, body: impl FnOnce(&mut Self)) {
        let index = self.steps.len();
        self.push(name, offset..offset, value);
        body(self);
        self.steps[index].body = self.steps.len() - index - 1;
    }

    /// The place and its margins.
    fn surroundings(&self) -> Range<usize> {
        self.place.offset - MARGIN..self.place.range().end + MARGIN
    }

    fn overwrite(&mut self, bytes: Range<usize>) {
        let value = self.random.next();
        self.push("memcpy", bytes, value);
    }

    /// All that a process does from its start or from an exec on.
    fn image(&mut self, nesting: Nesting) {
        let count = if nesting.depth == 0 { self.between(6, 14) } else { self.between(1, 4) };
        if self.place.home == Home::Local {
            self.calls(count, nesting);
        } else {
            self.sequence(count, nesting);
            self.push("checksum", 0..0, 0);
        }
        if nesting.depth == 0 && self.one_in(6) {
            self.exec(nesting);
        }
    }

    fn exec(&mut self, nesting: Nesting) {
        let inner = Nesting { depth: nesting.depth + 1, ..Nesting::default() };
        let exec = |this: &mut Self| this.block("exec", 0, 0, |this| this.image(inner));
        if self.one_in(3) { self.block("thread", 0, 0, exec) } else { exec(self) }
    }

    /// Calls of the function whose local the place is. Between them, other frames use its bytes.
    fn calls(&mut self, steps: usize, nesting: Nesting) {
        let calls = self.between(1, 3);
        for _ in 0..calls {
            let is_stormy = self.one_in(2);
            let inner = Nesting { is_in_storm: is_stormy, ..nesting };
            let call = |this: &mut Self| {
                this.block("call", 0, 0, |this| {
                    this.overwrite(this.surroundings());
                    this.sequence(steps.div_ceil(calls), inner);
                    this.push("checksum", 0..0, 0);
                });
            };
            if is_stormy {
                self.block("storm", 0, 0, call);
            } else if self.one_in(3) {
                self.block("thread", 0, 0, call);
            } else {
                call(self);
            }
            let (name, value) = (self.random.pick(&["scribble", "signal"]), self.random.next());
            self.push(name, 0..0, value);
        }
    }

    fn sequence(&mut self, count: usize, nesting: Nesting) {
        for _ in 0..count {
            match self.random.below(if nesting.depth < 2 { 20 } else { 13 }) {
                0..=8 => self.write(self.surroundings(), false),
                9 => self.on_neighbours(),
                10 => self.futex(),
                11 | 12 => self.on_pages(nesting),
                13 | 14 => self.race(),
                15 => self.disjoint_lanes(),
                _ => self.nested(Nesting { depth: nesting.depth + 1, ..nesting }),
            }
        }
        // A pause lets `scan` find changes, and put debug registers on them for the writes that follow.
        if nesting.depth == 0 && self.place.len() > 24 && self.one_in(2) {
            let written: Vec<Step> = self.steps.iter().filter(|step| step.name == "mov").cloned().collect();
            self.push("pause", 0..0, 0);
            for step in written.iter().take(3) {
                let value = self.random.next();
                self.push("mov", step.offset..step.offset + step.length, value);
            }
            self.writes(4, self.surroundings(), false);
        }
    }

    fn nested(&mut self, nesting: Nesting) {
        let (count, value, around) = (self.between(1, 4), self.random.next(), self.surroundings());
        let body = |nesting| move |this: &mut Self| this.sequence(count, nesting);
        match self.random.below(8) {
            0 | 1 => self.block("thread", 0, 0, body(Nesting { is_in_thread: true, ..nesting })),
            2 => self.block("signal", 0, value, body(nesting)),
            3 if around.start >= ALTERNATE_STACK => {
                let top = around.start / 16 * 16;
                self.block("signal_on_area", top, value, |this| this.writes(count, around, true));
            }
            4 if !nesting.is_in_storm => {
                self.block("storm", 0, 0, body(Nesting { is_in_storm: true, ..nesting }))
            }
            5 => self.block("vfork", 0, 0, |this| (0..count).for_each(|_| this.store(around.clone()))),
            // A child has only the thread that forked it, so another thread's call is over there.
            _ if self.place.home == Home::Local && nesting.is_in_thread => self.sequence(count, nesting),
            _ => {
                let runs_beside = self.place.home != Home::Shared && self.one_in(2);
                self.block("fork", 0, runs_beside.into(), |this| {
                    this.sequence(count, nesting);
                    this.push("checksum", 0..0, 0);
                    if this.one_in(4) {
                        this.exec(nesting);
                    }
                });
            }
        }
    }

    fn writes(&mut self, count: usize, bounds: Range<usize>, is_confined: bool) {
        for _ in 0..count {
            self.write(bounds.clone(), is_confined);
        }
    }

    /// A write of any kind. If it `is_confined`, other steps may run meanwhile, and it stays within `bounds`.
    fn write(&mut self, bounds: Range<usize>, is_confined: bool) {
        let tables =
            [INTEGERS, INTEGERS, INTEGERS, STORES, STORES, STORES, COPIES, COPIES, SYSCALLS, SYSCALLS];
        let table = if self.one_in(25) { ALIASES } else { self.random.pick(&tables) };
        let operation = self.random.pick(table);
        let reads_nothing = operation.mask == Mask::All
            && (matches!(operation.size, Size::Multiple(..)) || operation.name == "read_direct");
        // Beyond the margins the bytes may vary, so only a write that does not depend on them can reach there.
        let reach = if reads_nothing && !is_confined { 0..AREA_SIZE } else { bounds.clone() };
        // A local's address is a multiple of 16 and no more.
        let is_misaligned = self.place.home == Home::Local && operation.name == "read_direct";
        if is_misaligned || is_confined && !operation.is_reentrant || !self.try_write(operation, reach) {
            self.store(bounds);
        }
    }

    /// A store by one of the program's own instructions.
    fn store(&mut self, bounds: Range<usize>) {
        loop {
            let table = self.random.pick(&[INTEGERS, STORES]);
            let operation = self.random.pick(table);
            if self.try_write(operation, bounds.clone()) {
                return;
            }
        }
    }

    /// Gives up if the processor lacks the operation, or if the write would leave `bounds`.
    fn try_write(&mut self, operation: Operation, bounds: Range<usize>) -> bool {
        let length = match operation.size {
            Size::Integer if self.one_in(2) => self.place.element_size,
            Size::Integer => self.random.pick(&[1, 2, 4, 8]),
            Size::Exactly(length) => length,
            Size::Multiple(unit, most) => {
                let most = self.random.pick(&[16, 16, 100, 100, most]).min(most);
                unit * self.between(1, most / unit)
            }
        };
        let mut offset = self.aim(length, &bounds);
        if operation.is_aligned {
            offset -= offset % length;
        }
        if !processor_has(operation.feature) || offset < bounds.start || offset + length > bounds.end {
            return false;
        }
        let (sparse, dense) = (self.random.next() & self.random.next(), self.random.next());
        let value = self.random.pick(&[0, 1, u64::MAX, sparse, sparse, dense, dense, dense]);
        self.push(operation.name, offset..offset + length, value);
        if operation.varies {
            self.overwrite(offset..offset + length);
        }
        true
    }

    /// Where a write of `length` bytes starts: mostly in the place or across its edge, and sometimes just beside it.
    fn aim(&mut self, length: usize, bounds: &Range<usize>) -> usize {
        let place = self.place.range();
        let (start, end) = (place.start.max(bounds.start), place.end.min(bounds.end));
        if start >= end {
            return self.between(bounds.start, bounds.end - 1);
        }
        let inside = self.between(start, end - 1);
        let byte = self.random.pick(&[start, end - 1, inside, inside, end.min(end / PAGE * PAGE).max(start)]);
        match self.random.below(10) {
            0 => start.saturating_sub(length),
            1 => end,
            2..=5 => byte - byte % self.place.element_size,
            _ => byte.saturating_sub(self.random.below(length)),
        }
    }

    /// Steps that use the bytes beside the place, and must leave the place alone.
    fn on_neighbours(&mut self) {
        let around = self.surroundings();
        let mutex = self.random.pick(&[around.start - 48, around.end + 8]) / 8 * 8;
        let value = self.random.next();
        match self.random.pick(&["pi_mutex", "robust_mutex", "read_nothing", "read_interrupted"]) {
            name @ ("pi_mutex" | "robust_mutex") => self.push(name, mutex..mutex, value),
            name => self.push(name, self.place.offset..self.place.offset, value),
        };
    }

    fn futex(&mut self) {
        let offset = self.aim(4, &self.surroundings()) / 4 * 4;
        for name in ["mov", "futex_lock_pi", "futex_unlock_pi"] {
            self.push(name, offset..offset + 4, 0);
        }
    }

    fn on_pages(&mut self, nesting: Nesting) {
        let (home, value) = (self.place.home, self.random.next());
        let byte = self.between(self.place.offset, self.place.range().end - 1);
        let page = byte / PAGE * PAGE..(byte / PAGE + 1) * PAGE;
        let is_anonymous = matches!(home, Home::Bss | Home::Heap | Home::Mapping);
        match self.random.below(12) {
            _ if home == Home::Local => self.write(self.surroundings(), false),
            0 if home == Home::Data => self.push("dontneed", page, 0).filled_with = home.first_byte(),
            0..=2 if is_anonymous => {
                let name = self.random.pick(&["dontneed", "dontneed", "map_over", "remap_away"]);
                self.push(name, page, 0).filled_with = Some(0);
            }
            3 if is_anonymous && self.one_in(2) => drop(self.push("remap_over", page, value)),
            3 if is_anonymous => {
                self.push("free_and_reclaim", page.clone(), 0);
                self.overwrite(page);
            }
            4 | 5 if home == Home::Mapping && nesting.depth == 0 => drop(self.push("move", 0..0, 0)),
            6 => self.block("guarded", 0, 0, |this| this.store(this.surroundings())),
            7 => drop(self.push("read_into_read_only", byte..byte, 0)),
            _ => {
                let name = self.random.pick(&["populate", "page_out", "dontdump", "mlock", "mprotect"]);
                self.push(name, page.start..page.start, PAGE as u64);
            }
        }
    }

    /// Two parts of the surroundings are written at once, by threads or by a thread and its signal handler.
    fn disjoint_lanes(&mut self) {
        let (around, place) = (self.surroundings(), self.place.range());
        let border = self.between(place.start, place.end);
        let name = self.random.pick(&["parallel", "interleaved"]);
        self.block(name, 0, 2, |this| {
            for bounds in [around.start..border, border..around.end] {
                let count = this.between(3, 10);
                this.block("lane", 0, 0, |this| {
                    for _ in 0..count {
                        if name == "parallel" {
                            this.write(bounds.clone(), true)
                        } else {
                            this.store(bounds.clone())
                        }
                    }
                });
            }
        });
    }

    fn race(&mut self) {
        let size = self.place.element_size;
        let offset = self.place.offset + size * self.random.below(self.place.elements);
        let word = offset..offset + size;
        let name = self.random.pick(&["lock_add", "lock_sub", "lock_dec", "xadd", "xchg", "cmpxchg", "mov"]);
        let (lanes, rounds) = (self.between(2, 3), self.between(4, 16));
        // From these values a counter soon crosses zero or changes its sign.
        let first_value = self.random.pick(&[0, 7, u64::MAX - 7, (u64::MAX >> (65 - 8 * size)) - 7]);
        let addend = self.random.pick(&[1, 3]);
        self.push("mov", word.clone(), first_value);
        let race = Race { id: self.steps.len(), first_value, writes: lanes * rounds };
        self.block("parallel", 0, lanes as u64, |this| {
            for _ in 0..lanes {
                this.block("lane", 0, 0, |this| {
                    for round in 0..rounds as u64 {
                        let value = match name {
                            "xchg" | "mov" => this.random.next(),
                            "cmpxchg" => first_value.wrapping_add(round),
                            _ => addend,
                        };
                        let step = this.push(name, word.clone(), value);
                        (step.varies, step.race) = (true, Some(race));
                    }
                });
            }
        });
        // A sum is the same in whatever order it was made, so a write that tripline has lost shows in the output.
        let is_sum = !["xchg", "cmpxchg", "mov"].contains(&name);
        self.push("look", word.clone(), 0).varies = !is_sum;
        if !is_sum {
            let value = self.random.next();
            self.push("mov", word, value);
        }
    }
}
