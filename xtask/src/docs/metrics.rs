//! The page of metrics, from `mountscope schema --metrics`.
//!
//! A running daemon cannot be the source, because it prints no family that has no series yet.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Mountscope, code, items, table};

const INTRODUCTION: &str = "# Metrics

The daemon serves these at `/metrics` on its socket, and with `--metrics ADDRESS` on TCP too. A metric that has
no series yet is left out of a scrape.
";

pub fn page(mountscope: &Mountscope) -> Result<String> {
    let families = mountscope.print_json(&["schema", "--metrics"])?;
    let mut rows = items(&families).map(row).collect::<Result<Vec<_>>>()?;
    ensure!(!rows.is_empty(), "the binary lists no metrics");
    rows.sort();
    Ok(format!("{INTRODUCTION}\n{}", table(["Metric", "Type", "Labels", "Meaning"], &rows)))
}

fn row(family: &Value) -> Result<[String; 4]> {
    let text = |field: &str| {
        family[field]
            .as_str()
            .map(str::to_owned)
            .with_context(|| format!("{family} has no {field}"))
    };
    let labels = family["labels"].as_array().with_context(|| format!("{family} has no labels"))?;
    let labels = labels.iter().map(code).collect::<Result<Vec<_>>>()?;
    Ok([code(&family["name"])?, text("type")?, labels.join(", "), text("help")?])
}
