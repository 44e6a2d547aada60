//! The shapes that a key's value can have, as functions for `#[serde(deserialize_with)]`.
//!
//! Each value is checked inside its visitor, because `toml` gives an error that is raised there the
//! position of that value. `Spanned` cannot do this for an item that stands without its brackets.

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeOwned, Error, MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, StrDeserializer},
    },
};
use std::{fmt, marker::PhantomData};

const TABLE: &str = "a table";

/// A value that is written as a string.
pub trait FromText: Sized {
    /// Completes "this must be …".
    const EXPECTED: &str = "a string in quotes";

    fn from_text(text: &str) -> Result<Self, String>;
}

/// A value that is written as a table.
pub trait FromTable: Sized {
    type Keys: DeserializeOwned;

    fn from_keys(keys: Self::Keys) -> Result<Self, String>;
}

/// One string.
pub fn optional<'de, D: Deserializer<'de>, T: FromText>(input: D) -> Result<Option<T>, D::Error> {
    Ok(Some(Text::deserialize(input)?.0))
}

/// A list of strings, or one string.
pub fn strings<'de, D: Deserializer<'de>, T: FromText>(input: D) -> Result<Vec<T>, D::Error> {
    let items: Vec<Text<T>> = input.deserialize_any(ListVisitor(T::EXPECTED, PhantomData))?;
    Ok(items.into_iter().map(|item| item.0).collect())
}

/// A list of tables, or one table.
pub fn tables<'de, D: Deserializer<'de>, T: FromTable>(input: D) -> Result<Vec<T>, D::Error> {
    let items: Vec<Table<T>> = input.deserialize_any(ListVisitor(TABLE, PhantomData))?;
    Ok(items.into_iter().map(|item| item.0).collect())
}

/// A table whose keys the user chooses.
pub fn pairs<'de, D: Deserializer<'de>, K: FromText, V: FromText>(
    input: D,
) -> Result<Vec<(K, V)>, D::Error> {
    input.deserialize_map(PairsVisitor(PhantomData))
}

struct Text<T>(T);
struct TextVisitor<T>(PhantomData<T>);

impl<'de, T: FromText> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_str(TextVisitor(PhantomData)).map(Self)
    }
}

impl<T: FromText> Visitor<'_> for TextVisitor<T> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(T::EXPECTED)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text).map_err(E::custom)
    }
}

struct Table<T>(T);
struct TableVisitor<T>(PhantomData<T>);

impl<'de, T: FromTable> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(TableVisitor(PhantomData)).map(Self)
    }
}

impl<'de, T: FromTable> Visitor<'de> for TableVisitor<T> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(TABLE)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        let keys = T::Keys::deserialize(MapAccessDeserializer::new(map))?;
        T::from_keys(keys).map_err(Error::custom)
    }
}

/// Holds the description of one item.
struct ListVisitor<T>(&'static str, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for ListVisitor<T> {
    type Value = Vec<T>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<T>, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect()
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(StrDeserializer::<E>::new(text))?])
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
        Ok(vec![T::deserialize(MapAccessDeserializer::new(map))?])
    }
}

struct PairsVisitor<K, V>(PhantomData<(K, V)>);

impl<'de, K: FromText, V: FromText> Visitor<'de> for PairsVisitor<K, V> {
    type Value = Vec<(K, V)>;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(TABLE)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut pairs = Vec::new();
        while let Some((Text(key), Text(value))) = map.next_entry()? {
            pairs.push((key, value));
        }
        Ok(pairs)
    }
}
