//! A JWT's subject is unique only within its issuer.

use skillspy_event::{bounded::BoundedMap, fingerprint::Fingerprinter, redact};

const MAX_NAMES: usize = 1 << 16;

/// The JWT issuer of each name. Both are kept as their fingerprints.
#[derive(Default)]
pub struct Issuers {
    /// The issuer that each name was first seen with. No name leaves, or another issuer could take it.
    of_name: BoundedMap<u64, u64, MAX_NAMES>,
    /// The first issuer that was seen. The names that found no room count as its own.
    first: Option<u64>,
}

impl Issuers {
    /// The name as it is for its first issuer, and as `name@issuer` for any other.
    pub fn qualify(&mut self, name: &str, issuer: &str, fingerprinter: &Fingerprinter) -> String {
        // Google, for one, writes its own name with a scheme and without.
        let issuer = issuer.trim_start_matches("https://").trim_end_matches('/');
        let this = fingerprinter.number(issuer);
        let first = *self.first.get_or_insert(this);
        let known = self.of_name.try_get_or_insert_with(fingerprinter.number(name), || this);
        match known.map_or(first, |known| *known) == this {
            true => name.to_owned(),
            false if redact::host(issuer) == issuer => format!("{name}@{issuer}"),
            false => format!("{name}@{}", fingerprinter.label("issuer", issuer)),
        }
    }
}

#[test]
fn only_a_name_that_two_issuers_have_is_qualified() {
    let (mut issuers, fingerprinter) = (Issuers::default(), Fingerprinter::new().unwrap());
    let mut name = |name, issuer| issuers.qualify(name, issuer, &fingerprinter);
    assert_eq!(
        [name("7", "https://a.test/"), name("8", "b.test"), name("7", "a.test")],
        ["7", "8", "7"]
    );
    assert_eq!(name("7", "https://b.test"), "7@b.test");
    assert_ne!(name("7", "https://c.test/realms/one"), name("7", "https://c.test/realms/two"));
}
