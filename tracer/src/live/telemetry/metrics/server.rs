//! Answers `GET /metrics`, to a few clients at once and within a time limit.

use crate::runtime;
use anyhow::{Context, Result, anyhow};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{CONTENT_LENGTH, CONTENT_TYPE},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    task, time,
};

/// Further connections are closed at once, so that clients cannot use up the tracer's descriptors.
const MAX_CLIENTS: usize = 32;
/// A scraper's request is a few hundred bytes.
const MAX_HEAD_BYTES: usize = 16 << 10;
/// The limit is for the whole exchange, so that a slow client cannot keep its connection.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// `accept` fails at once while no descriptor is left, so a retry must wait.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Render = Arc<dyn Fn() -> String + Send + Sync>;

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

/// Serves until the process exits. Returns the address, whose port the kernel may have chosen.
pub fn start(
    address: &str,
    render: impl Fn() -> String + Send + Sync + 'static,
) -> Result<SocketAddr> {
    let address = resolve(address)?;
    let listener = std::net::TcpListener::bind(address).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("cannot serve metrics: {address} is already in use. Give --metrics another port"),
        _ => anyhow!("cannot serve metrics at {address}: {error}. Give --metrics an address of this host, and a port above 1023"),
    })?;
    let bound = listener.local_addr()?;
    listener.set_nonblocking(true)?;
    let runtime = runtime::handle()?;
    let _context = runtime.enter();
    runtime.spawn(accept(TcpListener::from_std(listener)?, Arc::new(render)));
    Ok(bound)
}

async fn accept(listener: TcpListener, render: Render) {
    let clients = Arc::new(Semaphore::new(MAX_CLIENTS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let Ok(permit) = clients.clone().try_acquire_owned() else { continue };
        let connection = serve(stream, render.clone());
        tokio::spawn(async move {
            let _ = time::timeout(CLIENT_TIMEOUT, connection).await;
            drop(permit);
        });
    }
}

async fn serve(stream: TcpStream, render: Render) -> hyper::Result<()> {
    let service = service_fn(move |request| answer(request, render.clone()));
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .title_case_headers(true)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service)
        .await
}

async fn answer(request: Request<Incoming>, render: Render) -> Result<Response<String>> {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let (status, content_type, body) = if is_read && request.uri().path() == "/metrics" {
        // Rendering takes locks that the traces hold too.
        (StatusCode::OK, OPEN_METRICS, task::spawn_blocking(move || render()).await?)
    } else {
        (StatusCode::NOT_FOUND, "text/plain", "skillspy serves only GET /metrics\n".into())
    };
    let response = Response::builder().status(status).header(CONTENT_TYPE, content_type);
    Ok(response.header(CONTENT_LENGTH, body.len()).body(body)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{
        io::{Read, Write},
        net::TcpStream,
    };

    fn server() -> SocketAddr {
        start("0", || "up 1\n".into()).unwrap()
    }

    /// Returns what comes before the server closes or resets the connection.
    fn exchange(server: SocketAddr, request: &str) -> String {
        let mut stream = TcpStream::connect(server).unwrap();
        let mut response = String::new();
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_string(&mut response);
        response
    }

    #[test]
    fn a_port_alone_is_on_loopback() {
        for text in ["9464", ":9464", "http://127.0.0.1:9464/metrics"] {
            assert_eq!(resolve(text).unwrap().to_string(), "127.0.0.1:9464");
        }
        assert!(resolve("99999").is_err());
    }

    #[test]
    fn only_reads_of_metrics_are_served() {
        let server = server();
        for (request, status, ending) in [
            ("GET /metrics?a=b", "200", "\r\n\r\nup 1\n"),
            ("HEAD /metrics", "200", "\r\n\r\n"),
            ("POST /metrics", "404", "only GET /metrics\n"),
            ("GET /", "404", "only GET /metrics\n"),
        ] {
            let response = exchange(server, &format!("{request} HTTP/1.1\r\n\r\n"));
            assert!(response.starts_with(&format!("HTTP/1.1 {status}")), "{response}");
            assert!(response.ends_with(ending), "{response}");
        }
    }

    #[test]
    fn a_huge_head_is_not_served() {
        let padding = "a".repeat(4 * MAX_HEAD_BYTES);
        let response =
            exchange(server(), &format!("GET /metrics HTTP/1.1\r\nA: {padding}\r\n\r\n"));
        assert!(!response.contains("up 1"), "{response}");
    }

    #[test]
    fn a_client_beyond_the_limit_is_turned_away() {
        let server = server();
        let _silent = [(); MAX_CLIENTS].map(|()| TcpStream::connect(server).unwrap());
        assert_eq!(exchange(server, "GET /metrics HTTP/1.1\r\n\r\n"), "");
    }
}
