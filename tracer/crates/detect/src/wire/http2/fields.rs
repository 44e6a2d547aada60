//! From the header fields of HTTP/2 to the `Head` that HTTP/1 would have.

use crate::wire::{
    http::{Head, MAX_HEAD_BYTES, MAX_HEADERS},
    text::Buffer,
};
use skillspy_event::Skip;

/// The fields of one head, in the form of `Http2Step::FieldsSent`.
pub struct Fields(Buffer);

impl Default for Fields {
    fn default() -> Self {
        Self(Buffer::new(MAX_HEAD_BYTES))
    }
}

impl Fields {
    pub fn buffered(&self) -> usize {
        self.0.buffered()
    }

    /// Takes the bytes of `Http2Step::FieldsSent`.
    pub fn push_list(&mut self, bytes: &[u8]) {
        self.0.push(bytes);
    }

    /// Takes the bytes of `Http2Step::FieldRead`.
    pub fn push_field(&mut self, bytes: &[u8]) {
        if !self.0.is_empty() && bytes.contains(&0) {
            self.0.push(&[0, 0]);
        }
        self.0.push(bytes);
    }

    /// A head is whole or is refused, since a missing field could be the one that names the user.
    pub fn take_head(&mut self) -> Result<Head, Skip> {
        let fields = std::mem::take(self);
        let mut rest = fields.0.bytes()?;
        let mut head = Head::default();
        let mut authority = None;
        while !rest.is_empty() {
            let mut parts = rest.splitn(3, |&byte| byte == 0);
            let name = parts.next().filter(|name| is_name(name)).ok_or(Skip::Malformed)?;
            let value = String::from_utf8_lossy(parts.next().ok_or(Skip::Malformed)?).into_owned();
            rest = parts.next().and_then(|after| after.get(1..)).unwrap_or_default();
            match name {
                b":method" => head.method = value,
                b":path" => head.target = value,
                b":status" => head.status = value.parse().map_err(|_| Skip::Malformed)?,
                b":authority" => authority = Some(value),
                // An extended CONNECT says here what HTTP/1 says in this header.
                b":protocol" => head.headers.push(("upgrade".into(), value)),
                [b':', ..] => {}
                _ if head.headers.len() >= MAX_HEADERS => return Err(Skip::TooLarge),
                _ => head.headers.push((String::from_utf8_lossy(name).to_lowercase(), value)),
            }
        }
        if let Some(host) = authority {
            head.headers.retain(|(name, _)| name != "host");
            head.headers.insert(0, ("host".into(), host));
        }
        Ok(head)
    }
}

fn is_name(bytes: &[u8]) -> bool {
    !bytes.is_empty() && bytes.iter().all(u8::is_ascii_graphic)
}
