//! Names a user from their credential alone, as a trace names the sender of a request.

use super::{Envelope, Source, Users};
use crate::wire::http::Head;
use skillspy_event::fingerprint::Fingerprinter;
use std::sync::Arc;

fn header_in(part: &str) -> Option<(String, String)> {
    let (name, value) = part.split_once(':')?;
    let is_name = |letter: char| letter.is_ascii_alphanumeric() || letter == '-' || letter == '_';
    (!name.is_empty() && name.chars().all(is_name))
        .then(|| (name.to_ascii_lowercase(), value.trim().to_owned()))
}

/// `line` is a bearer token, or headers as `Name: value` with tabs between them. `None` if it names no one.
pub fn user_named_by(line: &str, chosen: &[Source], key: &Fingerprinter) -> Option<Arc<str>> {
    let name = |headers: Vec<(String, String)>| {
        let head = Head { headers, ..Head::default() };
        let mut users = Users::new(chosen.to_vec(), key.clone());
        let caller = users.identify(&Envelope::new(Some(&head), 0, None)).caller;
        (!caller.is_channel()).then_some(caller.user)
    };
    let line = line.trim();
    let parts = line.split('\t').map(str::trim).filter(|part| !part.is_empty());
    let as_headers = parts.map(header_in).collect::<Option<_>>().and_then(name);
    // A token may have a colon in it. One with a space has its scheme already.
    let as_token = || match line.split_once(' ') {
        _ if line.is_empty() || line.contains('\t') => None,
        Some((scheme, _)) if scheme.contains(':') => None,
        Some(_) => name(vec![("authorization".into(), line.into())]),
        None => name(vec![("authorization".into(), format!("Bearer {line}"))]),
    };
    as_headers.or_else(as_token)
}

#[test]
fn a_token_and_its_header_name_one_user() {
    let name = |line| user_named_by(line, &[], &Fingerprinter::with_key([1; 32]));
    let bare = name("k7:f3a91c2d").unwrap();
    assert!(bare.starts_with("cred-"));
    for line in ["Bearer k7:f3a91c2d\r", "AUTHORIZATION:  Bearer k7:f3a91c2d\tAccept: */*"] {
        assert_eq!(name(line), Some(bare.clone()), "{line}");
    }
    assert_eq!(name("X-Api-Key: k7f3a91c2d\tX-User-Id: ann").as_deref(), Some("ann"));
    assert_eq!([name(""), name("Accept: */*")], [None, None]);
}
