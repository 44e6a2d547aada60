//! Ties the kernel side's tokens for async contexts to requests.
//!
//! A token stands for a read or for a `JSON.parse`. A read's token belongs to the unit whose bytes
//! it holds. A parse's belongs to the unit whose text it has, or else to whoever called it.

use crate::wire::Unit;
use skillspy_abi::{PARSE_PREFIX_BYTES, owner};
use skillspy_event::{
    Seq,
    bounded::{BoundedMap, BoundedQueue},
};

const MAX_UNITS: usize = 1 << 16;
/// A unit usually has two tokens: its read's and its parse's.
const MAX_TOKENS: usize = 2 * MAX_UNITS;
const MAX_UNPARSED: usize = 1 << 12;
const MAX_OPEN: usize = 1 << 16;

/// What the main thread works for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Nobody,
    /// It may be any request.
    Unsure,
    Request(Seq),
    /// Not all of the unit is here, so it is not known yet whether it is a request.
    Arriving(Unit),
}

/// The most recent entries of a table whose keys count up.
#[derive(Default)]
struct Recent<const CAPACITY: usize>(Vec<Option<(u64, Context)>>);

impl<const CAPACITY: usize> Recent<CAPACITY> {
    fn get(&self, key: u64) -> Option<Context> {
        let (found, value) = (*self.0.get(key as usize % CAPACITY)?)?;
        (found == key).then_some(value)
    }

    /// Returns what had to make room.
    fn set(&mut self, key: u64, value: Context) -> Option<Context> {
        let index = key as usize % CAPACITY;
        if index >= self.0.len() {
            self.0.resize(index + 1, None);
        }
        self.0[index].replace((key, value)).filter(|old| old.0 != key).map(|old| old.1)
    }
}

/// What a message came in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// A read of HTTP or of stdin, with its token.
    Read(u64),
    /// The kernel side cannot tell a WebSocket from any other socket, so its reads have no token.
    Socket,
}

impl Source {
    fn is_http(self) -> bool {
        matches!(self, Self::Read(token) if token & owner::FROM_HTTP != 0)
    }
}

/// A message that the server has yet to parse.
struct Unparsed {
    unit: Unit,
    source: Source,
    /// Its length in UTF-16 units, without and with the white space at its end.
    lengths: std::ops::RangeInclusive<usize>,
    start: Vec<u16>,
}

/// How far an open request has been followed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// The attribution probes saw it arrive.
    Read,
    Parsed,
    /// A plain route, which may never parse anything. Its read holds no other request.
    Route,
}

/// The context of each recent token.
#[derive(Default)]
pub struct Contexts {
    /// By the token without its lowest bit, which is a flag. `Arriving` here only names the unit, and
    /// `units` says what became of it.
    tokens: Recent<MAX_TOKENS>,
    units: Recent<MAX_UNITS>,
    unparsed: BoundedQueue<Unparsed, MAX_UNPARSED>,
    /// Requests without a reply whose work can be told from all other work.
    open: BoundedMap<Seq, Progress, MAX_OPEN>,
}

impl Contexts {
    pub fn of(&self, token: u64) -> Context {
        self.resolve(self.binding(token))
    }

    /// What has become of a context that was still arriving.
    pub fn resolve(&self, context: Context) -> Context {
        match context {
            Context::Arriving(unit) => self.units.get(unit).unwrap_or(Context::Nobody),
            other => other,
        }
    }

    /// The read with this token holds bytes of a unit.
    pub fn on_bytes(&mut self, token: u64, unit: Unit) {
        if self.units.get(unit).is_none() {
            let evicted = self.units.set(unit, Context::Arriving(unit));
            self.stop_following(evicted);
        }
        let shares_read =
            self.tokens.get(token / 2).is_some_and(|known| known != Context::Arriving(unit));
        self.bind(token, if shares_read { Context::Unsure } else { Context::Arriving(unit) });
    }

    /// The request is a plain route. This comes after `on_arrived`.
    pub fn on_route(&mut self, token: u64, request: Seq) {
        if self.of(token) == Context::Request(request) && !self.open.is_full() {
            self.open.insert(request, Progress::Route);
        }
    }

    /// `request` is `None` unless the unit holds exactly one: a batch's members share one parse.
    pub fn on_arrived(&mut self, source: Source, unit: Unit, text: &str, request: Option<Seq>) {
        self.units.set(unit, request.map_or(Context::Nobody, Context::Request));
        if matches!(source, Source::Read(..owner::FIRST_TOKEN)) || text.is_empty() {
            return;
        }
        let length = if text.is_ascii() { text.len() } else { text.encode_utf16().count() };
        self.unparsed.push(Unparsed {
            unit,
            source,
            lengths: length - (text.len() - text.trim_ascii_end().len())..=length,
            start: text.encode_utf16().take(PARSE_PREFIX_BYTES).collect(),
        });
        if let Some(request) = request {
            self.open.insert(request, Progress::Read);
        }
    }

    /// `length` and `start` are those of the argument of `JSON.parse`.
    pub fn on_parse(&mut self, token: u64, parent_token: u64, length: usize, start: &[u16]) {
        let parent = self.binding(parent_token);
        let fits = |(_, message): &(usize, &Unparsed)| {
            message.lengths.contains(&length) && message.start.starts_with(start)
        };
        let mut candidates = self.unparsed.iter().enumerate().filter(fits);
        let parents = candidates.clone().find(|(_, message)| {
            message.source.is_http() && parent == Context::Arriving(message.unit)
        });
        // A request that parses its own body again must not take another request's that looks the same.
        let has_parsed = matches!(self.of(parent_token), Context::Request(seq) if self.open.get(&seq) == Some(&Progress::Parsed));
        let index = match (parents, candidates.next(), candidates.next()) {
            (Some((index, _)), ..) => index,
            // The caller of this parse is the socket's last writer, which says nothing.
            (_, Some((index, Unparsed { source: Source::Socket, .. })), second) => match second {
                None => index,
                Some(_) => return self.bind(token, Context::Unsure),
            },
            // Lines are parsed in the order in which they came.
            (_, Some((index, message)), _) if !message.source.is_http() => index,
            (_, Some((index, _)), None) if !has_parsed && !start.is_empty() => index,
            (_, Some(_), _) if !has_parsed => return self.bind(token, Context::Unsure),
            _ => return self.bind(token, parent),
        };
        let Some(Unparsed { unit, .. }) = self.unparsed.remove(index) else { return };
        self.bind(token, Context::Arriving(unit));
        if let Some(Context::Request(seq)) = self.units.get(unit)
            && let Some(progress) = self.open.get_mut(&seq)
        {
            *progress = Progress::Parsed;
        }
    }

    /// Says whether all of the request's work could be told from other work.
    pub fn on_answered(&mut self, request: Seq, refused: bool) -> bool {
        let progress = self.open.remove(&request);
        if matches!(progress, Some(Progress::Read | Progress::Route)) {
            let units = &self.units;
            self.unparsed
                .retain(|message| units.get(message.unit) != Some(Context::Request(request)));
        }
        matches!(progress, Some(Progress::Parsed | Progress::Route))
            || (refused && progress.is_some())
    }

    /// A table has evicted this context, so some of its request's work may go unseen.
    fn stop_following(&mut self, context: Option<Context>) {
        if let Some(Context::Request(seq)) = context {
            self.open.remove(&seq);
        }
    }

    /// Parses may have been missed, so a message that still waits for one could take another's. That
    /// does not hold for a socket's, whose read also comes before the record of a window that it opens.
    pub fn forget_unparsed(&mut self) {
        self.unparsed.retain(|message| message.source == Source::Socket);
    }

    fn binding(&self, token: u64) -> Context {
        match token {
            owner::UNSURE => Context::Unsure,
            _ if token < owner::FIRST_TOKEN => Context::Nobody,
            _ => self.tokens.get(token / 2).unwrap_or(Context::Nobody),
        }
    }

    fn bind(&mut self, token: u64, binding: Context) {
        if token >= owner::FIRST_TOKEN
            && let Some(Context::Arriving(unit)) = self.tokens.set(token / 2, binding)
        {
            self.stop_following(self.units.get(unit));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BODY: &str = r#"{"jsonrpc":"2.0","id":1}"#;

    fn token(number: u64) -> u64 {
        2 * (owner::FIRST_TOKEN + number)
    }

    fn http_read(number: u64) -> u64 {
        token(number) | owner::FROM_HTTP
    }

    /// Request `seq` arrives whole in the read with this token.
    fn arrive(contexts: &mut Contexts, read: u64, seq: Seq) {
        contexts.on_bytes(read, seq);
        contexts.on_arrived(Source::Read(read), seq, BODY, Some(seq));
    }

    fn parse(contexts: &mut Contexts, number: u64, parent: u64, text: &str) -> Context {
        let start: Vec<u16> = text.encode_utf16().take(PARSE_PREFIX_BYTES).collect();
        contexts.on_parse(token(number), parent, text.encode_utf16().count(), &start);
        contexts.of(token(number))
    }

    #[test]
    fn a_read_belongs_to_its_request_once_that_has_arrived() {
        let mut contexts = Contexts::default();
        contexts.on_bytes(http_read(1), 5);
        assert_eq!(contexts.of(http_read(1)), Context::Arriving(5));
        contexts.on_arrived(Source::Read(http_read(1)), 5, BODY, Some(9));
        assert_eq!(contexts.of(http_read(1)), Context::Request(9));
        assert_eq!(contexts.of(http_read(2)), Context::Nobody);
    }

    #[test]
    fn a_read_with_two_requests_in_it_is_unsure() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, http_read(1), 1);
        arrive(&mut contexts, http_read(1), 2);
        assert_eq!(contexts.of(http_read(1)), Context::Unsure);
    }

    #[test]
    fn equal_bodies_are_told_apart_by_the_read_that_parses_them() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, http_read(1), 1);
        arrive(&mut contexts, http_read(2), 2);
        assert_eq!(parse(&mut contexts, 3, owner::NOBODY, BODY), Context::Unsure);
        assert_eq!(parse(&mut contexts, 4, http_read(2), BODY), Context::Request(2));
    }

    #[test]
    fn equal_lines_of_stdin_are_parsed_in_order() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, token(1), 1);
        arrive(&mut contexts, token(1), 2);
        let parsed = [2, 3].map(|number| parse(&mut contexts, number, token(1), BODY));
        assert_eq!(parsed, [Context::Request(1), Context::Request(2)]);
    }

    #[test]
    fn a_message_on_a_socket_is_known_by_its_text_and_never_by_the_last_writer() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, http_read(1), 1);
        parse(&mut contexts, 2, http_read(1), BODY);
        contexts.on_arrived(Source::Socket, 2, BODY, Some(2));
        assert_eq!(parse(&mut contexts, 3, token(2), BODY), Context::Request(2));
        [3, 4]
            .into_iter()
            .for_each(|seq| contexts.on_arrived(Source::Socket, seq, BODY, Some(seq)));
        assert_eq!(parse(&mut contexts, 4, token(3), BODY), Context::Unsure);
    }

    #[test]
    fn a_later_parse_stays_with_its_caller() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, http_read(1), 1);
        parse(&mut contexts, 2, http_read(1), BODY);
        arrive(&mut contexts, http_read(3), 2);
        assert_eq!(parse(&mut contexts, 4, token(2), "[1,2]"), Context::Request(1));
        assert_eq!(parse(&mut contexts, 5, token(2), BODY), Context::Request(1));
    }

    #[test]
    fn a_request_is_fully_attributed_only_if_it_was_parsed_or_refused() {
        let mut contexts = Contexts::default();
        for seq in 1..=3 {
            arrive(&mut contexts, http_read(seq), seq);
        }
        parse(&mut contexts, 4, http_read(1), BODY);
        assert!(contexts.on_answered(1, false));
        assert!(!contexts.on_answered(2, false));
        assert!(contexts.on_answered(3, true));
    }

    #[test]
    fn a_message_from_before_a_gap_takes_no_parse() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, http_read(1), 1);
        contexts.forget_unparsed();
        assert_eq!(parse(&mut contexts, 2, owner::NOBODY, BODY), Context::Nobody);
    }

    #[test]
    fn a_request_whose_token_is_evicted_is_not_fully_attributed() {
        let mut contexts = Contexts::default();
        arrive(&mut contexts, http_read(1), 1);
        parse(&mut contexts, 2, http_read(1), BODY);
        arrive(&mut contexts, http_read(2 + MAX_TOKENS as u64), 2);
        assert_eq!(contexts.of(token(2)), Context::Nobody);
        assert!(!contexts.on_answered(1, false));
    }
}
