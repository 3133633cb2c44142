//! A generated program: its place, its condition, and the steps that the runtime follows.
//! tests/programs/generated/plan.h describes the text form.

use std::fmt;
use std::ops::Range;

pub const PAGE: usize = 4096;
pub const AREA_SIZE: usize = 12 * PAGE;

/// Where the area that holds the place lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Data,
    Bss,
    Heap,
    Mapping,
    Shared,
    Local,
}

impl Home {
    /// What every byte of the area holds at first.
    pub fn first_byte(self) -> Option<u8> {
        match self {
            Self::Data => Some(0x5a),
            Self::Heap => Some(0x11),
            Self::Bss | Self::Mapping | Self::Shared => Some(0),
            Self::Local => None,
        }
    }

    /// Whether the place has a fixed address, so that it can be watched without holding a thread.
    pub fn is_static(self) -> bool {
        matches!(self, Self::Data | Self::Bss)
    }
}

/// An unsigned integer in the area, or an array of them.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub home: Home,
    pub offset: usize,
    pub element_size: usize,
    pub elements: usize,
}

impl Place {
    pub fn len(&self) -> usize {
        self.element_size * self.elements
    }

    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len()
    }

    /// Whether a hit shows the values of the touched part, and not those of the whole place.
    pub fn shows_parts(&self) -> bool {
        self.len() > 64
    }

    pub fn spec(&self) -> String {
        let area = match self.home {
            Home::Data => "in_data.",
            Home::Bss => "in_bss.",
            Home::Heap | Home::Mapping | Home::Shared => "behind_pointer->",
            Home::Local => "with_local::local.",
        };
        let (bits, first) = (8 * self.element_size, self.offset / self.element_size);
        match self.elements {
            1 => format!("{area}u{bits}[{first}]"),
            count => format!("{area}u{bits}[{first}..{}]", first + count),
        }
    }
}

/// A condition on an element's values.
#[derive(Clone, Copy, Debug)]
pub enum Condition {
    NewAbove(u64),
    NewIsOdd,
    OldIsEven,
    Grows,
}

impl Condition {
    /// `None` if a value that the condition needs is unknown.
    pub fn holds(self, old: Option<u64>, new: Option<u64>) -> Option<bool> {
        Some(match self {
            Self::NewAbove(limit) => new? > limit,
            Self::NewIsOdd => new? & 1 == 1,
            Self::OldIsEven => old? & 1 == 0,
            Self::Grows => new? > old?,
        })
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NewAbove(limit) => write!(f, "new > {limit:#x}"),
            Self::NewIsOdd => write!(f, "(new & 1) == 1"),
            Self::OldIsEven => write!(f, "(old & 1) == 0"),
            Self::Grows => write!(f, "new > old"),
        }
    }
}

/// Several threads write the same integer at once, all with the same operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Race {
    /// The index of the step that runs the threads.
    pub id: usize,
    pub first_value: u64,
    pub writes: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Step {
    pub name: &'static str,
    /// From the start of the area.
    pub offset: usize,
    pub length: usize,
    pub value: u64,
    /// How many of the following steps this one runs.
    pub body: usize,
    /// The result and the bytes differ from run to run, so the program does not print them.
    pub varies: bool,
    /// The byte that fills a discarded page. The program does not read such a page, which would bring it back.
    pub filled_with: Option<u8>,
    pub race: Option<Race>,
}

pub struct Plan {
    pub place: Place,
    pub condition: Option<Condition>,
    pub steps: Vec<Step>,
}

impl Plan {
    /// Whether the step with this index is run by a child of `vfork`.
    pub fn is_in_vfork(&self, index: usize) -> bool {
        self.steps[..index]
            .iter()
            .enumerate()
            .any(|(at, step)| step.name == "vfork" && index <= at + step.body)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let home = format!("{:?}", self.place.home).to_lowercase();
        writeln!(f, "{home} {} {}", self.place.offset, self.place.len())?;
        let mut open_bodies: Vec<usize> = Vec::new();
        for (index, step) in self.steps.iter().enumerate() {
            open_bodies.retain(|&last| index <= last);
            let Step { name, offset, length, value, body, .. } = step;
            let flags = match (step.varies, step.filled_with) {
                (true, _) => "v",
                (false, Some(_)) => "u",
                (false, None) => "-",
            };
            writeln!(
                f,
                "{}{name} {offset} {length} {value:x} {body} {flags}",
                "  ".repeat(open_bodies.len())
            )?;
            open_bodies.push(index + body);
        }
        Ok(())
    }
}
