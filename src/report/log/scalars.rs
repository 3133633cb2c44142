//! Takes a logged value apart into the scalars that a chart or a trace's counter can show.

use crate::report::format::parse_address;
use serde_json::Value as Json;

use smallvec::SmallVec;

/// A leaf of a value. A boolean is the number 0 or 1.
pub enum Scalar {
    Number(f64),
    Address(u64),
    /// An enumerator, a string, or a float that is NaN or infinite.
    Word(String),
}

/// The scalars of a value, each with its path in the value, such as `.len` or `[2]`.
pub type Scalars = SmallVec<[(String, Scalar); 1]>;

/// Parses a value's JSON text. An unknown value has no scalars.
pub fn scalars(value: Option<&str>) -> Scalars {
    let mut scalars = Scalars::new();
    let text = value.unwrap_or("null");
    // Most values are plain numbers, which are spared the JSON parser.
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() => scalars.push((String::new(), Scalar::Number(number))),
        Ok(_) => {}
        Err(_) => collect(serde_json::from_str(text).unwrap_or_default(), String::new(), &mut scalars),
    }
    scalars
}

/// Appends the leaves of `value`, which lies at `path`.
fn collect(value: Json, path: String, found: &mut Scalars) {
    match value {
        Json::Null => {}
        Json::Bool(truth) => found.push((path, Scalar::Number(u8::from(truth).into()))),
        Json::Number(number) => found.extend(number.as_f64().map(|number| (path, Scalar::Number(number)))),
        Json::String(text) => {
            found.push((path, parse_address(&text).map_or(Scalar::Word(text), Scalar::Address)))
        }
        Json::Array(items) => {
            for (index, item) in items.into_iter().enumerate() {
                collect(item, format!("{path}[{index}]"), found);
            }
        }
        Json::Object(members) => {
            for (name, member) in members {
                collect(member, format!("{path}.{name}"), found);
            }
        }
    }
}
