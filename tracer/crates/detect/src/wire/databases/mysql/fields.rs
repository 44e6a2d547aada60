//! The encodings of values, and the parameters of a prepared statement.

use crate::wire::databases::{cursor::Cursor, values::text_or_hex};

/// For a statement that was prepared before the attach, each count up to this one is tried.
const MAX_GUESSED_PARAMETERS: usize = 256;
/// The server allows no more.
const MAX_PARAMETERS: u64 = 0xffff;
const NULL: u8 = 6;

/// A number that gives its own size.
pub fn length(fields: &mut Cursor) -> Option<u64> {
    match fields.byte()? {
        small @ ..=0xfa => Some(small.into()),
        0xfc => fields.little_endian(2),
        0xfd => fields.little_endian(3),
        0xfe => fields.little_endian(8),
        _ => None,
    }
}

/// It is shorter than it says where its packet was cut.
pub fn string<'a>(fields: &mut Cursor<'a>) -> Option<&'a [u8]> {
    let length = length(fields)?;
    Some(fields.take_up_to(length as usize))
}

pub fn is_set(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

/// The type of a column or a parameter.
#[derive(Clone, Copy)]
pub struct Type {
    pub code: u8,
    pub is_unsigned: bool,
}

/// How a type's values are written in the binary protocol.
#[derive(PartialEq)]
enum Encoding {
    Integer { bytes: usize },
    Float,
    Double,
    Date,
    Time,
    String,
}

impl Type {
    fn encoding(self) -> Option<Encoding> {
        Some(match self.code {
            1 => Encoding::Integer { bytes: 1 },
            2 | 13 => Encoding::Integer { bytes: 2 },
            3 | 9 => Encoding::Integer { bytes: 4 },
            8 => Encoding::Integer { bytes: 8 },
            4 => Encoding::Float,
            5 => Encoding::Double,
            7 | 10 | 12 => Encoding::Date,
            11 => Encoding::Time,
            0 | NULL | 15 | 16 | 242.. => Encoding::String,
            _ => return None,
        })
    }

    pub fn read(self, fields: &mut Cursor) -> Option<String> {
        Some(match self.encoding()? {
            Encoding::Integer { bytes } if self.is_unsigned => {
                fields.little_endian(bytes)?.to_string()
            }
            Encoding::Integer { bytes } => {
                let unused_bits = 64 - 8 * bytes;
                ((fields.little_endian(bytes)? << unused_bits) as i64 >> unused_bits).to_string()
            }
            Encoding::Float => f32::from_le_bytes(fields.array()?).to_string(),
            Encoding::Double => f64::from_le_bytes(fields.array()?).to_string(),
            Encoding::Date => date(Cursor(string(fields)?)),
            Encoding::Time => time(Cursor(string(fields)?)),
            Encoding::String => text_or_hex(string(fields)?),
        })
    }
}

/// Fields at the end that are zero are left out.
fn date(mut fields: Cursor) -> String {
    let has_time = fields.0.len() > 4;
    let [year, month, day, hours, minutes, seconds] =
        [2, 1, 1, 1, 1, 1].map(|bytes| fields.little_endian(bytes).unwrap_or(0));
    let date = format!("{year:04}-{month:02}-{day:02}");
    if has_time { format!("{date} {hours:02}:{minutes:02}:{seconds:02}") } else { date }
}

fn time(mut fields: Cursor) -> String {
    let [is_negative, days, hours, minutes, seconds] =
        [1, 4, 1, 1, 1].map(|bytes| fields.little_endian(bytes).unwrap_or(0));
    let sign = if is_negative == 1 { "-" } else { "" };
    format!("{sign}{:02}:{minutes:02}:{seconds:02}", days * 24 + hours)
}

#[derive(Default)]
pub struct Parameters {
    pub types: Vec<Type>,
    pub values: Vec<Option<String>>,
}

/// One way to read a list of parameters.
#[derive(Clone, Copy)]
struct Layout<'a> {
    count: usize,
    /// MySQL 8 gives each a name, and adds the query's attributes to them.
    has_names: bool,
    earlier_types: &'a [Type],
    is_cut: bool,
}

impl Layout<'_> {
    fn types(self, body: &mut Cursor) -> Option<Vec<Type>> {
        let read_type = |body: &mut Cursor| {
            let [code, flags @ (0 | 0x80)] = body.array()? else { return None };
            if self.has_names {
                string(body)?;
            }
            Some(Type { code, is_unsigned: flags != 0 }).filter(|kind| kind.encoding().is_some())
        };
        match body.byte()? {
            0 if self.earlier_types.len() == self.count => Some(self.earlier_types.to_vec()),
            1 => (0..self.count).map(|_| read_type(body)).collect(),
            _ => None,
        }
    }

    fn read(self, body: &mut Cursor) -> Option<Parameters> {
        if self.count == 0 {
            return Some(Parameters::default());
        }
        let nulls = body.take(self.count.div_ceil(8))?;
        let (types, mut values) = (self.types(body)?, Vec::new());
        for (index, kind) in types.iter().enumerate() {
            if is_set(nulls, index) || kind.code == NULL {
                values.push(None);
                continue;
            }
            // A string that overruns its packet shows that the layout is the wrong one.
            let mut ahead = *body;
            let is_whole = kind.encoding() != Some(Encoding::String)
                || length(&mut ahead).is_some_and(|length| length <= ahead.0.len() as u64);
            let value = kind.read(body);
            if !self.is_cut && (!is_whole || value.is_none()) {
                return None;
            }
            values.push(value);
        }
        Some(Parameters { types, values })
    }
}

impl Parameters {
    /// Finds the layout that takes up exactly the rest of an execute command.
    pub fn of(
        body: Cursor,
        count: Option<usize>,
        earlier_types: &[Type],
        is_cut: bool,
    ) -> Option<Self> {
        let read = |mut body: Cursor, count, has_names| {
            let layout = Layout { count, has_names, earlier_types, is_cut };
            layout.read(&mut body).filter(|_| body.is_empty())
        };
        let with_names = || {
            let mut body = body;
            let count = length(&mut body).filter(|&count| count <= MAX_PARAMETERS)?;
            read(body, count as usize, true)
        };
        let mut counts = count.map_or(0..=MAX_GUESSED_PARAMETERS, |count| count..=count);
        counts.find_map(|count| read(body, count, false)).or_else(with_names)
    }
}

/// The SQL of a query. MySQL 8 has a count of attributes before it, then a 1, then the attributes.
pub fn without_attributes(body: &[u8]) -> &[u8] {
    let [count, 1, rest @ ..] = body else { return body };
    let (count, mut rest) = (usize::from(*count), Cursor(rest));
    let layout = Layout { count, has_names: true, earlier_types: &[], is_cut: false };
    layout.read(&mut rest).map_or(body, |_| rest.0)
}
