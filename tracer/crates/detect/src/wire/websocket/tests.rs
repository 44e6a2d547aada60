//! WebSockets, from their bytes to requests.

use crate::wire::transcript::{Transcript, notification, reply, request};
use flate2::{Compress, Compression, FlushCompress};
use proptest::prelude::*;
use skillspy_observation::Activity;
use skillspy_testing::{pieces, seeded};

const SOCKET: u64 = 9;
const TEXT: u8 = 0x81;
const COMPRESSED_TEXT: u8 = 0xc1;
const PING: u8 = 0x89;
const ACCEPTED: &str = "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n";

fn frame(first: u8, payload: impl AsRef<[u8]>, is_from_client: bool) -> Vec<u8> {
    let (payload, masked) = (payload.as_ref(), u8::from(is_from_client) << 7);
    let mut bytes = match payload.len() {
        length @ 0..126 => vec![first, masked | length as u8],
        length @ ..0x1_0000 => {
            [&[first, masked | 126], &(length as u16).to_be_bytes()[..]].concat()
        }
        length => [&[first, masked | 127], &(length as u64).to_be_bytes()[..]].concat(),
    };
    let mask = if is_from_client { [1, 2, 3, 4] } else { [0; 4] };
    bytes.extend(mask.iter().filter(|_| is_from_client));
    bytes.extend(payload.iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask));
    bytes
}

/// In two fragments, with a ping between them.
fn fragments(first: u8, payload: &[u8], is_from_client: bool) -> Vec<u8> {
    let (start, end) = payload.split_at(payload.len() / 2);
    let frames = [(first & 0x7f, start), (PING, &b"?"[..]), (0x80, end)];
    frames.map(|(first, payload)| frame(first, payload, is_from_client)).concat()
}

fn compressor() -> impl FnMut(&str) -> Vec<u8> {
    let mut state = Compress::new(Compression::default(), false);
    move |text| {
        let mut bytes = Vec::with_capacity(text.len() + 99);
        state.compress_vec(text.as_bytes(), &mut bytes, FlushCompress::Sync).unwrap();
        bytes[..bytes.len() - 4].to_vec()
    }
}

fn open(wire: &mut Transcript, socket: u64, user: &str) {
    wire.http_read(
        socket,
        &format!("GET /mcp HTTP/1.1\r\nUpgrade: websocket\r\nX-User-Id: {user}\r\n\r\n"),
    );
    wire.write(socket, ACCEPTED);
    wire.take();
}

fn of_alice() -> Transcript {
    let mut wire = Transcript::new();
    open(&mut wire, SOCKET, "alice");
    wire
}

#[test]
fn a_socket_has_the_user_of_its_handshake_and_ends_its_requests() {
    let mut wire = of_alice();
    wire.read(SOCKET, [1, 2].map(|id| frame(TEXT, request(id), true)).concat());
    wire.write(SOCKET, frame(TEXT, reply(2, &"x".repeat(70_000)), false));
    wire.observe(Activity::Closed { stream: SOCKET });
    let long = format!("3 ends Ok {}", "x".repeat(70_000));
    assert_eq!(
        wire.take(),
        ["2 is work of alice", "3 is work of alice", &long, "2 ends Disconnected"]
    );
}

#[test]
fn a_socket_without_json_rpc_gives_nothing() {
    let mut wire = of_alice();
    for bytes in [frame(TEXT, "hello", true), frame(TEXT, r#"{"a":1}"#, true), vec![0xff; 9]] {
        wire.read(SOCKET, bytes);
    }
    wire.observe(Activity::Closed { stream: SOCKET });
    assert_eq!(wire.take(), [""; 0]);
}

#[test]
fn a_socket_from_before_the_trace_is_joined_and_known_by_its_connection() {
    let mut wire = Transcript::new();
    wire.read(SOCKET, "the end of a frame");
    wire.read(SOCKET, frame(TEXT, request(1), true));
    wire.write(SOCKET, "the end of a frame");
    wire.write(SOCKET, frame(TEXT, reply(1, "done"), false));
    assert_eq!(
        wire.take(),
        ["outside 18 bytes", "1 is work of conn-1", "skipped Partial", "1 ends Ok done"]
    );

    let news = frame(TEXT, notification("news"), false);
    wire.write(8, &news[..2]);
    wire.write(8, &news[2..]);
    assert_eq!(wire.take(), ["skipped Partial", "someone gets news"]);
}

#[test]
fn the_servers_own_socket_is_not_taken_for_a_clients() {
    let mut wire = Transcript::new();
    wire.write(SOCKET, frame(TEXT, request(1), true));
    wire.read(SOCKET, frame(TEXT, reply(1, ""), false));
    assert_eq!(wire.take(), ["outside 38 bytes"]);
}

#[test]
fn a_message_that_copies_from_before_the_trace_is_a_gap() {
    let (mut wire, mut compress) = (Transcript::new(), compressor());
    compress(&request(1));
    wire.read(SOCKET, frame(COMPRESSED_TEXT, compress(&request(1_234_567)), true));
    wire.read(8, frame(COMPRESSED_TEXT, compressor()(&request(1)), true));
    assert_eq!(wire.take(), ["gap websocket", "1 is work of conn-2"]);
}

#[test]
fn damage_and_bombs_are_skipped_and_the_next_message_is_read() {
    let mut wire = of_alice();
    wire.read(SOCKET, frame(TEXT, request(1), true));
    wire.read(SOCKET, [0xff; 9]);
    wire.read(SOCKET, frame(COMPRESSED_TEXT, compressor()(&" ".repeat(17 << 20)), true));
    wire.read(SOCKET, frame(TEXT, request(2), true));
    assert_eq!(
        wire.take(),
        ["2 is work of alice", "skipped Malformed", "skipped TooLarge", "3 is work of alice"]
    );
}

#[test]
fn a_reply_to_all_sockets_is_a_stray() {
    let mut wire = of_alice();
    open(&mut wire, 8, "bob");
    wire.read(SOCKET, frame(TEXT, request(1), true));
    for socket in [SOCKET, 8] {
        wire.write(socket, frame(TEXT, reply(1, "hers"), false));
    }
    assert_eq!(
        wire.take()[1..4],
        ["3 ends Ok hers", "4 is response of bob", "4 gets the reply of 3"]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_split_gives_the_same(cuts in prop::collection::vec(any::<usize>(), 0..30), is_compressed: bool) {
        let encode = |texts: [String; 2], is_from_client| {
            let mut compress = compressor();
            texts.map(|text| match is_compressed {
                true => fragments(COMPRESSED_TEXT, &compress(&text), is_from_client),
                false => fragments(TEXT, text.as_bytes(), is_from_client),
            }).concat()
        };
        let long = "é".repeat(200);
        let mut wire = of_alice();
        pieces(&encode([request(1), notification(&long)], true), &cuts).into_iter().for_each(|piece| wire.read(SOCKET, piece));
        pieces(&encode([notification("news"), reply(1, "done")], false), &cuts).into_iter().for_each(|piece| wire.write(SOCKET, piece));
        prop_assert_eq!(wire.take(), ["2 is work of alice", &format!("2 sends {long}"), "2 gets news", "2 ends Ok done"]);
    }

    #[test]
    fn noise_makes_no_request(first in prop::sample::select(vec![TEXT, COMPRESSED_TEXT, 0x01, PING]), noise: Vec<u8>, is_framed: bool) {
        let mut wire = of_alice();
        let bytes = if is_framed { frame(first, &noise, true) } else { [&[first], &noise[..]].concat() };
        [SOCKET, 8].into_iter().for_each(|socket| wire.read(socket, &bytes));
        prop_assert!(wire.take().iter().all(|line| !line.contains(" is ")));
    }
}
