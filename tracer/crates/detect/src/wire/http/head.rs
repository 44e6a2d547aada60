//! The head of an HTTP request or response.

use std::borrow::Cow;

/// Node accepts 128 over HTTP/2, unless it is told otherwise. Real requests have a few dozen.
pub const MAX_HEADERS: usize = 256;

/// The direction of an HTTP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Request,
    Response,
}

/// The start line and the headers. A request has no status, and a response no method or target.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Head {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub status: u16,
    /// With names in lower case.
    pub headers: Vec<(String, String)>,
}

impl Head {
    pub fn parse(side: Side, bytes: &[u8]) -> Option<Self> {
        let mut slots = [const { std::mem::MaybeUninit::uninit() }; MAX_HEADERS];
        let config = httparse::ParserConfig::default();
        let owned = |headers: &[httparse::Header]| {
            let pairs = headers.iter().map(|header| {
                (
                    header.name.to_ascii_lowercase(),
                    String::from_utf8_lossy(header.value).into_owned(),
                )
            });
            pairs.collect()
        };
        if side == Side::Response {
            let mut response = httparse::Response::new(&mut []);
            config.parse_response_with_uninit_headers(&mut response, bytes, &mut slots).ok()?;
            return Some(Self {
                status: response.code?,
                headers: owned(response.headers),
                ..Self::default()
            });
        }
        let mut request = httparse::Request::new(&mut []);
        config.parse_request_with_uninit_headers(&mut request, bytes, &mut slots).ok()?;
        let (method, target) = (request.method?.to_owned(), request.path?.to_owned());
        Some(Self { method, target, status: 0, headers: owned(request.headers) })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str())
    }

    /// Whether a header's value has `word` in it, in any letter case.
    pub fn says(&self, name: &str, word: &str) -> bool {
        let mut values = self.headers.iter().filter(|header| header.0 == name);
        values.any(|header| header.1.to_ascii_lowercase().contains(word))
    }

    pub fn path(&self) -> &str {
        self.target.split('?').next().unwrap_or_default()
    }

    pub fn query(&self) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
        form_urlencoded::parse(self.target.split_once('?').unwrap_or_default().1.as_bytes())
    }

    pub fn cookies(&self) -> impl Iterator<Item = (&str, &str)> {
        let lists = self.headers.iter().filter(|header| header.0 == "cookie");
        lists
            .flat_map(|header| header.1.split(';'))
            .filter_map(|cookie| cookie.trim().split_once('='))
    }

    /// Whether it is of the revisions from 2026 on, which have no sessions.
    pub fn is_sessionless(&self) -> bool {
        self.header("mcp-protocol-version").is_some_and(|version| version.trim() >= "2026-07-28")
    }

    /// The MCP session that a request names or a response issues.
    pub fn session(&self) -> Option<String> {
        let in_query = || {
            self.query()
                .find(|(name, _)| name == "sessionId" || name == "session_id")
                .map(|pair| pair.1.into_owned())
        };
        self.header("mcp-session-id")
            .map(str::to_owned)
            .or_else(in_query)
            .filter(|id| !id.is_empty())
    }
}
