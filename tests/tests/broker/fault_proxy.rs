//! A TCP proxy to a loopback server that the test started, which injects a fault at a chosen message.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
};

use counterfoil_tests::wait_until;
use parking_lot::Mutex;

const BUFFER_BYTES: usize = 1 << 16;

/// What the proxy does when a client's message matches.
#[derive(Clone, Copy)]
pub enum Fault {
    /// Discards the request, and closes the connection.
    CloseOnRequest,
    /// Discards the request, and keeps the connection open.
    DropRequest,
    /// Forwards the request, discards the response, and closes the connection.
    CloseOnResponse,
    /// Forwards the request, discards the response, and keeps the connection open.
    DropResponse,
}

/// Applies `fault` to every client message that contains `pattern`.
#[derive(Clone, Copy)]
struct FaultRule {
    pattern: &'static str,
    fault: Fault,
}

/// The state that all connections of one proxy share.
#[derive(Default)]
struct FaultTrigger {
    rule: Mutex<Option<FaultRule>>,
    has_fired: AtomicBool,
}

impl FaultTrigger {
    fn match_request(&self, request: &[u8]) -> Option<Fault> {
        let rule = (*self.rule.lock())?;
        memchr::memmem::find(request, rule.pattern.as_bytes()).map(|_| rule.fault)
    }
}

/// A proxy on a free loopback port. Its threads run until the test process exits.
pub struct FaultProxy {
    pub port: u16,
    trigger: Arc<FaultTrigger>,
}

impl FaultProxy {
    pub fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let trigger = Arc::<FaultTrigger>::default();
        let proxy = Self { port: listener.local_addr().unwrap().port(), trigger: trigger.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) {
                    proxy_connection(&client, &server, &trigger);
                }
            }
        });
        proxy
    }

    pub fn start_for_url(server_url: &str) -> Self {
        let (_, port) = server_url.rsplit_once(':').unwrap();
        Self::start(port.parse().unwrap())
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// Applies `fault` to every client message that contains `pattern`, until [`Self::clear_fault`].
    pub fn inject_fault(&self, pattern: &'static str, fault: Fault) {
        self.trigger.has_fired.store(false, SeqCst);
        *self.trigger.rule.lock() = Some(FaultRule { pattern, fault });
    }

    /// Waits until the fault has discarded a message.
    pub fn wait_for_fault(&self) {
        wait_until("the injected fault to fire", || self.trigger.has_fired.load(SeqCst));
    }

    pub fn clear_fault(&self) {
        *self.trigger.rule.lock() = None;
    }
}

/// Starts one forwarding thread for each direction of a connection.
fn proxy_connection(client: &TcpStream, server: &TcpStream, trigger: &Arc<FaultTrigger>) {
    // Set by a matching request, and applied to all later responses on this connection.
    let response_fault = Arc::new(Mutex::new(None));
    let select_request_fault = {
        let trigger = trigger.clone();
        let response_fault = response_fault.clone();
        move |request: &[u8]| {
            let fault = trigger.match_request(request)?;
            if matches!(fault, Fault::CloseOnResponse | Fault::DropResponse) {
                *response_fault.lock() = Some(fault);
                return None;
            }
            Some(fault)
        }
    };
    spawn_forwarder(client, server, trigger.clone(), select_request_fault);
    spawn_forwarder(server, client, trigger.clone(), move |_| *response_fault.lock());
}

/// Copies from `source` to `destination` in a new thread, except the messages for which `select_fault` returns a fault.
fn spawn_forwarder(
    source: &TcpStream,
    destination: &TcpStream,
    trigger: Arc<FaultTrigger>,
    select_fault: impl Fn(&[u8]) -> Option<Fault> + Send + 'static,
) {
    let mut source = source.try_clone().unwrap();
    let mut destination = destination.try_clone().unwrap();
    destination.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(byte_count @ 1..) = source.read(&mut buffer) {
            let message = &buffer[..byte_count];
            let Some(fault) = select_fault(message) else {
                // If `destination` has closed, the thread for the other direction shuts both sockets down.
                let _ = destination.write_all(message);
                continue;
            };
            trigger.has_fired.store(true, SeqCst);
            if matches!(fault, Fault::CloseOnRequest | Fault::CloseOnResponse) {
                break;
            }
        }
        let _ = source.shutdown(Shutdown::Both);
        let _ = destination.shutdown(Shutdown::Both);
    });
}
