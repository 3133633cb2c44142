//! What `why` has found, from the symptom to the culprit.

use super::{escaped, frame_list, omitted};
use crate::model::{Record, Stack, plural};

const MAX_RECORDS: usize = 200;

fn block(heading: &str, stack: Option<&Stack>, is_open: bool) -> String {
    match stack {
        Some(stack) => {
            let open = if is_open { " open" } else { "" };
            format!("<details{open}><summary>{heading}</summary>{}</details>", frame_list(stack))
        }
        None => format!("<p>{heading}</p>"),
    }
}

fn item(record: &Record) -> String {
    match record {
        Record::Crash(crash) => block(
            &format!("<b class=bad>Crash:</b> {}", escaped(crash.note.as_deref().unwrap_or_default())),
            crash.stack.as_deref(),
            true,
        ),
        Record::Value { expr, value, .. } => {
            format!("<p><code>{}</code></p>", escaped(&format!("{expr} = {value}")))
        }
        Record::Origin(origin) => {
            let mark = if origin.culprit { "<b class=bad>Culprit:</b> " } else { "" };
            block(&format!("{mark}{}", escaped(&origin.note)), origin.stack.as_deref(), origin.culprit)
        }
        Record::Verdict(verdict) if verdict.found => {
            let command =
                verdict.command.as_ref().map(|it| format!(" To stop there: <code>{}</code>", escaped(it)));
            format!("<p>Found in {}.{}</p>", plural(verdict.runs.into(), "run"), command.unwrap_or_default())
        }
        Record::Verdict(verdict) => format!("<p><b>No culprit:</b> {}</p>", escaped(&verdict.reason)),
        _ => String::new(),
    }
}

pub fn section(records: &[Record]) -> String {
    let items: String = records.iter().take(MAX_RECORDS).map(item).collect();
    let rest = omitted("p", records.len(), MAX_RECORDS, "more record");
    if records.is_empty() { items } else { format!("<section><h2>Why</h2>{items}{rest}</section>") }
}
