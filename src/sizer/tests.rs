//! Tests of the sizer and the evaluator, on a small C program that is compiled but not run.

use super::{Place, Scope, place, text_behind};
use crate::model::{Access, Addr, Bits, Environment, Error, Input, Kind, Moment, Result, SizeSource, Value};
use crate::spec::{Expression, Spec};
use crate::symbols::Search;
use crate::target::Program;
use crate::testing::with_compiled;

const SOURCE: &str = "
struct row { int len; short marks[4]; };
struct state { long id; union { int whole; short half; }; struct row rows[3]; } state;
struct node { long key; struct node *next; int limit; } *head;
struct { unsigned low : 3; int level : 7; } flags;
enum color { RED, GREEN = 5 } color;
int counter, *cursor;
unsigned char byte;
unsigned mask;
double ratio;
char label[12];
void *opaque;
__thread int mine;
int parse(int given) { static int calls; int len = given; return len + ++calls; }
int other(void) { static int calls; return ++calls; }
int main(void) { return parse(1) + other(); }
";

fn program() -> Program {
    with_compiled(SOURCE, |path| Program::of_file(path, &Search::new(&[], Default::default())).unwrap())
}

fn symbol(program: &Program, name: &str) -> Addr {
    program.modules[0].own_symbol(name).unwrap()
}

fn sized(program: &Program, spec: &str) -> Result<Place> {
    place(&Scope::new(program), &Spec::parse(spec).unwrap(), false)
}

#[track_caller]
fn refusal(program: &Program, spec: &str) -> Error {
    sized(program, spec).err().unwrap_or_else(|| panic!("`{spec}` was accepted"))
}

/// A fake environment for terms: thread 7, called `worker`, at a hit.
#[derive(Default)]
struct AtHit {
    words: Vec<(Addr, u64)>,
    old: crate::model::Bytes,
    new: crate::model::Bytes,
}

impl AtHit {
    fn writing(new: &[u8]) -> Self {
        Self { new: crate::model::Bytes::known(new), ..Self::default() }
    }
}

impl Environment for AtHit {
    fn input(&self, input: Input) -> Option<u64> {
        match input {
            Input::Tid => Some(7),
            Input::CommWord(0) => Some(u64::from_le_bytes(*b"worker\0\0")),
            _ => None,
        }
    }

    fn load(&self, addr: Addr, _len: u8) -> Option<u128> {
        let &(start, word) = self.words.iter().find(|(start, _)| (*start..*start + 8).contains(&addr))?;
        Some((word >> (8 * (addr - start))).into())
    }

    fn watched(&self, moment: Moment, offset: u64, len: u8) -> Option<u128> {
        if moment == Moment::Old { &self.old } else { &self.new }.number(offset, len)
    }
}

/// Whether the spec's condition holds at `hit`, or `None` if it cannot be decided.
fn holds(program: &Program, spec: &str, hit: &AtHit) -> Option<bool> {
    let place = sized(program, spec).unwrap();
    place.sites[0].condition.as_ref().unwrap().evaluate(hit).map(|truth| truth == 1)
}

/// Each of `parts` is a spec with its expected offset in `state`, its length, and its type's name.
#[track_caller]
fn assert_parts_of_state(source: SizeSource, parts: &[(&str, u64, u64, Option<&str>)]) {
    let program = program();
    for &(spec, offset, len, ty) in parts {
        let place = sized(&program, spec).unwrap();
        let has_type = !matches!(place.layout.ty.kind, Kind::Untyped);
        assert_eq!(
            (place.fixed_addr(), place.len, has_type.then_some(&*place.layout.ty.name), place.size_source),
            (Some(symbol(&program, "state") + offset), len, ty, source),
            "{spec}"
        );
    }
}

#[test]
fn members_elements_and_slices_come_to_their_bytes() {
    assert_parts_of_state(
        SizeSource::Dwarf,
        &[
            ("state", 0, 48, Some("struct state")),
            ("state.whole", 8, 4, Some("int")),
            ("state.rows[2]", 36, 12, Some("struct row")),
            ("state.rows[1 + 1].len", 36, 4, Some("int")),
            ("state.rows[1..3]", 24, 24, Some("struct row[2]")),
            ("state.rows[..1]", 12, 12, Some("struct row[1]")),
            ("state.rows[2..]", 36, 12, Some("struct row[1]")),
            ("*state.rows", 12, 12, Some("struct row")),
            ("(state.rows + 2)->len", 36, 4, Some("int")),
            ("((struct row*)&state)[1].len", 12, 4, Some("int")),
        ],
    );
}

#[test]
fn an_offset_and_a_length_keep_the_type_only_of_a_whole_part() {
    assert_parts_of_state(
        SizeSource::Explicit,
        &[
            ("state+24/4", 24, 4, Some("int")),
            ("state+24/12", 24, 12, Some("struct row")),
            ("state+24/24", 24, 24, Some("struct row[2]")),
            ("state+25/2", 25, 2, None),
            ("state+16/24", 16, 24, None),
            ("state+44/8", 44, 8, None),
            ("state.rows-4/4", 8, 4, None),
        ],
    );
}

#[test]
fn a_cast_sizes_an_address_with_no_files_at_all() {
    let cases = [
        ("*(char*)0x1000", 0x1000, 1),
        ("*(unsigned short*)0x1000", 0x1000, 2),
        ("*(long long*)0x1000", 0x1000, 8),
        ("*(void**)0x1000", 0x1000, 8),
        ("((uint32_t*)0x1000)[3]", 0x100c, 4),
        ("((double*)0x1000)[1..3]", 0x1008, 16),
        ("*((int*)0x1000 - 1)", 0xffc, 4),
    ];
    for (spec, addr, len) in cases {
        let place = sized(&Program::default(), spec).unwrap();
        assert_eq!(
            (place.fixed_addr(), place.len, place.access),
            (Some(Addr::new(addr)), len, Access::Write),
            "{spec}"
        );
    }
}

#[test]
fn a_raw_address_has_perfs_defaults() {
    let place = sized(&Program::default(), "mem:0x1000").unwrap();
    assert_eq!((place.len, place.access, place.size_source), (4, Access::ReadWrite, SizeSource::Default));
}

#[test]
fn a_bit_field_covers_the_bytes_that_hold_its_bits() {
    let program = program();
    let place = sized(&program, "flags.level").unwrap();
    assert_eq!(
        (place.fixed_addr(), place.len, place.layout.bits),
        (Some(symbol(&program, "flags")), 2, Some(Bits { shift: 3, width: 7 }))
    );
}

#[test]
fn each_pointer_on_the_way_is_a_load_in_the_address() {
    let program = program();
    let memory = AtHit {
        words: vec![(symbol(&program, "head"), 0x5000), (Addr::new(0x5008), 0x6000)],
        ..AtHit::default()
    };
    let cases =
        [("head->limit", 1, 0x5010), ("head.next.limit", 2, 0x6010), ("head->next[2].key", 2, 0x6030)];
    for (spec, pointers, addr) in cases {
        let place = sized(&program, spec).unwrap();
        assert_eq!(
            (place.fixed_addr(), place.pointer_count(), place.sites[0].addr.evaluate(&memory)),
            (None, pointers, Some(addr)),
            "{spec}"
        );
    }
}

#[test]
fn a_local_lives_in_frames_and_a_static_or_a_function_does_not() {
    let program = program();
    let [local, kept, function, per_thread] =
        ["parse::len", "parse::calls", "parse", "mine"].map(|spec| sized(&program, spec).unwrap());
    let entry = symbol(&program, "parse");
    assert_eq!((local.sites[0].call.as_ref().map(|call| call.entry), local.len), (Some(entry), 4));
    assert!(!kept.is_in_frames() && kept.fixed_addr().is_some());
    assert_ne!(kept.fixed_addr(), sized(&program, "other::calls").unwrap().fixed_addr());
    assert_eq!((function.access, function.fixed_addr()), (Access::Execute, Some(entry)));
    assert!(per_thread.uses(Input::ThreadPointer) && !kept.uses(Input::ThreadPointer));
}

#[test]
fn arithmetic_follows_cs_conversions() {
    let cases = [
        ("2 + (int*)32", Value::Pointer(40)),
        ("-1 < 1", Value::Bool(true)),
        ("-1 < 1u", Value::Bool(false)),
        ("-1L < 1u", Value::Bool(true)),
        ("(unsigned char)255 + (unsigned char)1", Value::Signed(256)),
        ("0u - 1", Value::Unsigned(0xffff_ffff)),
        ("(short)0x18000", Value::Signed(-32768)),
        ("~(unsigned char)0", Value::Signed(-1)),
        ("-7 / 2", Value::Signed(-3)),
        ("-7 % 2", Value::Signed(-1)),
        ("-8 >> 1u", Value::Signed(-4)),
        ("7 / 2.0", Value::Float(3.5)),
        ("(int)-2.9", Value::Signed(-2)),
        ("0.1f == 0.1", Value::Bool(false)),
        ("(bool)256", Value::Bool(true)),
        ("!-0.0", Value::Bool(true)),
        ("(int*)32 + 2", Value::Pointer(40)),
        ("(int*)32 - (int*)48", Value::Signed(-4)),
    ];
    let program = Program::default();
    for (text, value) in cases {
        let object = Scope::new(&program).object(&Expression::parse(text).unwrap().root).unwrap();
        assert_eq!(object.value(&AtHit::default()).unwrap(), value, "{text}");
    }
}

#[test]
fn sizeof_and_container_of_are_those_of_c() {
    let program = program();
    let cases = [
        ("sizeof(struct row)", Value::Unsigned(12)),
        ("sizeof(state.rows) / sizeof(state.rows[0])", Value::Unsigned(3)),
        ("sizeof(head->next->limit)", Value::Unsigned(4)),
        ("container_of((int*)4112, struct node, limit)", Value::Pointer(4096)),
        ("container_of((short*)4124, struct state, half)", Value::Pointer(4116)),
    ];
    for (text, value) in cases {
        let object = Scope::new(&program).object(&Expression::parse(text).unwrap().root).unwrap();
        assert_eq!(object.value(&AtHit::default()).unwrap(), value, "{text}");
    }
}

#[test]
fn a_condition_reads_the_watched_bytes_as_their_type() {
    let cases: [(&str, &[u8], bool); 12] = [
        ("counter if new < 0", &[0xff; 4], true),
        ("mask if new < 0", &[0xff; 4], false),
        ("mask if new == -1", &[0xff; 4], true),
        ("byte if new == -1", &[0xff], false),
        ("flags.level if new == -3", &[0xef, 0x03], true),
        ("flags.low if new - 8 < 0", &[0xff], true),
        ("color if new == GREEN", &[5, 0, 0, 0], true),
        ("ratio if new > 1", &1.5f64.to_le_bytes(), true),
        ("state.rows[0] if new.marks[1] == 9", &[0, 0, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0], true),
        ("label if new == \"ninebytes\"", b"ninebytes\0xx", true),
        ("label if new == \"nine\"", b"ninebytes\0xx", false),
        ("counter if tid == 7 && comm == \"worker\"", &[0; 4], true),
    ];
    let program = program();
    for (spec, new, expected) in cases {
        assert_eq!(holds(&program, spec, &AtHit::writing(new)), Some(expected), "{spec}");
    }
}

#[test]
fn a_condition_is_undecided_only_if_the_unknown_part_matters() {
    let (program, hit) = (program(), AtHit::writing(&[1, 0, 0, 0]));
    assert_eq!(holds(&program, "counter if new != old", &hit), None);
    assert_eq!(holds(&program, "counter if old == 0 && new == 2", &hit), Some(false));
    assert_eq!(holds(&program, "counter if *cursor == 0 || new == 1", &hit), Some(true));
}

#[test]
fn text_behind_a_pointer_says_whether_it_goes_on() {
    let program = Program::default();
    let scope = Scope::new(&program);
    let pointer = scope.object(&Expression::parse("(char*)0x1000").unwrap().root).unwrap();
    let text = |bytes: &[u8; 8]| {
        let memory =
            AtHit { words: vec![(Addr::new(0x1000), u64::from_le_bytes(*bytes))], ..AtHit::default() };
        text_behind(&scope, &pointer, 200, &memory)
    };
    assert_eq!(text(b"hi\0there"), Some((Value::Text("hi".into()), false)));
    assert_eq!(text(b"unending"), Some((Value::Text("unending".into()), true)));
    assert_eq!(text_behind(&scope, &pointer, 200, &AtHit::default()), None);
}

#[test]
fn a_refusal_has_its_cause_its_fix_and_the_text_at_fault() {
    let cases = [
        ("countr", "no symbol `countr` in app", "`counter`", "countr"),
        ("len", "no symbol `len`", "`parse::len`", "len"),
        ("limit", "no symbol `limit`", "`VARIABLE.limit`", "limit"),
        ("calls", "ambiguous", "other::calls", "calls"),
        ("counter@libx", "`libx` is not loaded", "the loaded files are app", "libx"),
        ("state.rows[0].lem", "no member `lem`", "`len`", "lem"),
        ("state.rows.len", "no member `len`", "choose an element", "len"),
        ("state.rows[3]", "index 3 is outside", "[2]", "3"),
        ("state.rows[-1]", "index -1 is outside", "[2]", "-1"),
        ("state.rows[2..2]", "is empty", "the end is excluded", "state.rows[2..2]"),
        ("state.rows[1..4]", "reaches outside", "the end is excluded", "state.rows[1..4]"),
        ("cursor[1..]", "needs an end", "[0..4]", "cursor[1..]"),
        ("cursor[0..counter]", "known in advance", "write a number", "counter"),
        ("opaque[1]", "size of `void` is unknown", "cast the pointer", "opaque[1]"),
        ("*counter", "`int` is not a pointer", "*(int*)", "*counter"),
        ("&counter", "has no address", "leave the `&` out", "&counter"),
        ("state+4", "needs a length", "state+4/4", "state+4"),
        ("*(struct none*)8", "no type `struct none`", "-g", "struct none*"),
        ("counter:x", "never executed", ":w", "counter"),
        ("state if new > 1", "cannot be used as a number", "new.len", "new > 1"),
        ("ratio if new % 2", "needs whole numbers", "`long`", "new % 2"),
        ("counter if new / (1 - 1)", "divides by zero", "divisor", "new / (1 - 1)"),
        ("color if new == GREN", "no symbol `GREN`", "`GREEN`", "GREN"),
        ("parse if new == 1", "`new` means nothing here", "execute watch", "new"),
        ("mem:0xfffffffffffffffe/4", "past the end of the address space", "shorten", "0xfffffffffffffffe"),
    ];
    let program = program();
    for (spec, cause, fix, at_fault) in cases {
        let error = refusal(&program, spec);
        assert!(error.message().contains(cause) && error.hint().unwrap().contains(fix), "{spec}: {error:?}");
        assert_eq!(error.location().map(|(source, span)| source.slice(span)), Some(at_fault), "{spec}");
    }
}
