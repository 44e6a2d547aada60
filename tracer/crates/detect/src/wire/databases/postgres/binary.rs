//! Values in Postgres's binary format, as the text that an application would show.

use crate::wire::databases::{
    cursor::Cursor,
    values::{MAX_BYTES, date, printable, text, text_or_hex, timestamp, uuid},
};
use std::fmt::Write;

/// The ids of built-in types, which never change.
const BOOL: u32 = 16;
const BYTEA: u32 = 17;
const INT8: u32 = 20;
const INT2: u32 = 21;
const INT4: u32 = 23;
const OID: u32 = 26;
const FLOAT4: u32 = 700;
const FLOAT8: u32 = 701;
const DATE: u32 = 1082;
const TIMESTAMP: u32 = 1114;
const TIMESTAMPTZ: u32 = 1184;
const NUMERIC: u32 = 1700;
const UUID: u32 = 2950;
const JSONB: u32 = 3802;
/// Of those types, and of the types of text.
const ARRAYS: [u32; 17] = [
    199, 1000, 1001, 1005, 1007, 1009, 1014, 1015, 1016, 1021, 1022, 1028, 1115, 1182, 1185, 1231,
    2951,
];
/// From 1970 to 2000, where Postgres counts from.
const EPOCH_DAYS: i64 = 10_957;
/// Eight bytes can describe a number of 130,000 digits, which is nobody's id.
const MAX_DIGIT_GROUPS: i16 = 16;

/// A `type_id` of 0 stands for a type that is not known.
pub fn decode(type_id: u32, bytes: &[u8]) -> String {
    let array = if ARRAYS.contains(&type_id) { array(Cursor(bytes)) } else { None };
    array.unwrap_or_else(|| element(type_id, bytes))
}

fn element(type_id: u32, bytes: &[u8]) -> String {
    scalar(type_id, bytes).unwrap_or_else(|| guess(bytes))
}

fn integer(bytes: &[u8]) -> Option<i64> {
    match *bytes {
        [high, low] => Some(i16::from_be_bytes([high, low]).into()),
        [_, _, _, _] => Some(i32::from_be_bytes(bytes.try_into().ok()?).into()),
        _ => Some(i64::from_be_bytes(bytes.try_into().ok()?)),
    }
}

fn scalar(type_id: u32, bytes: &[u8]) -> Option<String> {
    Some(match type_id {
        BOOL => if bytes == [0] { "f" } else { "t" }.into(),
        BYTEA => text_or_hex(bytes),
        INT2 | INT4 | INT8 => integer(bytes)?.to_string(),
        OID => Cursor(bytes).u32_be()?.to_string(),
        FLOAT4 => f32::from_be_bytes(bytes.try_into().ok()?).to_string(),
        FLOAT8 => f64::from_be_bytes(bytes.try_into().ok()?).to_string(),
        DATE => date(i64::from(i32::from_be_bytes(bytes.try_into().ok()?)) + EPOCH_DAYS),
        TIMESTAMP | TIMESTAMPTZ => {
            timestamp(integer(bytes)?.div_euclid(1000) + EPOCH_DAYS * 86_400_000)
        }
        NUMERIC => numeric(Cursor(bytes))?,
        UUID => uuid(bytes.try_into().ok()?),
        JSONB => text(bytes.strip_prefix(&[1])?),
        _ => return None,
    })
}

/// All types of text are their own bytes. The others are told by their size.
fn guess(bytes: &[u8]) -> String {
    let known = printable(bytes).map(String::from).or_else(|| match bytes {
        [1, b'{' | b'[', ..] => scalar(JSONB, bytes),
        _ => scalar(INT8, bytes).or_else(|| scalar(UUID, bytes)),
    });
    known.unwrap_or_else(|| text_or_hex(bytes))
}

/// Its digits come in groups of four, and its weight is the place of the first group.
fn numeric(mut body: Cursor) -> Option<String> {
    let (_groups, weight) = (body.u16_be()?, body.u16_be()? as i16);
    let (sign, scale) = (body.u16_be()?, usize::from(body.u16_be()?));
    let mut number = String::from(match sign {
        0 => "",
        0x4000 => "-",
        _ => return Some("NaN".into()),
    });
    if weight > MAX_DIGIT_GROUPS {
        return None;
    }
    let (mut whole, mut fraction) = (String::new(), String::new());
    let fraction_groups = scale.div_ceil(4).min(MAX_DIGIT_GROUPS as usize) as i16;
    for place in (-fraction_groups..=weight.max(0)).rev() {
        let group = if place > weight { 0 } else { body.u16_be().unwrap_or(0) };
        write!(if place < 0 { &mut fraction } else { &mut whole }, "{group:04}").ok()?;
    }
    number += Some(whole.trim_start_matches('0')).filter(|rest| !rest.is_empty()).unwrap_or("0");
    fraction.truncate(scale);
    Some(if fraction.is_empty() { number } else { format!("{number}.{fraction}") })
}

/// As a flat list in JSON.
fn array(mut body: Cursor) -> Option<String> {
    let (dimensions, _has_nulls, type_id) = (body.u32_be()?, body.u32_be()?, body.u32_be()?);
    body.take(dimensions as usize * 8)?;
    let (mut elements, mut bytes) = (Vec::new(), 0);
    while let Some(length) = body.u32_be().filter(|_| bytes < MAX_BYTES) {
        if length != u32::MAX {
            let element = element(type_id, body.take_up_to(length as usize));
            bytes += element.len() + size_of::<String>();
            elements.push(element);
        }
    }
    serde_json::to_string(&elements).ok()
}
