//! What a field's name says about its value.

/// Named like credentials, and different for each request or for none of a user's reasons.
const PASSING: [&str; 16] = [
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

/// The words of `X-Api-Key`, `api_key` or `apiKey`, in lower case.
pub fn words(name: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut after_lower = false;
    for letter in name.chars() {
        if !letter.is_ascii_alphanumeric() || (after_lower && letter.is_ascii_uppercase()) {
            words.push(String::new());
        }
        if let Some(word) = words.last_mut().filter(|_| letter.is_ascii_alphanumeric()) {
            word.push(letter.to_ascii_lowercase());
        }
        after_lower = letter.is_ascii_lowercase();
    }
    words.retain(|word| !word.is_empty());
    words
}

/// A field's name, taken apart once.
pub struct Name(Vec<String>);

impl Name {
    pub fn of(name: &str) -> Self {
        Self(words(name))
    }

    pub fn has(&self, list: &[&str]) -> bool {
        self.0.iter().any(|word| list.contains(&word.as_str()))
    }

    pub fn is_secret(&self) -> bool {
        let is_secret = |word: &String| {
            let is_auth =
                word.ends_with("auth") || (word.starts_with("auth") && !word.starts_with("author"));
            is_auth || ["token", "apikey", "secret"].iter().any(|end| word.ends_with(end))
        };
        self.has(&SECRET) || self.0.iter().any(is_secret)
    }

    pub fn is_session(&self) -> bool {
        self.0.iter().any(|word| {
            SESSION.iter().any(|known| word == known || (known.len() > 4 && word.ends_with(known)))
        })
    }

    pub fn is_tenant(&self) -> bool {
        self.0.iter().any(|word| word.starts_with("tenant"))
    }

    pub fn is_identity(&self) -> bool {
        self.has(&IDENTITY) || self.is_tenant()
    }

    pub fn is_passing(&self) -> bool {
        self.has(&PASSING)
    }
}

/// Whether a value looks generated, as keys and tokens do, and not like a name.
pub fn is_opaque(value: &str) -> bool {
    let has = |class: fn(&u8) -> bool| value.bytes().any(|byte| class(&byte));
    let is_mixed =
        has(u8::is_ascii_digit) || (has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase));
    !value.contains('@') && (value.len() >= 24 || (value.len() >= 12 && is_mixed))
}
