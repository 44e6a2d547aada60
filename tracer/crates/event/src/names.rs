//! What a field's name says about its value.

/// Fields with these words may be named like credentials, but vary by request and not by user.
const PER_REQUEST: [&str; 16] = [
    "progress",
    "idempotency",
    "idempotence",
    "nonce",
    "csrf",
    "xsrf",
    "websocket",
    "cursor",
    "page",
    "continuation",
    "next",
    "cache",
    "sort",
    "trace",
    "correlation",
    "authority",
];
const SECRET: [&str; 11] = [
    "key",
    "secret",
    "password",
    "passwd",
    "passphrase",
    "jwt",
    "bearer",
    "credential",
    "credentials",
    "authorization",
    "signature",
];
const SESSION: [&str; 5] = ["session", "sid", "sess", "sessid", "sessionid"];
const IDENTITY: [&str; 14] = [
    "user",
    "username",
    "userid",
    "uid",
    "sub",
    "email",
    "account",
    "tenant",
    "org",
    "organization",
    "customer",
    "member",
    "owner",
    "workspace",
];
const PUBLIC: [&str; 3] = ["public", "publishable", "slug"];
/// Words that mark a tool as a login by themselves.
const LOGINS: [&str; 4] = ["login", "signin", "logon", "authenticate"];

/// A field's name: `X-Api-Key`, `api_key` and `apiKey` have the same words.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

fn starts_with(word: &[u8], start: &str) -> bool {
    word.get(..start.len()).is_some_and(|found| found.eq_ignore_ascii_case(start.as_bytes()))
}

fn ends_with(word: &[u8], end: &str) -> bool {
    word.len().checked_sub(end.len()).is_some_and(|at| starts_with(&word[at..], end))
}

fn is_among(word: &[u8], list: &[&str]) -> bool {
    list.iter().any(|known| word.eq_ignore_ascii_case(known.as_bytes()))
}

impl<'a> Name<'a> {
    pub fn of(name: &'a str) -> Self {
        Self(name.as_bytes())
    }

    fn words(self) -> impl Iterator<Item = &'a [u8]> {
        let runs = self.0.split(|byte| !byte.is_ascii_alphanumeric());
        runs.flat_map(|run| {
            run.chunk_by(|left, right| !left.is_ascii_lowercase() || !right.is_ascii_uppercase())
        })
    }

    pub fn has(self, list: &[&str]) -> bool {
        self.words().any(|word| is_among(word, list))
    }

    pub fn is_secret(self) -> bool {
        self.words().any(|word| {
            is_among(word, &SECRET)
                || (starts_with(word, "auth") && !starts_with(word, "author"))
                || ["auth", "token", "apikey", "secret"].iter().any(|end| ends_with(word, end))
        })
    }

    pub fn is_session(self) -> bool {
        self.words().any(|word| {
            is_among(word, &SESSION)
                || SESSION.iter().any(|known| known.len() > 4 && ends_with(word, known))
        })
    }

    pub fn is_tenant(self) -> bool {
        self.words().any(|word| starts_with(word, "tenant"))
    }

    pub fn is_identity(self) -> bool {
        self.has(&IDENTITY) || self.is_tenant()
    }

    /// Whether it is the name of a tool or a route that logs a user in.
    pub fn is_login(self) -> bool {
        self.has(&LOGINS) || (self.has(&["log", "sign"]) && self.has(&["in", "on"]))
    }

    /// Whether it names an id that says who or what is meant, and is not made to be kept secret.
    pub fn is_public_id(self) -> bool {
        let is_of_a_party =
            self.words().all(|word| is_among(word, &IDENTITY) || is_among(word, &["id"]));
        (self.is_identity() && is_of_a_party) || self.has(&PUBLIC)
    }

    pub fn is_per_request(self) -> bool {
        self.has(&PER_REQUEST)
    }
}

/// Few names are this long, and fewer of half the length mix in digits or letter cases.
const OPAQUE_BYTES: usize = 24;

/// Whether a value looks generated, as keys and tokens do, and not like a name.
pub fn is_opaque(value: &str) -> bool {
    let has = |class: fn(&u8) -> bool| value.bytes().any(|byte| class(&byte));
    let is_mixed =
        has(u8::is_ascii_digit) || (has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase));
    !value.contains('@')
        && (value.len() >= OPAQUE_BYTES || (value.len() >= OPAQUE_BYTES / 2 && is_mixed))
}
