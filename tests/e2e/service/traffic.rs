//! The service's six users. They know whose each row is, so they judge every reply themselves.

use super::deployment::Deployment;
use serde_json::{Value, json};
use skillspy_tests::{client::Client, skillspy::items};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

pub const TENANTS: u64 = 3;
/// A session makes one call at a time, and a call takes up to 40 ms. This many a second leave it
/// mostly idle, so that slow replies do not lower the rate.
const CALLS_PER_SESSION: f64 = 12.5;
const UUID_LENGTH: usize = 36;

/// Each tool with its share of the calls. A download follows each export.
const MIX: [(&str, u32); 10] = [
    ("get_invoice", 22),
    ("get_customer", 16),
    ("list_invoices", 16),
    ("list_payments", 14),
    ("issue_refund", 10),
    ("list_notes", 6),
    ("add_note", 4),
    ("create_export", 4),
    ("list_plans", 4),
    ("whoami", 4),
];

/// Which invoice numbers the users ask for.
#[derive(Clone, Copy, PartialEq)]
pub enum Numbers {
    Any,
    /// No two tenants ask for the same, and nobody for the first, so a key without the tenant does no harm.
    Disjoint,
}

/// What the users have got so far.
#[derive(Clone, Default)]
pub struct Truth {
    pub replies: u64,
    /// By tool: replies with another tenant's row, and refunds that were wrongly granted or refused.
    pub wrong: BTreeMap<&'static str, u64>,
    /// When each reply with another tenant's row came, by its `X-Request-Id`.
    pub exposed: HashMap<String, SystemTime>,
}

impl Truth {
    pub fn wrong_tools(&self) -> BTreeSet<&'static str> {
        self.wrong.keys().copied().collect()
    }
}

struct Shared {
    /// The tenant of each row's id.
    owners: HashMap<String, u64>,
    invoices: u64,
    customers: u64,
    numbers: Numbers,
    truth: Mutex<Truth>,
    is_over: AtomicBool,
}

/// One user's MCP session.
pub struct Session {
    client: Client,
    pub tenant: u64,
    may_refund: bool,
    random: fastrand::Rng,
    shared: Arc<Shared>,
}

pub struct Traffic {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    /// One more session for each user, which calls only when a test tells it to.
    pub spare: Vec<Session>,
}

impl Traffic {
    /// Calls arrive at random, `rate` a second in all.
    pub fn start(deployment: &Deployment, rate: f64, numbers: Numbers) -> Self {
        let seeded = &deployment.seeded;
        let shared = Arc::new(Shared {
            owners: serde_json::from_value(seeded["owners"].clone()).unwrap(),
            invoices: seeded["invoices"].as_u64().unwrap(),
            customers: seeded["customers"].as_u64().unwrap(),
            numbers,
            truth: Mutex::default(),
            is_over: AtomicBool::new(false),
        });
        let users = items(seeded, "users");
        let open = |(seed, user)| Session::open(deployment.server.port, user, seed, shared.clone());
        let count = users.len() * (rate / CALLS_PER_SESSION / users.len() as f64).ceil() as usize;
        let sessions = Vec::from_iter((0..).zip(users.iter().cycle().take(count)).map(open));
        let spare = (0..).zip(users).map(open).collect();
        let mean_pause = count as f64 / rate;
        let run = |session: Session| thread::spawn(move || session.keep_calling(mean_pause));
        Self { threads: sessions.into_iter().map(run).collect(), spare, shared }
    }

    pub fn truth(&self) -> Truth {
        self.shared.truth.lock().unwrap().clone()
    }

    /// Starts the counts anew. The list of replies stays, since the trace has begun a moment earlier.
    pub fn restart_counts(&self) {
        let mut truth = self.shared.truth.lock().unwrap();
        (truth.replies, truth.wrong) = Default::default();
    }

    /// Returns once the count has reached this many replies, however long a busy machine takes.
    pub fn await_replies(&self, count: u64) {
        while self.truth().replies < count {
            assert!(!self.threads.iter().any(JoinHandle::is_finished), "a call failed");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits for the calls that are under way. Panics if any call failed.
    pub fn stop(mut self) -> Truth {
        self.shared.is_over.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| thread.join().expect("a call failed"));
        self.truth()
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.shared.is_over.store(true, Ordering::Relaxed);
    }
}

impl Session {
    fn open(port: u16, user: &Value, seed: u64, shared: Arc<Shared>) -> Self {
        let authorization = format!("Bearer {}", user["key"].as_str().unwrap());
        Self {
            client: Client::connect(port, &[("Authorization", &authorization)]).initialized(),
            tenant: user["tenant"].as_u64().unwrap(),
            may_refund: user["mayRefund"] == true,
            random: fastrand::Rng::with_seed(seed),
            shared,
        }
    }

    pub fn ping(&mut self) {
        assert_eq!(self.client.request("ping", json!({})).status, 200);
    }

    pub fn list_plans(&mut self) {
        self.call("list_plans", json!({}));
    }

    /// Asks for the invoice that `Numbers::Disjoint` leaves alone.
    pub fn get_first_invoice(&mut self) {
        self.call("get_invoice", json!({ "number": invoice_number(0) }));
    }

    fn keep_calling(mut self, mean_pause: f64) {
        let tools = MIX.iter().flat_map(|&(tool, share)| (0..share).map(move |_| tool));
        let (tools, mut due) = (Vec::from_iter(tools), Instant::now());
        while !self.shared.is_over.load(Ordering::Relaxed) {
            due += Duration::from_secs_f64(-mean_pause * (1.0 - self.random.f64()).ln());
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let tool = tools[self.random.usize(..tools.len())];
            let arguments = self.arguments(tool);
            let returned = self.call(tool, arguments);
            if tool == "create_export" {
                self.call("download_export", json!({ "token": returned["token"] }));
            }
        }
    }

    fn arguments(&mut self, tool: &str) -> Value {
        let (random, shared) = (&mut self.random, &self.shared);
        let number = invoice_number(match shared.numbers {
            Numbers::Any => random.u64(..shared.invoices),
            Numbers::Disjoint => TENANTS * random.u64(1..shared.invoices / TENANTS) + self.tenant,
        });
        let status = random.choice(["open", "paid", "overdue"]);
        let currency = random.choice(["EUR", "GBP", "CHF"]);
        match tool {
            "get_invoice" => json!({ "number": number }),
            "get_customer" => {
                json!({ "code": format!("C-{}", 101 + random.u64(..shared.customers)) })
            }
            "list_invoices" => json!({ "status": status, "currency": currency }),
            "list_payments" => json!({ "currency": currency }),
            "issue_refund" => json!({ "number": number, "currency": currency }),
            "create_export" => json!({ "status": status }),
            "add_note" => {
                let text =
                    format!("Chased by phone, see ticket SUP-{}", random.u32(100_000..1_000_000));
                json!({ "number": number, "text": text })
            }
            _ => json!({}),
        }
    }

    fn call(&mut self, tool: &'static str, arguments: Value) -> Value {
        let request_id = format!("{:016x}", fastrand::u64(..));
        self.client.set_header("X-Request-Id", &request_id);
        let response =
            self.client.request("tools/call", json!({ "name": tool, "arguments": arguments }));
        let (returned, is_refund) = (response.returned(), tool == "issue_refund");
        let is_refused = is_refund && response.body.contains("Forbidden");
        assert!(is_refused || !returned.is_null(), "{tool}: {}", response.body);
        let is_exposed = self.has_foreign_row(&response.body);
        let mut truth = self.shared.truth.lock().unwrap();
        truth.replies += 1;
        truth.exposed.extend(is_exposed.then(|| (request_id, SystemTime::now())));
        if is_exposed || (is_refund && is_refused == self.may_refund) {
            *truth.wrong.entry(tool).or_default() += 1;
        }
        returned
    }

    fn has_foreign_row(&self, body: &str) -> bool {
        let words = body.split(|letter: char| !letter.is_ascii_hexdigit() && letter != '-');
        let mut owners = words
            .filter(|word| word.len() == UUID_LENGTH)
            .filter_map(|id| self.shared.owners.get(id));
        owners.any(|&owner| owner != self.tenant)
    }
}

fn invoice_number(index: u64) -> String {
    format!("INV-{}", 1001 + index)
}
