//! What `printf` makes of its arguments.

use crate::model::{Error, Number, Record, Result, Value, printable};
use crate::session::Inspection;
use crate::spec::{Conversion, Expression, Format};
use crate::sys::format::Padding;

fn padded(text: &str, Conversion { flags, width, precision, .. }: &Conversion) -> String {
    let most = precision.unwrap_or(usize::MAX);
    let text: String = text.chars().take(most).collect();
    if flags.contains('-') { format!("{text:<width$}") } else { format!("{text:>width$}") }
}

fn convert(target: &Inspection, conversion: &Conversion, argument: &Expression) -> Result<String> {
    let &Conversion { ref flags, width, precision, bits, letter } = conversion;
    if letter == 's' {
        return Ok(padded(&target.text(argument)?, conversion));
    }
    let wrong =
        |what, hint| argument.blame(Error::new(format!("`%{letter}` cannot show {what}")).with_hint(hint));
    let (raw, number) = target.capture(argument)?.constant().ok_or_else(|| wrong("text", "use %s"))?;
    let padding = Padding { flags, width, precision };
    let Number::Int { bits: own_bits, signed } = number else {
        let float = "fFeEgGaA".contains(letter).then(|| padding.float(letter, number.to_float(raw)));
        return float.ok_or_else(|| wrong("a fraction", "use %f or %g, or cast it"));
    };
    // Only `h` cuts a number short: without it, `%d` shows all of a long one.
    let cut = |signed| Number::Int { bits: bits.unwrap_or(own_bits.max(32)), signed }.wrap(raw);
    Ok(match letter {
        'c' => padded(
            &if let Value::Text(text) = Value::text(&[raw as u8]) { text } else { String::new() },
            conversion,
        ),
        'p' => padded(&format!("{raw:#x}"), &Conversion { precision: None, ..conversion.clone() }),
        'd' | 'i' if signed || bits.is_some() || own_bits == 64 => padding.whole_number(letter, cut(true)),
        'd' | 'i' | 'u' | 'o' | 'x' | 'X' => padding.whole_number(letter, cut(false)),
        _ => padding.float(letter, number.to_float(raw)),
    })
}

pub fn printf(target: &Inspection, format: &Format) -> Result<Record> {
    let (mut text, mut shown) = (String::new(), String::new());
    for (before, conversion, argument) in &format.conversions {
        let converted = convert(target, conversion, argument)?;
        text += &format!("{before}{converted}");
        shown += &format!("{before}{}", printable(&converted));
    }
    Ok(Record::Printed { text: text + &format.last_text, shown: shown + &format.last_text })
}
