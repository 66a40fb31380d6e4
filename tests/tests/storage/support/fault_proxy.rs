//! A loopback HTTP proxy in front of MinIO that injects network and gateway faults.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::{Condvar, Mutex};

/// Every injected response quotes this, as S3 quotes the session token of a request with an invalid signature.
pub const SESSION_TOKEN_HEADER: &str = "x-amz-security-token:do-not-log-me";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum FaultMode {
    /// Forwards every request.
    #[default]
    Forward,
    /// Closes the connection without a response.
    Disconnect,
    /// Responds to every request with this status.
    Respond(u16),
    /// Responds 403 to requests whose request line contains this pattern.
    Deny(&'static str),
    /// Blocks requests whose request line contains this pattern, until the mode changes.
    Stall(&'static str),
    /// Responds 200 to each segment upload without forwarding it.
    DiscardSegments,
}

#[derive(Default)]
struct ProxyState {
    mode: Mutex<FaultMode>,
    mode_changed: Condvar,
    request_lines: Mutex<Vec<String>>,
}

pub struct FaultProxy {
    pub address: SocketAddr,
    state: Arc<ProxyState>,
}

impl FaultProxy {
    pub fn start(upstream_address: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::<ProxyState>::default();
        let proxy = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || {
                    // An I/O error means that one side has disconnected.
                    let _ = state.serve_connection(&client, upstream_address);
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        proxy
    }

    pub fn set_mode(&self, mode: FaultMode) {
        *self.state.mode.lock() = mode;
        self.state.mode_changed.notify_all();
    }

    /// Counts the requests received so far whose request line contains `pattern`.
    pub fn count_requests(&self, pattern: &str) -> usize {
        self.state.request_lines.lock().iter().filter(|line| line.contains(pattern)).count()
    }
}

impl ProxyState {
    fn serve_connection(&self, mut client: &TcpStream, upstream_address: SocketAddr) -> io::Result<()> {
        let mut upstream = TcpStream::connect(upstream_address)?;
        client.set_nodelay(true)?;
        upstream.set_nodelay(true)?;
        let mut response_source = upstream.try_clone()?;
        let mut response_sink = client.try_clone()?;
        thread::spawn(move || {
            let _ = io::copy(&mut response_source, &mut response_sink);
            response_sink.shutdown(Shutdown::Both)
        });
        let mut reader = BufReader::new(client);
        while let Ok(Request { line, bytes }) = read_request(&mut reader) {
            match self.admit_request(&line) {
                FaultMode::Disconnect => break,
                FaultMode::Respond(status) => write_response(&mut client, status)?,
                FaultMode::Deny(pattern) if line.contains(pattern) => write_response(&mut client, 403)?,
                FaultMode::DiscardSegments if line.starts_with("PUT") && line.contains("/segments/") => {
                    write_response(&mut client, 200)?;
                }
                _ => upstream.write_all(&bytes)?,
            }
        }
        upstream.shutdown(Shutdown::Both)
    }

    /// Records `request_line`, blocks while the mode stalls it, and returns the mode that then applies.
    fn admit_request(&self, request_line: &str) -> FaultMode {
        let mut mode = self.mode.lock();
        self.request_lines.lock().push(request_line.into());
        while matches!(*mode, FaultMode::Stall(pattern) if request_line.contains(pattern)) {
            self.mode_changed.wait(&mut mode);
        }
        *mode
    }
}

struct Request {
    line: String,
    /// The request line, headers and body.
    bytes: Vec<u8>,
}

fn read_request(reader: &mut impl BufRead) -> io::Result<Request> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        let byte_count = reader.read_line(&mut head)?;
        if byte_count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let content_length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; content_length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let line = head.lines().next().unwrap_or_default().into();
    Ok(Request { line, bytes: [head.into_bytes(), body].concat() })
}

fn write_response(client: &mut impl Write, status: u16) -> io::Result<()> {
    let body =
        format!("<Error><Code>Gateway</Code><CanonicalRequest>{SESSION_TOKEN_HEADER}</CanonicalRequest></Error>");
    let headers = "etag: \"1\"\r\nlast-modified: Fri, 01 Jan 2027 00:00:00 GMT";
    let response = format!("HTTP/1.1 {status} X\r\n{headers}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    client.write_all(response.as_bytes())
}
