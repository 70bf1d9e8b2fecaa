//! The page of event fields, from the JSON Schema that `mountscope schema` prints.
//!
//! It understands the forms that the schema has today. Any other is an error, so that nothing is left out
//! of the page unnoticed.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{Mountscope, code, items, table};

const INTRODUCTION: &str = "# Event fields

Each event is one JSON object on a line of its own. `mountscope schema` prints the same facts as a JSON
Schema, and [Events](events.md) explains the stream. A field that is marked *optional* can be absent.
";

pub fn page(mountscope: &Mountscope) -> Result<String> {
    let schema = mountscope.print_json(&["schema"])?;
    let mut text = format!(
        "{INTRODUCTION}\n## Fields of every event\n\n{}\n## Types of event\n\n\
         The field `type` says which other fields an event has.\n\n{}\n## Objects and values\n\n",
        fields(&schema)?,
        event_types(&schema)?
    );
    for (name, definition) in schema["$defs"].as_object().context("the schema has no $defs")? {
        let body = definition_body(definition).with_context(|| format!("in {name}"))?;
        let paragraphs = [&format!("### {name}"), description(definition), body.trim_end()];
        for paragraph in paragraphs.into_iter().filter(|paragraph| !paragraph.is_empty()) {
            text += &format!("{paragraph}\n\n");
        }
    }
    Ok(text)
}

fn event_types(schema: &Value) -> Result<String> {
    let mut rows = Vec::new();
    for variant in schema["oneOf"].as_array().context("the schema has no types of event")? {
        let mut content = Vec::new();
        if variant.get("$ref").is_some() {
            content.push(format!("those of {}", type_name(variant)?));
        }
        for (name, field) in properties(variant)?.filter(|(name, _)| *name != "type") {
            content.push(format!("`{name}`: {}", type_name(field)?));
        }
        let name = code(&variant["properties"]["type"]["const"])?;
        rows.push([name, content.join(", "), description(variant).to_owned()]);
    }
    Ok(table(["`type`", "Fields", "Meaning"], &rows))
}

fn definition_body(definition: &Value) -> Result<String> {
    if definition.get("properties").is_some() {
        return fields(definition);
    }
    let values = values(definition)?;
    if values.is_empty() {
        return Ok(format!("Type: {}.", type_name(definition)?));
    }
    if values.iter().all(|[_, meaning]| meaning.is_empty()) {
        let names: Vec<String> = values.into_iter().map(|[name, _]| name).collect();
        return Ok(format!("One of {}.", names.join(", ")));
    }
    Ok(table(["Value", "Meaning"], &values))
}

fn fields(object: &Value) -> Result<String> {
    let mut rows = Vec::new();
    for (name, field) in properties(object)? {
        let is_required = items(&object["required"]).any(|required| required == name);
        let presence = if is_required { "" } else { ", *optional*" };
        rows.push([
            format!("`{name}`"),
            type_name(field)? + presence,
            description(field).to_owned(),
        ]);
    }
    Ok(table(["Field", "Type", "Meaning"], &rows))
}

/// Each value of an enumeration, with its meaning. Any other definition has none.
fn values(definition: &Value) -> Result<Vec<[String; 2]>> {
    let mut rows = Vec::new();
    for value in items(&definition["enum"]) {
        rows.push([code(value)?, String::new()]);
    }
    for choice in items(&definition["oneOf"]) {
        match choice.get("const") {
            Some(value) => rows.push([code(value)?, description(choice).to_owned()]),
            None if choice.get("enum").is_some() => rows.extend(values(choice)?),
            None => bail!("cannot describe the choice {choice}"),
        }
    }
    Ok(rows)
}

/// A type in words, such as "array of string or null". A type that has a section is a link to it.
fn type_name(schema: &Value) -> Result<String> {
    if let Some(name) = schema["$ref"].as_str().and_then(|path| path.strip_prefix("#/$defs/")) {
        return Ok(format!("[{name}](#{})", name.to_lowercase()));
    }
    let basic = |name: &Value| {
        Ok(match name.as_str() {
            Some("array") => format!("array of {}", type_name(&schema["items"])?),
            Some("object") => format!("map to {}", type_name(&schema["additionalProperties"])?),
            Some("string") if schema["format"] == "date-time" => "string (RFC 3339)".to_owned(),
            Some(name) => name.to_owned(),
            None => bail!("cannot describe the type {schema}"),
        })
    };
    let choices: Result<Vec<String>> = match (&schema["anyOf"], &schema["type"]) {
        (Value::Array(schemas), _) => schemas.iter().map(type_name).collect(),
        (_, Value::Array(names)) => names.iter().map(basic).collect(),
        (_, name) => return basic(name),
    };
    Ok(choices?.join(" or "))
}

fn properties(object: &Value) -> Result<impl Iterator<Item = (&String, &Value)>> {
    Ok(object["properties"].as_object().context("an object has no fields")?.iter())
}

fn description(schema: &Value) -> &str {
    schema["description"].as_str().unwrap_or_default()
}
