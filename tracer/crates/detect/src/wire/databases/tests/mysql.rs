//! What MySQL 8 does and MariaDB, which made the seed, does not.

use super::*;

fn packets(first_sequence: u8, payloads: &[&[u8]]) -> Vec<u8> {
    let packet = |(payload, sequence): (&&[u8], u8)| {
        [&payload.len().to_le_bytes()[..3], &[sequence], payload].concat()
    };
    payloads.iter().zip(first_sequence..).flat_map(packet).collect()
}

/// A column `x` of the table `t`, which holds strings.
const COLUMN: &[u8] = b"\x03def\x00\x01t\x01t\x01x\x01x\x0c\x21\0\0\0\0\0\xfd\0\0\0\0\0";
const END_OF_ROWS: &[u8] = b"\xfe\0\0\x02\0\0\0";

#[test]
fn a_query_may_have_attributes_and_its_result_no_end_markers() {
    let mut trace = Trace::idle();
    for attributes in [&b"\0\x01"[..], b"\x01\x01\0\x01\xfd\0\x01n\x01v"] {
        trace.write(packets(0, &[&[b"\x03", attributes, b"select x from t where k = 1"].concat()]));
        trace.read(packets(1, &[b"\x01", COLUMN, b"\x03one", b"\xfb", END_OF_ROWS]));
    }
    assert_eq!(trace.lines(), ["SELECT t Read [t.k=1] one"; 2]);
}

#[test]
fn the_parameters_of_an_unseen_statement_are_found_with_and_without_names() {
    let mut trace = Trace::idle();
    let layouts = [
        &b"\0\x01\xfd\0\x03\0\x03ann\xfe\xff\xff\xff"[..],
        b"\x02\0\x01\xfd\0\0\x03\0\0\x03ann\xfe\xff\xff\xff",
    ];
    for (id, parameters) in (1..).zip(layouts) {
        trace.write(packets(0, &[&[&[0x17, id, 0, 0, 0, 0, 1, 0, 0, 0][..], parameters].concat()]));
        trace.read(packets(1, &[b"\x01", COLUMN, b"\0\0\x03one", END_OF_ROWS]));
    }
    assert_eq!(trace.calls.len(), 2);
    for call in &trace.calls {
        let values: Vec<&str> = call.slots.iter().map(|slot| &*slot.value).collect();
        assert_eq!(
            (&*call.shape, values, &*call.reply[0].text),
            ("SELECT t", vec!["ann", "-2"], "one")
        );
    }
}

#[test]
fn a_change_of_user_resets_the_connection_and_shows_no_password() {
    let mut trace = Trace::idle();
    trace.write(packets(0, &[b"\x02acme"]));
    trace.read(packets(1, &[b"\0\0\0\x02\0\0\0"]));
    trace.write(packets(0, &[b"\x11ann\0\x04hush"]));
    trace.read(packets(1, &[b"\xfemysql_clear_password\0"]));
    trace.write(packets(2, &[b"hush\0"]));
    trace.read(packets(3, &[b"\0\0\0\x02\0\0\0"]));
    assert_eq!(trace.lines(), ["USE Set [database~acme]", "RESET CONNECTION Reset(None) []"]);
}

#[test]
fn compression_is_a_gap() {
    let mut trace = Trace::idle();
    trace.write([&b"\x0d\0\0\0\0\0\0"[..], &packets(0, &[b"\x03select 1"])].concat());
    assert!(trace.has_only_gap(Unreadable::Compressed));
}
