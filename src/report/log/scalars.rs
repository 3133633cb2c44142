//! Takes a logged value apart into the scalars that can be plotted.

use super::line::parse_address;
use serde_json::Value as Json;
use serde_json::value::RawValue;
use smallvec::SmallVec;

pub enum Reading {
    Number(f64),
    Address(u64),
    /// An enumerator, a string, or a float that is no number.
    Word(String),
}

/// Each with its path within the value, such as `.len` or `[2]`.
pub type Readings = SmallVec<[(String, Reading); 1]>;

pub fn readings(value: Option<&RawValue>) -> Readings {
    let mut readings = Readings::new();
    let text = value.map_or("null", RawValue::get);
    match text.parse::<f64>() {
        Ok(number) => readings.extend(number.is_finite().then(|| (String::new(), Reading::Number(number)))),
        Err(_) => collect(serde_json::from_str(text).unwrap_or_default(), String::new(), &mut readings),
    }
    readings
}

fn collect(value: Json, path: String, readings: &mut Readings) {
    match value {
        Json::Null => {}
        Json::Bool(truth) => readings.push((path, Reading::Number(u8::from(truth).into()))),
        Json::Number(number) => {
            readings.extend(number.as_f64().map(|number| (path, Reading::Number(number))))
        }
        Json::String(text) => {
            readings.push((path, parse_address(&text).map_or(Reading::Word(text), Reading::Address)))
        }
        Json::Array(items) => {
            for (index, item) in items.into_iter().enumerate() {
                collect(item, format!("{path}[{index}]"), readings);
            }
        }
        Json::Object(members) => {
            for (name, member) in members {
                collect(member, format!("{path}.{name}"), readings);
            }
        }
    }
}
