//! An HTTP server that replays a replica's recorded responses, and acts as a webhook.

use std::{
    collections::HashMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

use counterfoil_client::blocking::Client;
use counterfoil_verify::text::decode_base64;

pub const WEBHOOK_PATH: &str = "/webhook";

/// Response bodies in base64, by path and query string.
pub type Responses = HashMap<String, String>;

pub struct MockReplica {
    pub url: String,
    /// The body of each request to [`WEBHOOK_PATH`].
    pub webhook_bodies: Receiver<String>,
}

impl MockReplica {
    /// Serves `responses`, and 404 for any other target.
    pub fn start(responses: Responses) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (sender, webhook_bodies) = mpsc::channel();
        thread::spawn(move || {
            for stream in listener.incoming() {
                handle_request(&stream.unwrap(), &responses, &sender).unwrap();
            }
        });
        Self { url, webhook_bodies }
    }

    pub fn create_client(&self) -> Client {
        Client::builder(&self.url).build_blocking().unwrap()
    }
}

fn handle_request(mut stream: &TcpStream, responses: &Responses, webhook_bodies: &Sender<String>) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let target = head[0].split(' ').nth(1).unwrap();
    let content_length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let request_body = io::read_to_string(reader.take(content_length.unwrap_or(0)))?;

    let (status, body) = match responses.get(target) {
        Some(encoded) => (200, decode_base64(encoded).unwrap()),
        None if target == WEBHOOK_PATH => {
            webhook_bodies.send(request_body).unwrap();
            (200, Vec::new())
        }
        None => (404, Vec::new()),
    };
    write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len())?;
    stream.write_all(&body)
}
