//! Answers `GET /metrics`, to a few clients at once and within a time limit.

use anyhow::{Context, Result, anyhow};
use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

const MAX_CLIENTS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A port alone is on loopback.
fn resolve(text: &str) -> Result<SocketAddr> {
    let text = text.trim().trim_start_matches("http://").trim_end_matches("/metrics");
    let port = text
        .trim_start_matches(':')
        .parse::<u16>()
        .ok()
        .map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let named = || text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
    port.or_else(named).with_context(|| format!("`{text}` is not an address to serve metrics at. Give --metrics a port such as 9464, or 0.0.0.0:9464 for other hosts"))
}

pub fn start(
    address: &str,
    render: impl Fn() -> String + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let address = resolve(address)?;
    let listener = TcpListener::bind(address).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("cannot serve metrics: {address} is already in use. Give --metrics another port"),
        _ => anyhow!("cannot serve metrics at {address}: {error}. Give --metrics an address of this host, and a port above 1023"),
    })?;
    let (bound, render) = (listener.local_addr()?, Arc::new(render));
    let accept = move || {
        for stream in listener.incoming() {
            match stream {
                Ok(stream) if Arc::strong_count(&render) <= MAX_CLIENTS => {
                    let render = render.clone();
                    let _ = thread::Builder::new()
                        .name("scrape".into())
                        .spawn(move || answer(stream, &*render));
                }
                Ok(_) => {}
                // As when no descriptor is left.
                Err(_) => thread::sleep(TIMEOUT / 50),
            }
        }
    };
    thread::Builder::new().name("metrics".into()).spawn(accept).context("cannot start a thread")?;
    Ok(bound)
}

fn answer(mut stream: TcpStream, render: &dyn Fn() -> String) -> Option<()> {
    let deadline = Instant::now() + TIMEOUT;
    let left = || deadline.checked_duration_since(Instant::now());
    let (mut head, mut length) = (vec![0; MAX_HEAD_BYTES], 0);
    while memchr::memmem::find(&head[..length], b"\r\n\r\n").is_none() {
        stream.set_read_timeout(Some(left()?)).ok()?;
        length += stream.read(&mut head[length..]).ok().filter(|&more| more > 0)?;
    }
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    request.parse(&head[..length]).ok()?;
    let (status, kind, body) = match (request.method?, request.path?.split('?').next()?) {
        ("GET" | "HEAD", "/metrics") => ("200 OK", OPEN_METRICS, render()),
        _ => ("404 Not Found", "text/plain", "skillspy serves only GET /metrics\n".into()),
    };
    let content = if request.method == Some("HEAD") { "" } else { &body };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{content}",
        body.len()
    );
    let mut rest = response.as_bytes();
    while !rest.is_empty() {
        stream.set_write_timeout(Some(left()?)).ok()?;
        rest = &rest[stream.write(rest).ok()?..];
    }
    Some(())
}
