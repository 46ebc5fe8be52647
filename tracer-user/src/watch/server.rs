//! The read-only HTTP server of `--listen`, on a thread of its own. It never touches the recorder.

use crate::analysis::View;
use crate::budget::Allowance;
use crate::{recorder, sys};
use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Method, Request, Response, StatusCode, body::Incoming, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus::{Registry, TextEncoder};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Semaphore, mpsc, oneshot};

const MOST_CONNECTIONS: usize = 64;
const MOST_PROFILES: usize = 16;
const MOST_REQUEST_BYTES: usize = 8192;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// For the whole exchange, beside the seconds of a profile.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_SECONDS: u64 = 30;
/// Connections take at most this share of a CPU, and this much in a burst. Then they wait.
const CPU_SHARE: f64 = 0.0005;
const SAVED_NS: u64 = 50_000_000;

/// A request for the latest seconds of a view.
pub struct Order {
    pub view: View,
    pub length: Duration,
    pub reply: oneshot::Sender<Result<Vec<u8>, Refusal>>,
}

pub type Refusal = (StatusCode, String);

struct Shared {
    registry: Registry,
    orders: mpsc::Sender<Order>,
    profiles: Semaphore,
    keep: Duration,
}

/// Gives the address that it listens on, and the orders for profiles.
pub fn start(
    address: SocketAddr,
    registry: Registry,
    keep: Duration,
) -> Result<(SocketAddr, mpsc::Receiver<Order>)> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}. Give another address or port"))?;
    listener.set_nonblocking(true)?;
    let (address, runtime, (orders, inbox)) =
        (listener.local_addr()?, recorder::runtime()?, mpsc::channel(MOST_PROFILES));
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let shared =
        Arc::new(Shared { registry, orders, profiles: Semaphore::new(MOST_PROFILES), keep });
    std::thread::spawn(move || runtime.block_on(serve(listener, shared)));
    Ok((address, inbox))
}

async fn serve(listener: tokio::net::TcpListener, shared: Arc<Shared>) {
    let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    let (mut allowance, mut cpu_ns) = (Allowance::new(CPU_SHARE, SAVED_NS), sys::thread_cpu_ns());
    while let Ok(permit) = connections.clone().acquire_owned().await {
        let before_ns = std::mem::replace(&mut cpu_ns, sys::thread_cpu_ns());
        allowance.spend(cpu_ns - before_ns);
        while allowance.available_ns(sys::now_ns()) == 0 {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let Ok((stream, _)) = listener.accept().await else { continue };
        let shared = shared.clone();
        tokio::spawn(async move {
            let (extension, extended) = tokio::sync::watch::channel(Duration::ZERO);
            let service = hyper::service::service_fn(|request| {
                let (shared, extension) = (shared.clone(), extension.clone());
                async move {
                    Ok::<_, std::convert::Infallible>(respond(
                        answer(&request, &shared, &extension).await,
                    ))
                }
            });
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder.keep_alive(false).half_close(true).max_buf_size(MOST_REQUEST_BYTES);
            builder.timer(TokioTimer::new()).header_read_timeout(REQUEST_TIMEOUT);
            let expiry = async {
                tokio::time::sleep(EXCHANGE_TIMEOUT).await;
                let more = *extended.borrow();
                tokio::time::sleep(more).await;
            };
            // A client that breaks off has only itself to blame.
            tokio::select! {
                _ = builder.serve_connection(TokioIo::new(stream), service) => {}
                () = expiry => {}
            }
            drop(permit);
        });
    }
}

fn respond(answer: Result<(&'static str, Vec<u8>), Refusal>) -> Response<Full<Bytes>> {
    let (status, kind, body) = match answer {
        Ok((kind, body)) => (StatusCode::OK, kind, body),
        Err((status, why)) => (status, "text/plain; charset=utf-8", format!("{why}\n").into()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}

async fn answer(
    request: &Request<Incoming>,
    shared: &Shared,
    extension: &tokio::sync::watch::Sender<Duration>,
) -> Result<(&'static str, Vec<u8>), Refusal> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "this server is read-only. Use GET".into()));
    }
    let path = request.uri().path().trim_end_matches('/');
    if path == "/metrics" {
        let text = TextEncoder::new().encode_to_string(&shared.registry.gather());
        let text = text.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
        return Ok(("text/plain; version=0.0.4; charset=utf-8", text.into()));
    }
    let view = path.strip_prefix("/debug/pprof/").and_then(view_named).ok_or_else(|| {
        let views = View::ALL.map(View::name).join(", ");
        (
            StatusCode::NOT_FOUND,
            format!("there are /metrics and /debug/pprof/VIEW?seconds=N, with a VIEW of: {views}"),
        )
    })?;
    let length = length_in(request.uri().query().unwrap_or_default(), shared.keep)?;
    let busy = || {
        (
            StatusCode::TOO_MANY_REQUESTS,
            format!("{MOST_PROFILES} profiles are being taken. Try again later"),
        )
    };
    let _permit = shared.profiles.try_acquire().map_err(|_| busy())?;
    extension.send_replace(length);
    // Scrapers expect the seconds that follow their request.
    tokio::time::sleep(length).await;
    let (reply, profile) = oneshot::channel();
    shared.orders.try_send(Order { view, length, reply }).map_err(|_| busy())?;
    let gone = || (StatusCode::SERVICE_UNAVAILABLE, "the target is not running".to_owned());
    Ok(("application/octet-stream", profile.await.map_err(|_| gone())??))
}

/// Scrapers ask for `profile` by default.
fn view_named(name: &str) -> Option<View> {
    let name = if name == "profile" { "cpu".into() } else { name.replace('_', "-") };
    View::ALL.into_iter().find(|view| view.name() == name)
}

fn length_in(query: &str, keep: Duration) -> Result<Duration, Refusal> {
    let most = keep.as_secs();
    let seconds = match query.split('&').find_map(|pair| pair.strip_prefix("seconds=")) {
        Some(text) => text.parse().ok().filter(|seconds| (1..=most).contains(seconds)),
        None => Some(DEFAULT_SECONDS.min(most)),
    };
    let refusal = || {
        (
            StatusCode::BAD_REQUEST,
            format!("seconds must be a whole number from 1 to {most}, which is --keep"),
        )
    };
    seconds.map(Duration::from_secs).ok_or_else(refusal)
}
