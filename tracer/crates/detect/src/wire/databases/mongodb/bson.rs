//! Reads BSON in place. A document that was cut gives the fields that it still has.

use crate::wire::databases::{
    cursor::Cursor,
    values::{hex, text, text_or_hex, timestamp, uuid},
};

/// The server stores nothing deeper, and a command adds a few levels.
pub const MAX_DEPTH: usize = 110;

/// The bytes after its length.
#[derive(Clone, Copy, Default)]
pub struct Document<'a>(&'a [u8]);

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Document(Document<'a>),
    Array(Document<'a>),
    String(&'a [u8]),
    Integer(i64),
    Double(f64),
    Decimal(u128),
    ObjectId(&'a [u8]),
    Binary(&'a [u8]),
    Uuid([u8; 16]),
    /// Milliseconds since 1970.
    Date(i64),
    /// Null, a boolean, or something that only the server uses.
    Other,
}

fn string<'a>(bytes: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let length = bytes.little_endian(4)? as usize;
    let text = bytes.take_up_to(length);
    Some(text.strip_suffix(&[0]).unwrap_or(text))
}

fn field<'a>(bytes: &mut Cursor<'a>) -> Option<(&'a [u8], Value<'a>)> {
    let (kind, name) = (bytes.byte()?, bytes.until_zero()?);
    let value = match kind {
        0x01 => Value::Double(f64::from_le_bytes(bytes.array()?)),
        0x02 | 0x0d | 0x0e => Value::String(string(bytes)?),
        0x03 => Value::Document(Document::take(bytes)?),
        0x04 => Value::Array(Document::take(bytes)?),
        0x05 => match (bytes.little_endian(4)?, bytes.byte()?) {
            (16, 3 | 4) => Value::Uuid(bytes.array()?),
            (length, _) => Value::Binary(bytes.take_up_to(length as usize)),
        },
        0x07 => Value::ObjectId(bytes.take(12)?),
        0x09 => Value::Date(i64::from_le_bytes(bytes.array()?)),
        // A regular expression, and its options.
        0x0b => Value::String((bytes.until_zero()?, bytes.until_zero()?).0),
        0x10 => Value::Integer(i32::from_le_bytes(bytes.array()?).into()),
        0x12 => Value::Integer(i64::from_le_bytes(bytes.array()?)),
        0x13 => Value::Decimal(u128::from_le_bytes(bytes.array()?)),
        0x06 | 0x0a | 0x7f | 0xff => Value::Other,
        0x08 => bytes.take(1).map(|_| Value::Other)?,
        0x11 => bytes.take(8).map(|_| Value::Other)?,
        0x0c => string(bytes).and_then(|_| bytes.take(12)).map(Value::ObjectId)?,
        0x0f => Document::take(bytes).map(|_| Value::Other)?,
        _ => return None,
    };
    Some((name, value))
}

impl<'a> Document<'a> {
    pub fn take(bytes: &mut Cursor<'a>) -> Option<Self> {
        let length = (bytes.little_endian(4)? as usize).checked_sub(4)?;
        Some(Self(bytes.take_up_to(length)))
    }

    pub fn fields(self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        let mut bytes = Cursor(self.0);
        std::iter::from_fn(move || field(&mut bytes)).fuse()
    }

    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.fields().find(|field| field.0 == name.as_bytes()).map(|field| field.1)
    }

    /// Whether it is whole, and nested no deeper than `depth_left`.
    pub fn is_sound(self, depth_left: usize) -> bool {
        let mut bytes = Cursor(self.0);
        while bytes.0 != [0] {
            let Some((_, value)) = field(&mut bytes) else { return false };
            if value
                .inside()
                .is_some_and(|inner| depth_left == 0 || !inner.is_sound(depth_left - 1))
            {
                return false;
            }
        }
        true
    }
}

impl<'a> Value<'a> {
    /// The fields of a document, or the items of an array.
    pub fn inside(self) -> Option<Document<'a>> {
        match self {
            Self::Document(inner) | Self::Array(inner) => Some(inner),
            _ => None,
        }
    }

    /// As an application would show it.
    pub fn text(self) -> Option<String> {
        Some(match self {
            Self::String(bytes) => text(bytes),
            Self::Integer(number) => number.to_string(),
            Self::Double(number) => number.to_string(),
            Self::Decimal(bits) => decimal(bits),
            Self::ObjectId(bytes) => hex(bytes),
            Self::Binary(bytes) => text_or_hex(bytes),
            Self::Uuid(bytes) => uuid(&bytes),
            Self::Date(unix_ms) => timestamp(unix_ms),
            Self::Document(_) | Self::Array(_) | Self::Other => return None,
        })
    }
}

/// IEEE 754's decimal128: a sign, 14 bits of exponent, and 113 bits of digits.
fn decimal(bits: u128) -> String {
    const EXPONENT_BIAS: i32 = 6176;
    const MAX_DIGITS: i32 = 34;
    if bits >> 125 & 0b11 == 0b11 {
        return "NaN".into();
    }
    let sign = if bits >> 127 == 1 { "-" } else { "" };
    let (exponent, digits) =
        ((bits >> 113 & 0x3fff) as i32 - EXPONENT_BIAS, bits & ((1 << 113) - 1));
    match -exponent {
        0 => format!("{sign}{digits}"),
        places @ 1..=MAX_DIGITS => {
            let (unit, places) = (10u128.pow(places as u32), places as usize);
            format!("{sign}{}.{:0places$}", digits / unit, digits % unit)
        }
        _ => format!("{sign}{digits}E{exponent:+}"),
    }
}
