//! Leaks in what is not a reply, and streams whose user is not known.

use crate::scenario::*;

#[test]
fn a_notification_leaks_to_a_user_who_has_made_no_request() {
    let mut s = Scenario::new();
    let (last, bob) = (s.variable("last"), s.listen("bob"));
    let save = s.call("alice", "save", json!({ "text": NOTE }));
    s.set(last, NOTE);
    s.reply(save, "saved");
    s.notify_on(bob, NOTE);
    s.expect(&["SA-SKL-MEM-001 critical last"]);
}

/// Alice and Bob each save a note. While they do, it goes out on the streams with these numbers.
fn notes_on_streams_from_before(of_alice: &[usize], of_bob: &[usize]) -> Outcome {
    let mut s = Scenario::new();
    let streams = [s.stream_from_before(), s.stream_from_before()];
    for (user, note, numbers) in [("alice", NOTE, of_alice), ("bob", OTHER_NOTE, of_bob)] {
        let save = s.call(user, "save", json!({ "text": note }));
        streams.into_iter().for_each(|stream| s.notify_on(stream, "Something was saved"));
        numbers.iter().for_each(|&number| s.notify_on(streams[number], note));
        s.reply(save, "saved");
    }
    s.expect(&[])
}

#[test]
fn a_stream_for_each_users_data_is_no_gap() {
    notes_on_streams_from_before(&[0], &[1]).gaps(&[]).verdict("No leak seen");
}

#[test]
fn one_unknown_stream_for_two_users_or_two_for_one_is_a_gap() {
    notes_on_streams_from_before(&[0], &[0]).gaps(&["unknown-receiver"]);
    notes_on_streams_from_before(&[0, 1], &[]).gaps(&["unknown-receiver"]);
}

#[test]
fn alices_data_on_an_unknown_stream_while_bob_is_served_is_a_gap() {
    let mut s = Scenario::new();
    let stream = s.stream_from_before();
    s.ask("alice", "save", json!({ "text": NOTE }), "saved");
    let show = s.call("bob", "show", json!({}));
    s.notify_on(stream, NOTE);
    s.reply(show, "shown");
    s.expect(&[]).gaps(&["unknown-receiver"]).verdict("Too little seen to tell");
}
