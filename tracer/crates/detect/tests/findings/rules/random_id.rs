//! SA-SKL-SESS-003

use crate::scenario::*;
use base64::{Engine, engine::general_purpose::STANDARD};
use sha2::{Digest, Sha256};

const NUMBER: f64 = 0.728_194_635_017_283_4;

/// `makeId` draws a number, and the handle is what `id` makes of its digits.
fn booking(id: fn(&str) -> String, comes_back: bool) -> Scenario {
    let mut s = Scenario::new();
    let book = s.call("alice", "book", json!({}));
    let id = id(&s.draw(book, "makeId", NUMBER));
    s.reply(book, json!({ "bookingId": id }));
    if comes_back {
        s.ask("alice", "pay", json!({ "bookingId": id }), "paid");
    }
    s
}

#[test]
fn a_handle_from_math_random_is_critical() {
    booking(|digits| format!("bk_{digits}"), true)
        .expect(&["SA-SKL-SESS-003 critical makeId"])
        .says("in a handle, in base 36")
        .confidence("proven");
}

#[test]
fn a_draw_that_is_not_in_the_handle_is_quiet() {
    booking(|_| random_id(0), true).expect(&[]);
}

#[test]
fn an_id_that_never_comes_back_is_quiet() {
    booking(|digits| format!("bk_{digits}"), false).expect(&[]);
}

#[test]
fn a_cookie_from_math_random_is_critical_at_once() {
    let mut s = Scenario::new();
    let visit = s.call("alice", "visit", json!({}));
    let digits = s.draw(visit, "makeCookie", NUMBER);
    s.reply_with(visit, &[("Set-Cookie", &format!("sid={digits}; HttpOnly"))], "welcome");
    s.expect(&["SA-SKL-SESS-003 critical makeCookie"]).says("a cookie");
}

#[test]
fn a_multipart_boundary_from_math_random_is_high() {
    let mut s = Scenario::new();
    let upload = s.call("alice", "upload", json!({}));
    let digits = s.draw(upload, "makeBoundary", NUMBER);
    let content_type = format!("multipart/form-data; boundary=----{digits}");
    s.upstream(upload, "/files", &[("Content-Type", &content_type)], &[], "stored");
    s.reply(upload, "done");
    s.expect(&["SA-SKL-SESS-003 high makeBoundary"]);
}

fn sha256(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_handle_in_base64_is_critical() {
    booking(|digits| STANDARD.encode(format!("alice:{digits}")), true)
        .expect(&["SA-SKL-SESS-003 critical makeId"])
        .says("in base 36 inside base64");
}

#[test]
fn a_hash_of_the_number_is_critical() {
    for id in [|_: &str| sha256(&NUMBER.to_string()), |_: &str| sha256(&format!("alice-{NUMBER}"))]
    {
        booking(id, true).expect(&["SA-SKL-SESS-003 critical makeId"]).says("hashed with SHA-256");
    }
}

#[test]
fn a_hash_or_an_encoding_of_something_secret_is_quiet() {
    booking(|_| sha256(&format!("{NUMBER}{}", random_id(0))), true).expect(&[]);
    booking(|_| STANDARD.encode(random_id(0)), true).expect(&[]);
}
