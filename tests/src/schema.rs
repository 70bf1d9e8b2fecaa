//! Checks every event of every scenario against the schema that the binary prints.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Command,
    sync::{LazyLock, Mutex, PoisonError},
};

use jsonschema::Validator;
use serde_json::Value;

/// Each JSON path of an event, with its type.
type Shape = BTreeSet<(String, &'static str)>;

/// The shapes that have been validated, by event type. Validating is slow, so each is validated
/// once.
static SHAPES: Mutex<BTreeSet<(String, Shape)>> = Mutex::new(BTreeSet::new());
static TYPES: Mutex<BTreeMap<String, &str>> = Mutex::new(BTreeMap::new());

pub fn printed() -> Value {
    serde_json::from_slice(&Command::new(crate::binary()).arg("schema").output().unwrap().stdout)
        .unwrap()
}

pub fn validator() -> &'static Validator {
    static VALIDATOR: LazyLock<Validator> =
        LazyLock::new(|| jsonschema::validator_for(&printed()).unwrap());
    &VALIDATOR
}

#[track_caller]
pub fn assert_valid(event: &Value) {
    if let Err(error) = validator().validate(event) {
        panic!("{error} at {}", error.instance_path());
    }
}

/// Validates an event, and checks that none of its JSON paths had another type in an earlier event.
pub fn check(event: &Value) {
    let mut shape = Shape::new();
    describe(String::new(), event, &mut shape);
    if !SHAPES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .insert((event["type"].to_string(), shape.clone()))
    {
        return;
    }
    assert_valid(event);
    // `child_stolen` was released with a word as its `cause`, where every other alert has a layer.
    let is_exempt = |path: &str| path == ".alert.cause" && event["alert"]["kind"] == "child_stolen";
    for (path, kind) in shape.into_iter().filter(|(path, kind)| *kind != "null" && !is_exempt(path))
    {
        let first = *TYPES
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(path.clone())
            .or_insert(kind);
        assert_eq!(kind, first, "{path} has two types");
    }
}

fn describe(path: String, value: &Value, shape: &mut Shape) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| describe(format!("{path}[]"), item, shape));
            "array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, field)| describe(format!("{path}.{key}"), field, shape));
            "object"
        }
    };
    shape.insert((path, kind));
}
