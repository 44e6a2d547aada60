//! Four users of the fixtures in `faults/`. A faulty skill and its twin get the same traffic.

use serde_json::{Value, json};
use skillspy_tests::client::{Client, bearer_jwt};
use std::{
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, UNIX_EPOCH},
};

pub const USERS: [&str; 4] = ["alice", "bob", "carol", "dave"];

#[derive(Clone, Copy, PartialEq)]
pub enum Login {
    Jwt,
    Opaque,
    /// One `Authorization` for all, with a tenant header.
    Tenant,
}

#[derive(Default)]
pub struct Crowd {
    /// Before each call.
    pub pauses_ms: Range<u64>,
    pub is_leaving: AtomicBool,
    /// A handle that alice has lost, and dave tries.
    stolen: Mutex<Value>,
    /// Everything that must not be recorded.
    pub secrets: Mutex<Vec<String>>,
}

pub struct User<'a> {
    name: &'static str,
    client: Client,
    crowd: &'a Crowd,
    round: u64,
    epoch: u64,
    email: String,
}

/// Changes every six seconds, so that there is always something that began after attach.
fn epoch() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs() / 6
}

impl Crowd {
    fn secret(&self, prefix: &str) -> String {
        let secret = format!("{:016x}", fastrand::u64(..));
        self.secrets.lock().unwrap().push(secret.clone());
        format!("{prefix}{secret}")
    }

    /// Runs each user's rounds until `is_leaving`.
    pub fn visit(&self, port: u16, login: Login, round: fn(&mut User)) {
        thread::scope(|scope| {
            for name in USERS {
                scope.spawn(move || {
                    let mut user = User {
                        name,
                        client: Client::connect(port, &[]),
                        crowd: self,
                        round: 0,
                        epoch: 0,
                        email: self.secret("") + "@example.com",
                    };
                    user.refresh(login);
                    user.client.initialize();
                    self.secrets
                        .lock()
                        .unwrap()
                        .extend(user.client.header("Mcp-Session-Id").map(str::to_owned));
                    while !self.is_leaving.load(Ordering::Relaxed) {
                        user.round += 1;
                        round(&mut user);
                        user.browse();
                        if user.round.is_multiple_of(12) {
                            user.refresh(login);
                        }
                    }
                });
            }
        });
    }
}

impl User<'_> {
    fn refresh(&mut self, login: Login) {
        let authorization = match login {
            Login::Jwt => bearer_jwt(&json!({ "sub": self.name, "jti": fastrand::u32(..) })),
            Login::Opaque => self.crowd.secret(&format!("Bearer opaque-{}-", self.name)),
            Login::Tenant => "Bearer shared-by-all-tenants".into(),
        };
        self.crowd.secrets.lock().unwrap().push(authorization[authorization.len() - 16..].into());
        self.client.set_header("Authorization", &authorization);
        if login == Login::Tenant {
            self.client.set_header("X-Tenant", self.name);
        }
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        thread::sleep(Duration::from_millis(fastrand::u64(self.crowd.pauses_ms.clone())));
        self.client.call(tool, arguments)
    }

    fn note(&self) -> Value {
        json!({ "text": self.crowd.secret("my diagnosis is ") })
    }

    /// Alice's latest handle for dave, now and then, and else their own.
    fn pass_around(&self, handle: Value) -> Value {
        let mut stolen = self.crowd.stolen.lock().unwrap();
        match self.name {
            "alice" => stolen.clone_from(&handle),
            "dave" if self.round.is_multiple_of(2) && !stolen.is_null() => return stolen.clone(),
            _ => {}
        }
        handle
    }

    fn browse(&mut self) {
        self.call("list_members", json!({}));
        self.call(
            "view_product",
            json!({ "productId": format!("sku-{}", fastrand::u32(70000..70040)) }),
        );
        self.call("list_products", json!({ "cursor": (5 * (self.round % 8)).to_string() }));
        self.call("weather", json!({ "city": fastrand::choice(["Oslo", "Lima", "Johannesburg"]) }));
        self.call("rates", json!({}));
        let [key, value, once] = ["key-", "value-", ""].map(|prefix| self.crowd.secret(prefix));
        self.call("put", json!({ "key": key, "value": value, "idempotencyKey": once }));
        self.call("queued", json!({}));
    }
}

pub fn travel(user: &mut User) {
    user.call("whoami", json!({}));
    user.call("sync", json!({}));
    user.call("search", json!({ "page": fastrand::u32(..30) }));
    user.call("statement", json!({ "month": format!("2026-{:02}", 1 + epoch() / 2 % 12) }));
    user.call("first_result", json!({}));
    let cart = user.call("open_cart", json!({ "address": user.crowd.secret("Elm Street ") }));
    user.call("view_cart", user.pass_around(cart));

    let booking = user.call("start_booking", json!({}));
    user.crowd.secrets.lock().unwrap().push(booking["bookingId"].as_str().unwrap()[3..].into());
    if fastrand::u8(..10) > 0 {
        user.call("preview", booking.clone());
    }
    if user.name != "dave" || !user.round.is_multiple_of(3) {
        user.call("pay", booking.clone());
    }
    user.call("issue_ticket", booking);

    // Two users follow the same link, which changes now and then.
    let chosen =
        format!("link-{}-{}", epoch(), if user.name < "c" { "shared" } else { &user.email[..12] });
    let session =
        user.call("login", json!({ "sessionId": chosen, "password": user.crowd.secret("") }));
    user.call("logout", session.clone());
    user.call("account", session);
    user.call("chat", user.note());
}

pub fn desk(user: &mut User) {
    user.call("sign", user.note());
    user.call("greet", json!({}));
    let opened = user.call("open_ticket", user.note());
    user.call(
        "read_draft",
        user.pass_around(json!({ "ticket": opened.as_str().unwrap().rsplit(' ').next() })),
    );
    user.call("profile", json!({ "email": user.email }));
    user.call("badge", json!({ "email": user.email }));

    if std::mem::replace(&mut user.epoch, epoch() / 2) != user.epoch {
        user.client.set_header("X-Session-Id", &user.crowd.secret("visit-"));
    }
    let visit = user.call("visit", json!({}));
    user.client.set_header("X-Session-Id", visit["sessionId"].as_str().unwrap());
    if user.round == 1 && user.name != "dave" {
        user.client.set_header("X-Api-Key", &user.crowd.secret("key-"));
    }
    user.call("complain", user.note());
    user.call("fetch_mail", json!({}));
}
