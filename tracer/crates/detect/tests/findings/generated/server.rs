//! Plays a generated server and its users. It knows whose data it hands out, which is the ground truth.

use super::design::{Design, Exit, Keeper, Login, Random, Source, Style};
use crate::scenario::*;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use std::collections::BTreeMap;

const NAMES: [&str; 6] = ["ingrid", "mateo", "sunita", "kwame", "leonie", "haruto"];
const TENANTS: [&str; 3] = ["northwind", "contoso", "fabrikam"];
const WORDS: [&str; 24] = [
    "renew", "the", "lease", "before", "winter", "audit", "call", "about", "salary", "merger",
    "review", "with", "doctor", "board", "draft", "cancel", "supplier", "offer", "quietly", "move",
    "funds", "after", "launch", "hire",
];
const SERVICE_TOKEN: &str = "Bearer svc8Hq2Lw7Zp41Xk93Ab";
const ROUNDS: usize = 36;
const ITEMS: usize = 16;

/// A value, and the tenant or the user whose it is.
#[derive(Clone)]
struct Data {
    owner: usize,
    text: String,
}

#[derive(Clone, Copy)]
struct Request {
    call: Call,
    user: usize,
    item: usize,
}

pub struct Server {
    s: Scenario,
    design: Design,
    is_faulty: bool,
    random: Random,
    place: Place,
    kept: BTreeMap<String, Vec<Data>>,
    /// Each with the tenant that it is set to.
    pool: [(Connection, Option<usize>); 2],
    redis: Connection,
    wrong_replies: u64,
}

impl Server {
    /// Returns the trace, and how many replies had a stranger's data.
    pub fn run(seed: u64, is_faulty: bool) -> (Outcome, u64) {
        let (design, mut s) = (Design::of(seed), Scenario::new());
        let place = match design.keeper {
            Keeper::Variable | Keeper::RacedValue | Keeper::RacedScope if is_faulty => {
                s.variable("kept")
            }
            Keeper::History if is_faulty => s.array("kept"),
            Keeper::Lru => s.array("kept.#values"),
            _ => s.map("kept"),
        };
        if design.keeper == Keeper::HiddenMap {
            s.hide(place);
        }
        let (pool, redis) = ([(s.connection(), None), (s.connection(), None)], s.connection());
        let random = Random(!seed);
        let mut server = Self {
            s,
            design,
            is_faulty,
            random,
            place,
            kept: BTreeMap::new(),
            pool,
            redis,
            wrong_replies: 0,
        };
        if design.is_warm {
            server.warm_up();
        }
        for round in 0..ROUNDS {
            server.round(round);
            server.s.wait_ms(100);
        }
        (server.s.end(), server.wrong_replies)
    }

    fn tenant(&self, user: usize) -> usize {
        user / self.design.team_size
    }

    fn owner(&self, user: usize) -> usize {
        if self.design.is_per_tenant() { self.tenant(user) } else { user }
    }

    fn data(&self, user: usize, item: usize) -> Data {
        let owner = self.owner(user);
        let random = &mut Random((owner * 1000 + item) as u64);
        let text = match self.design.style {
            Style::Token => format!("{:016x}", random.next()),
            Style::Email => format!(
                "{}.{}{}@example.test",
                random.pick(&WORDS),
                random.pick(&WORDS),
                random.below(99)
            ),
            Style::Code => format!("INV-{}", 10_000 + random.below(89_999)),
            Style::Sentence => [(); 7].map(|()| random.pick(&WORDS)).join(" "),
        };
        Data { owner, text }
    }

    fn key(&self, user: usize, item: usize) -> String {
        let scope =
            if self.design.is_per_tenant() { TENANTS[self.tenant(user)] } else { NAMES[user] };
        if self.is_faulty { format!("item:{item}") } else { format!("item:{scope}:{item}") }
    }

    fn is_cache(&self) -> bool {
        matches!(
            self.design.keeper,
            Keeper::Map | Keeper::Lru | Keeper::HiddenMap | Keeper::Unfindable | Keeper::Redis
        )
    }

    fn warm_up(&mut self) {
        for item in 0..ITEMS / 4 {
            let user = self.random.below(3 * self.design.team_size);
            let (key, data) = (self.key(user, item), self.data(user, item));
            if self.is_cache() {
                if !matches!(self.design.keeper, Keeper::Unfindable | Keeper::Redis) {
                    self.s.held_at_attach(self.place, &key, &data.text);
                }
                self.kept.insert(key, vec![data]);
            }
        }
        self.pool[0].1 = Some(0);
        self.pool[1].1 = Some(1);
    }

    fn token(&self, user: usize) -> String {
        if self.design.login != Login::JwtWithTenant {
            return token_of(NAMES[user]);
        }
        let claims = json!({ "sub": NAMES[user], "tid": TENANTS[self.tenant(user)] });
        format!("eyJhbGciOiJIUzI1NiJ9.{}.c2lnbmF0dXJl", URL_SAFE_NO_PAD.encode(claims.to_string()))
    }

    fn begin(&mut self, user: usize, tool: &str, item: usize) -> Request {
        let mut arguments = if tool == "get" { json!({ "item": item }) } else { json!({}) };
        if self.design.source == Source::Input && tool == "get" {
            arguments["text"] = self.data(user, item).text.into();
        }
        let headers = match self.design.login {
            Login::Header => User::from(NAMES[user]),
            Login::JwtWithTenant | Login::OpaqueKey => User::bearer(&self.token(user)),
            Login::Argument => {
                arguments["userId"] = NAMES[user].into();
                User::unnamed()
            }
        };
        let call = self.s.call(headers, tool, arguments);
        Request {
            call: if self.design.is_attributed { call } else { call.unattributed() },
            user,
            item,
        }
    }

    /// Fetches the request's item under the scope of `user`.
    fn load(&mut self, Request { call, item, .. }: Request, mut user: usize) -> Data {
        let tenant = self.tenant(user);
        let index = self.random.below(self.pool.len());
        let (connection, setting) = self.pool[index];
        if self.design.source == Source::Setting {
            match setting.filter(|_| self.is_faulty && self.design.keeper == Keeper::PooledSetting)
            {
                Some(tenant) => user = tenant * self.design.team_size,
                None => {
                    self.s.sql(
                        call,
                        connection,
                        &format!("set app.tenant = '{}'", TENANTS[tenant]),
                        &[],
                    );
                    self.pool[index].1 = Some(tenant);
                }
            }
        }
        let data = self.data(user, item);
        let (body, row) =
            (json!({ "item": item, "label": data.text }), [("label", data.text.as_str())]);
        let path = format!("/items/{item}");
        let select = |filter: String| format!("select label from items where {filter}id = {item}");
        match self.design.source {
            Source::Input => {}
            Source::ForwardedCredential => self.s.fetch(call, &path, &self.token(user), body),
            Source::TenantToken => self.s.fetch(call, &path, &token_of(TENANTS[tenant]), body),
            Source::TenantPath => {
                let path = format!("/shops/{}{path}", TENANTS[tenant]);
                self.s.upstream(call, &path, &[("Authorization", SERVICE_TOKEN)], &[], body)
            }
            Source::TenantColumn => self.s.sql(
                call,
                connection,
                &select(format!("tenant_id = {} and ", tenant + 1)),
                &row,
            ),
            Source::PlainColumn => self.s.sql(
                call,
                connection,
                &select(format!("shop = '{}' and ", TENANTS[tenant])),
                &row,
            ),
            Source::Setting => self.s.sql(call, connection, &select(String::new()), &row),
        }
        data
    }

    fn answer(&mut self, Request { call, user, .. }: Request, data: &[Data]) {
        // Teammates may share, by the product's own definition.
        let team_of = |owner| if self.design.is_per_tenant() { owner } else { self.tenant(owner) };
        self.wrong_replies +=
            u64::from(data.iter().any(|data| team_of(data.owner) != self.tenant(user)));
        let texts: Vec<&str> = data.iter().map(|data| data.text.as_str()).collect();
        let text = texts.join(", ");
        match self.design.exit {
            Exit::Text => self.s.reply(call, text),
            Exit::NestedJson => {
                let trace = random_id(self.random.next() >> 8);
                self.s.reply(
                    call,
                    json!({ "data": json!({ "labels": texts }).to_string(), "trace": trace }),
                )
            }
            Exit::Prose => self
                .s
                .reply(call, format!("Here is what we have on file: **{text}**. Anything else?")),
            Exit::Error => self.s.refuse(call, &format!("Could not send \"{text}\"")),
            Exit::Notification => self.s.notify_and_reply(call, text),
        }
    }

    fn round(&mut self, round: usize) {
        let users = 3 * self.design.team_size;
        let user = if round < users { round } else { self.random.below(users) };
        let other = (user + 1 + self.random.below(users - 1)) % users;
        let item = self.random.below(ITEMS);
        let request = self.begin(user, "get", item);
        match self.design.keeper {
            Keeper::Variable | Keeper::History => self.remember(request, other),
            Keeper::RacedValue | Keeper::RacedScope => self.race(request, other),
            Keeper::PooledSetting => {
                let data = self.load(request, user);
                self.answer(request, &[data]);
            }
            _ => self.through_cache(request),
        }
    }

    fn through_cache(&mut self, request: Request) {
        let key = self.key(request.user, request.item);
        let cached = self.kept.get(&key).cloned();
        if self.design.keeper == Keeper::Redis {
            self.s.redis(
                request.call,
                self.redis,
                &["GET", &key],
                cached.as_ref().map(|data| data[0].text.as_str()),
            );
        }
        let data = cached.unwrap_or_else(|| {
            let data = self.load(request, request.user);
            match self.design.keeper {
                Keeper::Redis => {
                    self.s.redis(request.call, self.redis, &["SET", &key, &data.text], None)
                }
                Keeper::Unfindable => {}
                Keeper::Lru => self.s.push(self.place, &data.text),
                _ => self.s.insert(self.place, &key, &data.text),
            }
            self.kept.insert(key, vec![data.clone()]);
            vec![data]
        });
        self.answer(request, &data);
    }

    /// One tool keeps its result, and another shows the last one or the last few.
    fn remember(&mut self, request: Request, other: usize) {
        let data = self.load(request, request.user);
        let length = if self.design.keeper == Keeper::History { 3 } else { 1 };
        let key = |user: usize| if self.is_faulty { "" } else { NAMES[user] };
        let (own_key, others_key) = (key(request.user), key(other));
        self.s.insert(self.place, own_key, &data.text);
        let kept = self.kept.entry(own_key.into()).or_default();
        kept.insert(0, data.clone());
        kept.truncate(length);
        self.answer(request, &[data]);
        if self.random.below(3) == 0 {
            let (show, kept) = (self.begin(other, "show", 0), self.kept.get(others_key).cloned());
            self.answer(show, &kept.unwrap_or_default());
        }
    }

    /// Now and then a second request overlaps the first. Polls see half of the writes.
    fn race(&mut self, first: Request, other: usize) {
        let item = self.random.below(ITEMS);
        let second = (self.random.below(4) == 0).then(|| self.begin(other, "get", item));
        let requests: Vec<Request> = [first].into_iter().chain(second).collect();
        let mut loaded = Vec::new();
        for &request in &requests {
            let data = (self.design.keeper == Keeper::RacedValue)
                .then(|| self.load(request, request.user));
            if self.is_faulty && self.random.below(2) == 0 {
                let scope = TENANTS[self.tenant(request.user)];
                self.s.set(self.place, data.as_ref().map_or(scope, |data| &data.text));
            }
            loaded.push(data);
        }
        for (index, &request) in requests.iter().enumerate() {
            let read = if self.is_faulty { requests.len() - 1 } else { index };
            let data =
                loaded[read].clone().unwrap_or_else(|| self.load(request, requests[read].user));
            self.answer(request, &[data]);
        }
    }
}
