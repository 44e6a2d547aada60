use super::*;
use std::io::Read;

fn document(fields: &[(u8, &str, &[u8])]) -> Vec<u8> {
    let field =
        |&(kind, name, value): &(u8, &str, &[u8])| [&[kind], name.as_bytes(), &[0], value].concat();
    let fields: Vec<u8> = fields.iter().flat_map(field).collect();
    [&(fields.len() as u32 + 5).to_le_bytes()[..], &fields, &[0]].concat()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u32 + 1).to_le_bytes(), text.as_bytes(), &[0]].concat()
}

fn message(answers: u32, operation: u32, payload: &[u8]) -> Vec<u8> {
    let header = [payload.len() as u32 + 16, 1, answers, operation].map(u32::to_le_bytes);
    [header.as_flattened(), payload].concat()
}

fn payload(body: &[u8]) -> Vec<u8> {
    [&[0; 5], body].concat()
}

fn find(filter: &[u8]) -> Vec<u8> {
    payload(&document(&[(2, "find", &string("t")), (3, "filter", filter)]))
}

fn compressed(compressor: u8, plain: &[u8], packed: &[u8]) -> Vec<u8> {
    let sizes = [2013, plain.len() as u32].map(u32::to_le_bytes);
    message(0, 2012, &[sizes.as_flattened(), &[compressor], packed].concat())
}

#[test]
fn zlib_and_zstd_are_read_and_snappy_is_a_gap() {
    let (mut trace, plain) = (Trace::idle(), find(&document(&[(2, "k", &string("ann"))])));
    let mut zlib = Vec::new();
    flate2::read::ZlibEncoder::new(&plain[..], Default::default()).read_to_end(&mut zlib).unwrap();
    for (compressor, packed) in
        [(2, zlib), (3, zstd::encode_all(&plain[..], 1).unwrap()), (1, vec![0; 9])]
    {
        trace.write(compressed(compressor, &plain, &packed));
        trace.read(message(1, 2013, &payload(&document(&[(2, "value", &string("one"))]))));
    }
    assert_eq!(trace.lines(), ["find t Read [t.k=ann] one"; 2]);
    assert!(trace.has_only_gap(Unreadable::Compressed));
}

#[test]
fn passwords_are_in_no_call() {
    let mut trace = Trace::idle();
    for verb in ["saslStart", "createUser"] {
        let body = payload(&document(&[(2, verb, &string("ann")), (2, "value", &string("hush"))]));
        trace.write(message(0, 2013, &body));
        trace.read(message(1, 2013, &body));
    }
    assert_eq!(trace.lines(), ["createUser Other []"]);
}

#[test]
fn deep_nesting_is_a_gap() {
    let mut trace = Trace::idle();
    let deep = (0..200).fold(document(&[]), |inner, _| document(&[(3, "k", &inner)]));
    trace.write(message(0, 2013, &find(&deep)));
    assert!(trace.has_only_gap(Unreadable::Malformed));
}
