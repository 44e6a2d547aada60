use super::*;

pub fn command(words: &str) -> String {
    let strings = words.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len()));
    format!("*{}\r\n{}", words.split(' ').count(), strings.collect::<String>())
}

fn replies(trace: &Trace) -> Vec<String> {
    let reply = |call: &DatabaseCall| format!("{} {}", call.slots[1].value, call.reply[0].text);
    trace.calls.iter().map(reply).collect()
}

fn shapes(literals: Option<&str>, keys: &[&str]) -> Vec<String> {
    let mut trace = Trace::idle();
    literals.inspect(|literals| trace.databases.learn_literals(literals));
    for key in keys {
        trace.write(command(&format!("get {key}")));
        trace.read("$-1\r\n");
    }
    trace.calls.iter().map(|call| call.shape["GET ".len()..].into()).collect()
}

#[test]
fn a_shape_shows_only_the_words_that_the_source_has_in_keys() {
    let literals = "order:\n:cart\nacme\nquota\nhits_\nHello ann: welcome";
    let cases = [
        ("order:acme:17", "order:*:*"),
        ("acme:cart", "*:cart"),
        ("quota:ann@acme.example", "quota:*"),
        ("ann:17", "*:*"),
        ("hits_acme_17", "hits_*_*"),
        ("order:{acme}:17", "order:{*}:*"),
        (r#"order:{"a":"b:c"}"#, "order:*"),
        ("sess:qXvKpZrTbNmW", "sess:*"),
        ("é:::::é", "*:::*"),
    ];
    assert_eq!(shapes(Some(literals), &cases.map(|case| case.0)), cases.map(|case| case.1));
}

#[test]
fn without_a_source_a_shape_shows_at_most_a_plain_first_word() {
    let keys = ["order:17", "acme:order:17", "ann", "u4711:7"];
    assert_eq!(shapes(None, &keys), ["order:*", "*:*:*", "*", "*:*"]);
}

#[test]
fn passwords_are_in_no_call() {
    let mut trace = Trace::idle();
    for words in [
        "AUTH ann hush",
        "hello 3 AUTH ann hush",
        "CONFIG GET requirepass",
        "ACL SETUSER ann >hush",
    ] {
        trace.write(command(words));
        trace.read("*1\r\n$4\r\nhush\r\n");
    }
    assert_eq!(
        trace.lines(),
        ["AUTH Other []", "HELLO Other []", "CONFIG Other []", "ACL Other []"]
    );
}

#[test]
fn scripts_and_streams_have_their_keys() {
    let mut trace = Trace::idle();
    trace.write(command("EVALSHA f00d 1 job:7 text") + &command("XREAD COUNT 1 STREAMS log:8 0"));
    trace.read("|1\r\n+ttl\r\n:3\r\n=8\r\ntxt:done\r\n%1\r\n+k\r\n~2\r\n,1.5\r\n_\r\n");
    let expected = [
        "EVALSHA job:* Write [job:* 0=job, job:* 1=7, job:* value:=text] done",
        "XREAD log:* Read [log:* 0=log, log:* 1=8] 1.5",
    ];
    assert_eq!(trace.lines(), expected);
}

#[test]
fn replies_to_commands_from_before_the_attach_are_skipped() {
    let mut trace = Trace::fresh();
    for (key, reply) in
        [("1", "$1\r\nx\r\n"), ("2", "$1\r\ny\r\n"), ("3", "$1\r\n1\r\n$1\r\n2\r\n$1\r\n3\r\n")]
    {
        trace.write(command(&format!("GET order:{key}")));
        trace.read(reply);
    }
    trace.wait();
    assert_eq!(replies(&trace), ["1 1", "2 2", "3 3"]);
    assert!(trace.gaps.is_empty());
}

#[test]
fn a_join_inside_a_reply_is_no_gap_and_neither_are_lost_bytes() {
    let mut trace = Trace::fresh();
    trace.write(command("GET order:1"));
    trace.read("end of a string\r\n$1\r\n1\r\n");
    trace.write(command("GET order:2"));
    trace.observe(Activity::Gap);
    trace.write(command("GET order:3"));
    trace.read("$1\r\n2\r\n$1\r\n3\r\n");
    trace.wait();
    assert_eq!(replies(&trace), ["3 3"]);
    assert!(trace.gaps.is_empty());
}

#[test]
fn a_reply_that_does_not_fit_is_a_gap_and_no_call() {
    let mut trace = Trace::idle();
    trace.write(command("GET order:1"));
    trace.read(":7\r\n");
    assert!(trace.calls.is_empty() && trace.has_only_gap(Unreadable::OutOfStep));
}

#[test]
fn a_subscription_is_one_call_and_a_discarded_command_fails() {
    let mut trace = Trace::idle();
    trace.write(["MULTI", "DEL a:1", "DISCARD", "SUBSCRIBE b:1 b:2"].map(command).concat());
    trace.read("+OK\r\n+QUEUED\r\n+OK\r\n");
    for (channel, count) in [("b:1", 1), ("b:2", 2)] {
        trace.read(format!("*3\r\n$9\r\nsubscribe\r\n$3\r\n{channel}\r\n:{count}\r\n"));
    }
    let calls: Vec<_> = trace.calls.iter().map(|call| (&*call.shape, call.failed)).collect();
    assert_eq!(
        calls,
        [("MULTI", false), ("DEL a:*", true), ("DISCARD", false), ("SUBSCRIBE b:*", false)]
    );
    assert!(trace.gaps.is_empty());
}

#[test]
fn deep_nesting_is_a_gap_and_a_huge_string_is_cut() {
    let mut trace = Trace::idle();
    trace.write(command("GET blob:1"));
    trace.read("$100000000\r\n");
    let megabyte = vec![b'x'; 1_000_000];
    (0..100).for_each(|_| assert!(trace.read(&megabyte)));
    trace.read("\r\n");
    assert!(trace.calls[0].is_reply_cut && trace.most_buffered < values::MAX_BYTES + 4096);
    trace.gaps.clear();
    trace.write(command("XRANGE log:1 - +"));
    trace.read("*1\r\n".repeat(100));
    assert!(trace.has_only_gap(Unreadable::Malformed));
}
