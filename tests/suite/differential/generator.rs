//! Makes programs with variables of random types, which are filled with bytes and then stop in `stop_here`.

use crate::support::Random;

const RECORDS: usize = 4;
const GLOBALS: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    C,
    Cpp,
    Rust,
    Fortran,
    Go,
}

impl Source {
    pub fn file_name(self) -> &'static str {
        ["program.c", "program.cc", "program.rs", "program.f90", "program.go"][self as usize]
    }

    /// `stop_here` as gdb calls it.
    pub fn stop(self) -> &'static str {
        ["stop_here", "stop_here", "program::stop_here", "data::stop_here", "main.stop_here"][self as usize]
    }

    fn scalars(self) -> &'static [&'static str] {
        match self {
            Self::C | Self::Cpp => &[
                "signed char",
                "unsigned short",
                "int",
                "unsigned long",
                "float",
                "double",
                "void *",
                "enum hue",
            ],
            Self::Rust => &["i8", "u16", "i32", "u64", "f32", "f64", "usize", "(u8, i64)"],
            Self::Fortran => &["integer(1)", "integer(2)", "integer", "integer(8)", "real", "real(8)"],
            Self::Go => &["int8", "uint16", "int32", "uint64", "float32", "float64", "uintptr"],
        }
    }

    /// Declares `name` with a scalar type or one of the first `records`, and perhaps as an array.
    fn declare(self, name: &str, records: usize, random: &mut Random) -> String {
        let base = match (random.below(records * 2 + 1).checked_sub(records + 1), self) {
            (None, _) => random.pick(self.scalars()).to_owned(),
            (Some(record), Self::Fortran) => format!("type(r{record})"),
            (Some(record), _) => format!("r{record}"),
        };
        let counts: Vec<usize> = (0..random.pick(&[0, 0, 1, 2])).map(|_| 1 + random.below(3)).collect();
        let brackets: String = counts.iter().map(|count| format!("[{count}]")).collect();
        match self {
            Self::C | Self::Cpp => format!("{base} {name}{brackets}"),
            Self::Go => format!("{name} {brackets}{base}"),
            Self::Rust => {
                format!("{name}: {}", counts.iter().fold(base, |inner, count| format!("[{inner}; {count}]")))
            }
            Self::Fortran if counts.is_empty() => format!("{base} :: {name}"),
            Self::Fortran => {
                let bounds = |count: &usize| {
                    let first = random.pick(&[1, 1, 0, -3, 200]);
                    format!("{first}:{}", first + *count as i32 - 1)
                };
                format!("{base} :: {name}({})", counts.iter().map(bounds).collect::<Vec<_>>().join(","))
            }
        }
    }

    fn record(self, index: usize, random: &mut Random) -> String {
        let mut members: Vec<String> = (0..2 + random.below(3))
            .map(|it| self.declare(&format!("m{index}{it}"), index.min(2), random))
            .collect();
        match self {
            Self::C | Self::Cpp => {
                for (bits, ty) in ["int", "unsigned long"].into_iter().enumerate() {
                    let member = format!("{ty} b{index}{bits} : {}", 1 + random.below(30));
                    members.insert(random.below(members.len()), member);
                }
                let head = match (self, random.below(3)) {
                    (Self::Cpp, 0) if index > 0 => format!("struct r{index} : r0"),
                    (_, 1) if index > 0 => format!("union r{index}"),
                    (_, 2) => format!("struct __attribute__((packed)) r{index}"),
                    _ => format!("struct r{index}"),
                };
                format!("typedef {head} {{ {}; }} r{index};\n", members.join("; "))
            }
            Self::Rust => format!("struct r{index} {{ {} }}\n", members.join(", ")),
            Self::Fortran => format!("type r{index}\n{}\nend type\n", members.join("\n")),
            Self::Go => format!("type r{index} struct {{ {} }}\n", members.join("; ")),
        }
    }

    pub fn generate(self, random: &mut Random) -> String {
        let records: String = (0..RECORDS).map(|index| self.record(index, random)).collect();
        let (mut globals, mut fills) = (String::new(), String::new());
        for name in (0..GLOBALS).map(|index| format!("g{index}")) {
            let declared = self.declare(&name, RECORDS, random);
            let (global, fill) = match self {
                Self::C | Self::Cpp => (
                    format!("{}{declared};", random.pick(&["", "static "])),
                    format!("fill(&{name}, sizeof {name});"),
                ),
                Self::Rust => (
                    format!("static mut {declared} = unsafe {{ std::mem::zeroed() }};"),
                    format!("fill(&raw mut {name});"),
                ),
                Self::Fortran => (declared, format!("call fill(loc({name}), sizeof({name}))")),
                Self::Go => (
                    format!("var {declared}"),
                    format!("fill(unsafe.Pointer(&{name}), unsafe.Sizeof({name}))"),
                ),
            };
            globals += &(global + "\n");
            fills += &(fill + "\n");
        }
        let extension = self.file_name().rsplit('.').next().unwrap().replace("cc", "c");
        let template =
            std::fs::read_to_string(crate::support::source(&format!("template.{extension}.in"))).unwrap();
        template.replace("@DECLARATIONS@", &(records + &globals)).replace("@FILLS@", &fills)
    }
}
