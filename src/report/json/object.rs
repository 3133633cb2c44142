//! Writes a JSON object straight to bytes, for the records that come by the million.

use super::value_json;
use crate::model::{Bytes, Value};

pub struct Object<'a>(&'a mut Vec<u8>);

impl<'a> Object<'a> {
    /// `type` comes first, which is how a reader finds a record among the target's own output.
    pub fn begin(out: &'a mut Vec<u8>, kind: &str) -> Self {
        for part in ["{\"type\":\"", kind, "\""] {
            out.extend_from_slice(part.as_bytes());
        }
        Self(out)
    }

    pub fn end(self) {
        self.0.push(b'}');
    }

    /// `json` is written as it is.
    pub fn raw(&mut self, name: &str, json: &str) {
        for part in [",\"", name, "\":", json] {
            self.0.extend_from_slice(part.as_bytes());
        }
    }

    pub fn any(&mut self, name: &str, value: &(impl serde::Serialize + ?Sized)) {
        self.raw(name, "");
        // Writing to a vector cannot fail.
        let _ = serde_json::to_writer(&mut *self.0, value);
    }

    pub fn address(&mut self, name: &str, addr: Option<u64>) {
        let Some(addr) = addr else { return self.raw(name, "null") };
        self.raw(name, "\"0x");
        self.end_with_hex((0..=addr.max(1).ilog2() / 4).rev().map(|digit| (addr >> (4 * digit)) as u8));
    }

    pub fn bytes(&mut self, name: &str, bytes: &Bytes) {
        if !bytes.is_complete() || bytes.as_slice().is_empty() {
            return self.raw(name, "null");
        }
        self.raw(name, "\"");
        self.end_with_hex(bytes.as_slice().iter().flatten().flat_map(|&byte| [byte >> 4, byte]));
    }

    fn end_with_hex(&mut self, digits: impl Iterator<Item = u8>) {
        self.0.extend(digits.map(|digit| b"0123456789abcdef"[usize::from(digit & 15)]));
        self.0.push(b'"');
    }

    pub fn value(&mut self, name: &str, value: Value) {
        match value {
            Value::Signed(number) => self.any(name, &number),
            Value::Unsigned(number) => self.any(name, &number),
            other => self.any(name, &value_json(&other)),
        }
    }
}
