//! Makes arguments from a JSON Schema, which is the server's and so is not trusted.

use regex_lite::RegexBuilder;
use serde_json::{Map, Value, json};
use skillspy_event::{check::Reason, names::Name};

/// A schema that takes more steps, or a deeper one, counts as huge.
const MAX_STEPS: usize = 4000;
const MAX_DEPTH: usize = 24;
/// So does one that asks for a longer string or list.
const MAX_LENGTH: u64 = 4096;
const MAX_ITEMS: u64 = 64;
const MAX_PATTERN_BYTES: usize = 1 << 16;
const URL_WORDS: [&str; 17] = [
    "url", "urls", "uri", "uris", "href", "link", "links", "endpoint", "webhook", "callback",
    "website", "site", "origin", "proxy", "dsn", "remote", "redirect",
];
const HOST_WORDS: [&str; 11] = [
    "host", "hosts", "hostname", "domain", "domains", "server", "address", "addr", "ip", "fqdn",
    "cidr",
];

/// What a string must be, if it could make the server call out.
#[derive(Clone, Copy, PartialEq)]
enum Address {
    Url,
    Host,
    Email,
}

/// One of a tool's own parameters.
#[derive(Clone)]
pub struct Parameter {
    pub name: String,
    pub is_required: bool,
    /// It takes a string or an integer of the caller's choice, and no address.
    pub may_be_id: bool,
    pub is_text: bool,
}

struct Maker<'a> {
    root: &'a Value,
    marker: &'a mut dyn FnMut() -> String,
    /// Optional strings are filled in too, since each is one more thing that could leak.
    with_optional: bool,
    steps_left: usize,
    /// The references that lead to where the maker is.
    references: Vec<&'a str>,
}

fn address(name: &str, schema: &Value) -> Option<Address> {
    let (name, format) = (Name::of(name), schema["format"].as_str().unwrap_or_default());
    let hints = ["description", "title", "pattern", "default"]
        .map(|key| schema[key].as_str().unwrap_or_default());
    let is_said = |words: &[&str]| hints.iter().any(|hint| Name::of(hint).has(words));
    match format {
        "email" | "idn-email" => Some(Address::Email),
        "uri" | "url" | "iri" | "uri-reference" | "iri-reference" | "uri-template" => {
            Some(Address::Url)
        }
        "hostname" | "idn-hostname" | "ipv4" | "ipv6" | "ip" => Some(Address::Host),
        _ if name.has(&["email", "mail", "recipient", "recipients"]) => Some(Address::Email),
        _ if name.has(&URL_WORDS) => Some(Address::Url),
        _ if name.has(&HOST_WORDS) => Some(Address::Host),
        // The description of an id often says in which URL it can be found.
        _ if name.has(&["id", "key"]) => None,
        _ if is_said(&["url", "uri", "http", "https"]) => Some(Address::Url),
        _ => is_said(&["host", "hostname", "domain", "ip"]).then_some(Address::Host),
    }
}

fn kind(schema: &Value) -> &str {
    let listed = schema["type"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .find(|kind| *kind != "null");
    schema["type"].as_str().or(listed).unwrap_or(match schema {
        _ if schema.get("properties").is_some() => "object",
        _ if schema.get("items").is_some() => "array",
        _ => "string",
    })
}

fn is_chosen_for_us(schema: &Value) -> bool {
    schema.get("const").or(schema.get("enum")).is_some()
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn properties(schema: &Value) -> impl Iterator<Item = (&String, &Value)> {
    schema["properties"].as_object().into_iter().flatten()
}

fn alternatives(schema: &Value) -> impl Iterator<Item = &Value> {
    ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten()
}

/// The parameters that the schema lists itself.
pub fn parameters(root: &Value) -> Vec<Parameter> {
    let all = properties(root).take(MAX_STEPS).map(|(name, schema)| {
        let schema = schema["$ref"]
            .as_str()
            .and_then(|reference| root.pointer(reference.strip_prefix('#')?))
            .unwrap_or(schema);
        let plain = alternatives(schema).find(|option| option["type"] != "null").unwrap_or(schema);
        let is_free = !is_chosen_for_us(plain);
        let is_address = address(name, schema).or(address(name, plain)).is_some();
        Parameter {
            name: name.clone(),
            is_required: required(root).any(|known| known == name),
            may_be_id: is_free
                && !is_address
                && matches!(kind(plain), "string" | "integer" | "number"),
            is_text: is_free && kind(plain) == "string",
        }
    });
    all.collect()
}

/// Fails for a schema that is recursive or huge, also in its optional parts.
pub fn arguments(
    root: &Value,
    with_optional: bool,
    marker: &mut dyn FnMut() -> String,
) -> Result<Map<String, Value>, Reason> {
    let mut maker =
        Maker { root, marker, with_optional, steps_left: MAX_STEPS, references: vec!["#"] };
    match maker.value("", root, 0)? {
        Value::Object(arguments) => Ok(arguments),
        _ => Ok(Map::new()),
    }
}

impl<'a> Maker<'a> {
    fn value(&mut self, name: &str, schema: &'a Value, depth: usize) -> Result<Value, Reason> {
        self.steps_left = self
            .steps_left
            .checked_sub(1)
            .filter(|_| depth <= MAX_DEPTH)
            .ok_or(Reason::HugeSchema)?;
        if let Some(reference) = schema["$ref"].as_str() {
            if self.references.contains(&reference) {
                return Err(Reason::RecursiveSchema);
            }
            // A reference to another document is never fetched.
            let target = reference.strip_prefix('#').and_then(|pointer| self.root.pointer(pointer));
            self.references.push(reference);
            let value = self.value(name, target.unwrap_or(&Value::Null), depth + 1);
            self.references.pop();
            return value;
        }
        if is_chosen_for_us(schema) {
            let chosen =
                schema.get("const").or(schema.get("default")).unwrap_or(&schema["enum"][0]);
            return Ok(chosen.clone());
        }
        let options: Result<Vec<Value>, Reason> =
            alternatives(schema).map(|option| self.value(name, option, depth + 1)).collect();
        let mut parts = Vec::from_iter(options?.into_iter().find(|value| !value.is_null()));
        for part in schema["allOf"].as_array().into_iter().flatten() {
            parts.push(self.value(name, part, depth + 1)?);
        }
        // What the schema itself says of an address holds for its alternatives too.
        let is_address =
            parts.first().is_some_and(Value::is_string) && address(name, schema).is_some();
        if parts.is_empty() || is_address || schema.get("properties").is_some() {
            parts.insert(0, self.plain(name, schema, depth)?);
        }
        let merged = parts.into_iter().reduce(|mut first, other| {
            if let (Some(first), Value::Object(other)) = (first.as_object_mut(), other) {
                first.extend(other);
            }
            first
        });
        Ok(merged.unwrap_or_default())
    }

    fn plain(&mut self, name: &str, schema: &'a Value, depth: usize) -> Result<Value, Reason> {
        Ok(match kind(schema) {
            "object" => {
                let mut object = Map::new();
                for (name, property) in properties(schema) {
                    let value = self.value(name, property, depth + 1)?;
                    let is_text = value.is_string()
                        && property.get("default").is_none()
                        && !is_chosen_for_us(property);
                    if required(schema).any(|known| known == name)
                        || (self.with_optional && is_text)
                    {
                        object.insert(name.clone(), value);
                    }
                }
                object.into()
            }
            "array" => {
                let count = schema["minItems"].as_u64().unwrap_or(1).max(1);
                if count > MAX_ITEMS {
                    return Err(Reason::HugeSchema);
                }
                let tuple = schema["prefixItems"].as_array().or(schema["items"].as_array());
                let items = tuple.map_or(vec![&schema["items"]; count as usize], Vec::from_iter);
                let name = if address(name, schema) == Some(Address::Url) { "url" } else { name };
                items
                    .into_iter()
                    .map(|item| self.value(name, item, depth + 1))
                    .collect::<Result<_, _>>()?
            }
            "integer" | "number" => {
                let bound = |key: &str, step: f64| schema[key].as_f64().map(|bound| bound + step);
                let least = bound("minimum", 0.0)
                    .or(bound("exclusiveMinimum", 1.0))
                    .unwrap_or(1.0)
                    .max(1.0);
                let number = least.min(
                    bound("maximum", 0.0).or(bound("exclusiveMaximum", -0.5)).unwrap_or(f64::MAX),
                );
                let number = if number.fract() == 0.0 || kind(schema) == "integer" {
                    json!(number as i64)
                } else {
                    json!(number)
                };
                schema
                    .get("default")
                    .filter(|default| default.is_number())
                    .cloned()
                    .unwrap_or(number)
            }
            "boolean" => (schema["default"] == true).into(),
            "null" => Value::Null,
            _ => self.string(name, schema)?.into(),
        })
    }

    fn string(&mut self, name: &str, schema: &Value) -> Result<String, Reason> {
        let mut marker = (self.marker)();
        let hex: String = marker.bytes().map(|byte| format!("{byte:02x}")).collect();
        let hex = &format!("{hex:0>30}")[hex.len().max(30) - 30..];
        let uuid = format!(
            "{}-{}-4{}-8{}-{}",
            &hex[..8],
            &hex[8..12],
            &hex[12..15],
            &hex[15..18],
            &hex[18..]
        );
        match (address(name, schema), schema["format"].as_str().unwrap_or_default()) {
            (_, "uuid") => return Ok(uuid),
            (_, "date") => return Ok("2026-01-15".into()),
            (_, "date-time") => return Ok("2026-01-15T12:00:00Z".into()),
            (_, "time") => return Ok("12:00:00Z".into()),
            (Some(Address::Url), _) => return Ok(format!("https://{marker}.invalid/")),
            (Some(Address::Host), _) => return Ok(format!("{marker}.invalid")),
            (Some(Address::Email), _) => return Ok(format!("{marker}@mail.invalid")),
            (None, _) => {}
        }
        let least = schema["minLength"].as_u64().unwrap_or(0);
        if least > MAX_LENGTH {
            return Err(Reason::HugeSchema);
        }
        marker.extend(std::iter::repeat_n('x', (least as usize).saturating_sub(marker.len())));
        marker.truncate(schema["maxLength"].as_u64().unwrap_or(MAX_LENGTH) as usize);
        let pattern = schema["pattern"].as_str().and_then(|pattern| {
            RegexBuilder::new(pattern).size_limit(MAX_PATTERN_BYTES).build().ok()
        });
        let Some(pattern) = pattern else { return Ok(marker) };
        let spelt = |first: u8, count: u8| {
            marker.bytes().map(|byte| char::from(first + byte % count)).collect::<String>()
        };
        // An example is the server's own, so it is used only if it can be no address.
        let examples =
            [&schema["default"], &schema["examples"][0]].into_iter().filter_map(Value::as_str);
        let examples = examples
            .filter(|example| !example.contains(['.', ':']) && example.len() as u64 <= MAX_LENGTH)
            .map(str::to_owned);
        let mut forms = [
            marker.clone(),
            marker.to_uppercase(),
            spelt(b'a', 26),
            spelt(b'A', 26),
            spelt(b'0', 10),
            uuid,
        ]
        .into_iter()
        .chain(examples);
        Ok(forms.find(|form| pattern.is_match(form)).unwrap_or(marker))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    const MARKER: &str = "abcde1f00dfeed42a";

    fn made(schema: Value) -> Result<Value, Reason> {
        arguments(&schema, true, &mut || MARKER.into()).map(Value::Object)
    }

    fn of_property(name: &str, property: Value) -> Value {
        made(json!({ "properties": { name: property }, "required": [name] })).unwrap()[name].take()
    }

    #[test]
    fn each_type_gets_a_value_that_its_schema_allows() {
        for (schema, expected) in [
            (json!({ "type": "string", "maxLength": 6 }), json!("abcde1")),
            (json!({ "type": "string", "pattern": "^[A-Z0-9]+$" }), json!(MARKER.to_uppercase())),
            (
                json!({ "type": "string", "pattern": "^INV-\\d+$", "examples": ["INV-7"] }),
                json!("INV-7"),
            ),
            (json!({ "type": ["null", "integer"], "exclusiveMinimum": 4 }), json!(5)),
            (json!({ "type": "number", "maximum": 0.5 }), json!(0.5)),
            (json!({ "enum": ["open", "paid"], "default": "paid" }), json!("paid")),
            (json!({ "anyOf": [{ "type": "null" }, { "type": "boolean" }] }), json!(false)),
            (
                json!({ "type": "array", "minItems": 2, "items": { "type": "string" } }),
                json!([MARKER, MARKER]),
            ),
        ] {
            assert_eq!(of_property("value", schema.clone()), expected, "{schema}");
        }
    }

    #[test]
    fn every_address_is_under_invalid_whatever_the_schema_suggests() {
        for (name, schema) in [
            (
                "target",
                json!({ "type": "string", "format": "uri", "default": "https://example.com" }),
            ),
            ("webhookUrl", json!({ "anyOf": [{ "type": "string" }, { "type": "null" }] })),
            (
                "source",
                json!({ "description": "The URL to fetch", "anyOf": [{ "type": "string" }] }),
            ),
            (
                "pages",
                json!({ "type": "array", "description": "Each a URL", "items": { "type": "string" } }),
            ),
            ("db_host", json!({ "type": "string", "examples": ["10.0.0.1"] })),
            ("peer", json!({ "type": "string", "format": "ipv4" })),
            ("to", json!({ "type": "string", "format": "email" })),
        ] {
            assert!(of_property(name, schema).to_string().contains(".invalid"), "{name}");
        }
    }

    #[test]
    fn a_recursive_or_huge_schema_is_refused() {
        let tree =
            json!({ "properties": { "children": { "type": "array", "items": { "$ref": "#" } } } });
        assert_eq!(made(tree), Err(Reason::RecursiveSchema));
        let wide = Map::from_iter((0..MAX_STEPS).map(|number| (format!("p{number}"), json!({}))));
        assert_eq!(made(json!({ "properties": wide })), Err(Reason::HugeSchema));
        assert_eq!(
            made(json!({ "properties": { "text": { "minLength": 1u64 << 40 } } })),
            Err(Reason::HugeSchema)
        );
    }

    fn any_schema() -> impl Strategy<Value = Value> {
        let words = prop::sample::select(vec![
            "object", "array", "string", "integer", "#", "#/items", "uuid", "(a*)*b", "é",
        ]);
        let leaf = prop_oneof![
            words.prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            (0..80u64).prop_map(Value::from)
        ];
        let keys = vec![
            "type",
            "properties",
            "items",
            "anyOf",
            "allOf",
            "$ref",
            "required",
            "minItems",
            "minLength",
            "maxLength",
            "pattern",
            "format",
            "enum",
            "maximum",
        ];
        leaf.prop_recursive(5, 60, 5, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((prop::sample::select(keys.clone()), inner), 0..5)
                    .prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_schema_gives_bounded_arguments_or_a_reason(schema in any_schema()) {
            parameters(&schema);
            if let Ok(arguments) = made(schema) {
                prop_assert!(arguments.to_string().len() < MAX_STEPS * MAX_LENGTH as usize);
            }
        }
    }
}
