//! JSON that is parsed on demand, and accepted whenever `JSON.parse` accepts it.
//!
//! `serde_json::Value` would refuse deep nesting, huge numbers and lone surrogates, and so lose
//! requests that the server goes on to serve.

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use std::{borrow::Cow, fmt};

/// Bounds the memory for one level of a hostile message. Further members or items are skipped.
const MAX_CHILDREN: usize = 1 << 16;

/// The text of one valid JSON value. It is parsed one level at a time.
#[derive(Clone, Copy, Debug)]
pub struct Json<'a>(&'a str);

/// An object's names and values, in order.
pub type Members<'a> = Vec<(Cow<'a, str>, Json<'a>)>;

/// The last member of this name, as in JavaScript.
pub fn member<'a>(members: &Members<'a>, name: &str) -> Option<Json<'a>> {
    members.iter().rev().find(|member| member.0 == name).map(|member| member.1)
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str::<&RawValue>(text).ok().map(|raw| Self(raw.get()))
    }

    pub fn source(self) -> &'a str {
        self.0
    }

    pub fn is_array(self) -> bool {
        self.0.starts_with('[')
    }

    /// Empty unless this is an object.
    pub fn members(self) -> Members<'a> {
        if self.0.starts_with('{') { self.children() } else { Vec::new() }
    }

    /// Empty unless this is an array.
    pub fn items(self) -> Vec<Self> {
        let children = if self.is_array() { self.children() } else { Vec::new() };
        children.into_iter().map(|(_, item)| item).collect()
    }

    pub fn get(self, name: &str) -> Option<Self> {
        member(&self.members(), name)
    }

    pub fn string(self) -> Option<Cow<'a, str>> {
        let content = self.0.strip_prefix('"')?.strip_suffix('"')?;
        if !content.contains('\\') {
            return Some(content.into());
        }
        serde_json::from_str(self.0).ok().map(|Lossy(text)| text)
    }

    /// A string's content, or a number as it was written.
    pub fn scalar(self) -> Option<Cow<'a, str>> {
        let is_number = self.0.starts_with(|first: char| first == '-' || first.is_ascii_digit());
        if is_number { Some(self.0.into()) } else { self.string() }
    }

    fn children(self) -> Members<'a> {
        serde_json::Deserializer::from_str(self.0).deserialize_any(Children).unwrap_or_default()
    }
}

struct Children;

impl<'a> Visitor<'a> for Children {
    type Value = Members<'a>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((Lossy(name), value)) = map.next_entry::<_, &RawValue>()? {
            if members.len() < MAX_CHILDREN {
                members.push((name, Json(value.get())));
            }
        }
        Ok(members)
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut sequence: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(value) = sequence.next_element::<&RawValue>()? {
            if items.len() < MAX_CHILDREN {
                items.push(("".into(), Json(value.get())));
            }
        }
        Ok(items)
    }
}

/// A string that is read as bytes, because only then does serde_json allow lone surrogates.
struct Lossy<'a>(Cow<'a, str>);

impl<'a> Deserialize<'a> for Lossy<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Lossy("".into()))
    }
}

impl<'a> Visitor<'a> for Lossy<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_borrowed_bytes<E>(self, bytes: &'a [u8]) -> Result<Self, E> {
        Ok(Self(String::from_utf8_lossy(bytes)))
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(String::from_utf8_lossy(bytes).into_owned().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    #[test]
    fn accepts_what_javascript_accepts() {
        let deep = "[".repeat(100_000) + &"]".repeat(100_000);
        let text = format!(r#"{{"\ud800":1e999,"deep":{deep},"id":1,"id":"a\udc00"}}"#);
        assert!(Json::parse(&text).unwrap().get("id").unwrap().string().unwrap().starts_with('a'));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn agrees_with_serde_json(name in ".{0,9}", value in ".{0,20}", number in any::<i64>()) {
            let text = serde_json::json!([{ &name: &value }, number]).to_string();
            let items = Json::parse(&text).unwrap().items();
            prop_assert_eq!(items[0].get(&name).unwrap().string().unwrap(), value);
            prop_assert_eq!(items[1].scalar().unwrap(), number.to_string());
        }
    }
}
