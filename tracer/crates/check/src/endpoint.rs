//! The one URL that is talked to.

use anyhow::{Context, Result, ensure};
use hyper::Uri;
use std::{fmt, str::FromStr};

/// An HTTP or HTTPS URL. It is shown without its query, which may hold a secret.
#[derive(Clone)]
pub struct Endpoint(pub(crate) Uri);

impl FromStr for Endpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        const EXAMPLE: &str = "Give one such as http://127.0.0.1:3000/mcp";
        let uri = text.trim().parse::<Uri>().ok().filter(|uri| uri.host().is_some());
        let uri = uri.with_context(|| format!("--url is no URL. {EXAMPLE}"))?;
        ensure!(
            matches!(uri.scheme_str(), Some("http" | "https")),
            "--url must start with http:// or https://. {EXAMPLE}"
        );
        ensure!(
            uri.authority().is_some_and(|authority| !authority.as_str().contains('@')),
            "--url has a login in it. Put each user's credentials in the users file"
        );
        Ok(Self(uri))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let path = skillspy_event::redact::without_generated(self.0.path(), &['/']);
        write!(out, "{}{path}", self.origin())
    }
}

impl Endpoint {
    fn origin(&self) -> String {
        let authority = self.0.authority().map(|authority| authority.as_str()).unwrap_or_default();
        format!("{}://{authority}", self.0.scheme_str().unwrap_or_default())
    }

    /// The scheme, the host and the port, in a form that can be compared.
    fn origin_key(&self) -> (bool, Option<String>, u16) {
        let is_secure = self.0.scheme_str() == Some("https");
        let port = self.0.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        (is_secure, self.0.host().map(str::to_ascii_lowercase), port)
    }

    pub(crate) fn is_secure(&self) -> bool {
        self.origin_key().0
    }

    /// Where a redirect or an `endpoint` event leads. `None` for another origin.
    pub(crate) fn resolve(&self, reference: &str) -> Option<Self> {
        let (origin, path) = (self.origin(), self.0.path());
        let before_query = reference.split('?').next().unwrap_or_default();
        let whole = match reference.as_bytes() {
            [b'/', b'/', ..] => format!("{}:{reference}", self.0.scheme_str()?),
            [b'/', ..] => format!("{origin}{reference}"),
            [b'?', ..] => format!("{origin}{path}{reference}"),
            _ if before_query.contains("://") => reference.to_owned(),
            _ => format!("{origin}{}/{reference}", path.rsplit_once('/')?.0),
        };
        whole.parse().ok().filter(|other: &Self| other.origin_key() == self.origin_key())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn endpoint() -> Endpoint {
        "http://skill.example/v1/sse?key=planted".parse().unwrap()
    }

    #[test]
    fn a_reference_is_followed_only_within_the_origin() {
        let resolve = |reference| endpoint().resolve(reference).map(|found| found.0.to_string());
        assert_eq!(resolve("messages?id=1").unwrap(), "http://skill.example/v1/messages?id=1");
        assert_eq!(
            resolve("http://SKILL.example:80/mcp/").unwrap(),
            "http://SKILL.example:80/mcp/"
        );
        for other in [
            "//other.example/",
            "https://skill.example/",
            "http://skill.example:81/",
            "http://skill.example@other.example/",
        ] {
            assert_eq!(resolve(other), None, "{other}");
        }
        assert_eq!(endpoint().to_string(), "http://skill.example/v1/sse");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_reference_leads_to_another_host(reference in r"(http:)?[/\\@:?#.a-z]{0,16}") {
            if let Some(found) = endpoint().resolve(&reference) {
                prop_assert_eq!(found.0.host(), Some("skill.example"));
            }
        }
    }
}
