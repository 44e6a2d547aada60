use super::*;

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

fn query(sql: &str) -> Vec<u8> {
    message(b'Q', format!("{sql}\0").as_bytes())
}

fn row(value: &[u8]) -> Vec<u8> {
    message(b'D', &[&[0, 1][..], &(value.len() as u32).to_be_bytes(), value].concat())
}

fn complete(tag: &str) -> Vec<u8> {
    message(b'C', format!("{tag}\0").as_bytes())
}

fn ready() -> Vec<u8> {
    message(b'Z', b"I")
}

fn answer(value: &str) -> Vec<u8> {
    [row(value.as_bytes()), complete("SELECT 1"), ready()].concat()
}

fn select(key: u32) -> Vec<u8> {
    query(&format!("select x from t where k = {key}"))
}

#[test]
fn a_login_makes_no_call() {
    let mut trace = Trace::fresh();
    assert!(trace.write(b"\0\0\0\x12\0\x03\0\0user\0ann\0\0"));
    trace.read(message(b'R', &[0, 0, 0, 3]));
    trace.write(message(b'p', b"hush\0"));
    trace.read([message(b'R', &[0; 4]), ready()].concat());
    trace.write(select(1));
    trace.read(answer("one"));
    assert_eq!(trace.lines(), ["SELECT t Read [t.k=1] one"]);
}

#[test]
fn an_error_ends_a_query_and_a_local_setting_holds_for_the_rest_of_it() {
    let mut trace = Trace::idle();
    trace.write(query("set local app.k = 7; select x from t; delete from u; select x from v"));
    trace.read(
        [complete("SET"), row(b"one"), complete("SELECT 1"), message(b'E', b"\0"), ready()]
            .concat(),
    );
    let expected = [
        "SET app.k SetLocal [app.k~7]",
        "SELECT t Read [app.k~7] one",
        "DELETE u failed [app.k~7]",
    ];
    assert_eq!(trace.lines(), expected);
}

#[test]
fn an_earlier_querys_rows_are_not_given_to_a_later_one() {
    let mut trace = Trace::fresh();
    trace.write(select(1));
    trace.read(answer("zero"));
    trace.write(select(2));
    trace.read([answer("one"), answer("two")].concat());
    trace.wait();
    assert_eq!(trace.lines(), ["SELECT t Read [t.k=1] one", "SELECT t Read [t.k=2] two"]);
    assert!(trace.gaps.is_empty());
}

#[test]
fn damage_is_a_gap_and_the_connection_is_joined_again() {
    let mut trace = Trace::idle();
    trace.write(select(1));
    trace.read(b"\xfe\xfe\xfe\xfe\xfe\xfe");
    assert!(trace.has_only_gap(Unreadable::Malformed));
    trace.write(select(2));
    trace.read(answer("two"));
    trace.wait();
    assert_eq!(trace.lines(), ["SELECT t Read [t.k=2] two"]);
    assert_eq!(trace.calls[0].connection, 1);
}

#[test]
fn a_close_inside_a_reply_fails_its_call_and_is_a_gap() {
    let mut trace = Trace::idle();
    trace.write(select(1));
    trace.read([&row(b"one"), &row(b"two")[..8]].concat());
    trace.close();
    assert_eq!(trace.lines(), ["SELECT t failed [t.k=1] one"]);
    assert!(trace.has_only_gap(Unreadable::Malformed));
}

#[test]
fn a_result_of_100_megabytes_stays_within_the_limit() {
    let mut trace = Trace::idle();
    trace.write(select(1));
    let rows = row(&[b'x'; 1000]).repeat(100);
    for _ in 0..1000 {
        trace.read(&rows);
    }
    trace.read([complete("SELECT 100000"), ready()].concat());
    assert!(trace.calls[0].is_reply_cut && trace.calls[0].reply.len() > 3000);
    assert!(trace.most_buffered < values::MAX_BYTES + 4096, "{}", trace.most_buffered);
    assert!(trace.has_only_gap(Unreadable::Cut));
}

#[test]
fn all_connections_together_stay_within_the_limit() {
    let mut trace = Trace::idle();
    let large_row = row(&vec![b'x'; 3 << 20]);
    for stream in 0..30 {
        trace.stream = stream;
        trace.write(select(1));
        trace.read(&large_row);
    }
    assert!(trace.most_buffered <= MAX_BUFFERED_BYTES && trace.has_only_gap(Unreadable::TooMuch));
}
