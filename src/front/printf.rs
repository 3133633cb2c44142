//! The script's `printf`: evaluates each argument, and formats it as C would.
//!
//! `spec` has parsed the format. Each argument's own type decides its width, so a wrong length modifier cannot
//! garble a number.

use crate::model::{Error, Number, Record, Result, Value, printable};
use crate::session::Inspection;
use crate::spec::{Conversion, Expression, Format, FormatCount, MAX_WIDTH};
use crate::sys::format::Padding;

/// The value of a width or a precision, which is written in the format or given by `*`.
fn count(target: &Inspection, count: &FormatCount) -> Result<i64> {
    let argument = match count {
        FormatCount::Written(number) => return Ok(*number as i64),
        FormatCount::Argument(argument) => argument,
    };
    let wrong = || {
        Error::new(format!("a `*` takes a whole number up to {MAX_WIDTH}"))
            .with_hint("check the order of the arguments")
    };
    let number = target.number(argument).ok().map(u64::cast_signed);
    number.filter(|number| number.unsigned_abs() <= MAX_WIDTH as u64).ok_or_else(|| argument.blame(wrong()))
}

/// `text` cut to the precision and padded to the width, both counted in characters.
fn padded(text: &str, Padding { flags, width, precision }: &Padding) -> String {
    let most = precision.unwrap_or(usize::MAX);
    let text: String = text.chars().take(most).collect();
    if flags.contains('-') { format!("{text:<width$}") } else { format!("{text:>width$}") }
}

/// Formats one argument.
fn convert(target: &Inspection, conversion: &Conversion, argument: &Expression) -> Result<String> {
    let &Conversion { ref flags, ref width, ref precision, bits, letter } = conversion;
    let (width, precision) =
        (count(target, width)?, precision.as_ref().map(|precision| count(target, precision)).transpose()?);
    // As in C, a negative width pads on the right, and a negative precision is none.
    let flags = &format!("{flags}{}", if width < 0 { "-" } else { "" });
    let precision = precision.and_then(|digits| digits.try_into().ok());
    let padding = Padding { flags, width: width.unsigned_abs() as usize, precision };
    if letter == 's' {
        return Ok(padded(&target.text(argument)?, &padding));
    }
    let wrong =
        |what, hint| argument.blame(Error::new(format!("`%{letter}` cannot show {what}")).with_hint(hint));
    let (raw, number) = target.capture(argument)?.constant().ok_or_else(|| wrong("text", "use %s"))?;
    let Number::Int { bits: own_bits, signed } = number else {
        let float = "fFeEgGaA".contains(letter).then(|| padding.float(letter, number.to_float(raw)));
        return float.ok_or_else(|| wrong("a fraction", "use %f or %g, or cast it"));
    };
    // Only `h` cuts a number short: without it, `%d` shows all of a long one.
    let cut = |signed| Number::Int { bits: bits.unwrap_or(own_bits.max(32)), signed }.wrap(raw);
    Ok(match letter {
        'c' => padded(&Value::escaped_text(&[raw as u8]), &padding),
        'p' => padded(&format!("{raw:#x}"), &Padding { precision: None, ..padding }),
        'd' | 'i' if signed || bits.is_some() || own_bits == 64 => padding.whole_number(letter, cut(true)),
        'd' | 'i' | 'u' | 'o' | 'x' | 'X' => padding.whole_number(letter, cut(false)),
        _ => padding.float(letter, number.to_float(raw)),
    })
}

/// The record for one `printf`, with its text both as it is and made safe for a terminal.
pub fn printf(target: &Inspection, format: &Format) -> Result<Record> {
    let (mut text, mut shown) = (String::new(), String::new());
    for (before, conversion, argument) in &format.conversions {
        let converted = convert(target, conversion, argument)?;
        text += &format!("{before}{converted}");
        shown += &format!("{before}{}", printable(&converted));
    }
    Ok(Record::Printed { text: text + &format.last_text, shown: shown + &format.last_text })
}
