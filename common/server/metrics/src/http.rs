//! As much HTTP as a scrape needs, on threads that no worker ever waits for.

use std::collections::VecDeque;
use std::fmt::Display;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use zcstore_os::spawn_thread;

/// Requests at a time. One more ends the oldest, so that silent peers keep nobody out.
const MAX_OPEN: usize = 16;
const MAX_REQUEST_BYTES: u64 = 16 << 10;
const SILENCE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// As streams, since only those can be shut down.
static LISTENERS: Mutex<Vec<TcpStream>> = Mutex::new(Vec::new());

/// Serves `/metrics` until [`stop_listening`]. It prints `page` anew for each request.
pub fn serve(listener: TcpListener, page: Arc<dyn Display + Send + Sync>) -> io::Result<()> {
    let copy = OwnedFd::from(listener.try_clone()?).into();
    LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).push(copy);
    let accept = move || {
        let mut open: VecDeque<Weak<TcpStream>> = VecDeque::new();
        for stream in listener.incoming() {
            let Ok(stream) = stream.map(Arc::new) else {
                thread::sleep(ACCEPT_RETRY);
                continue;
            };
            open.retain(|it| it.strong_count() > 0);
            open.push_back(Arc::downgrade(&stream));
            if open.len() > MAX_OPEN
                && let Some(oldest) = open.pop_front().and_then(|it| it.upgrade())
            {
                let _ = oldest.shutdown(Shutdown::Both);
            }
            let page = page.clone();
            // A scrape that fails is tried again by whoever made it.
            let _ = spawn_thread("metrics", move || answer(&stream, &*page));
        }
    };
    spawn_thread("metrics", accept).map(drop)
}

/// Frees every port that is being served.
pub fn stop_listening() {
    for listener in LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        let _ = listener.shutdown(Shutdown::Both);
    }
}

fn answer(mut stream: &TcpStream, page: &dyn Display) -> io::Result<()> {
    stream.set_read_timeout(Some(SILENCE))?;
    stream.set_write_timeout(Some(SILENCE))?;
    let lines = BufReader::new(stream.take(MAX_REQUEST_BYTES)).lines();
    let head: Vec<_> = lines
        .take_while(|it| !it.as_ref().is_ok_and(String::is_empty))
        .collect::<io::Result<_>>()?;
    let mut words = head.first().into_iter().flat_map(|line| line.split([' ', '?']));
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/" | "/metrics")) => ("200 OK", page.to_string()),
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "try /metrics\n".into()),
        _ => ("405 Method Not Allowed", "try GET /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + if method == Some("HEAD") { "" } else { &body }).as_bytes())
}
