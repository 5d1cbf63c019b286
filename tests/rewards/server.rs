//! A stand-in for a reward's server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

/// What the server was sent.
#[derive(Clone)]
pub struct Request {
    /// The request line and the headers.
    pub head: String,
    pub body: Value,
}

pub struct RewardServer {
    /// The scheme, the host and the port.
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl RewardServer {
    /// `answer` gets each request and how many came before it, and returns a status and a body. Calls may overlap.
    pub fn start(answer: impl Fn(&Request, usize) -> (u16, String) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        let serve = Arc::new(move |mut stream: TcpStream| {
            let request = read_request(&stream);
            let number = {
                let mut requests = requests.lock().unwrap();
                requests.push(request.clone());
                requests.len() - 1
            };
            let (status, body) = answer(&request, number);
            write!(stream, "HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{body}").unwrap();
        });
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream.unwrap()));
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let mut reader = BufReader::new(stream);
    let lines = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let head = Vec::from_iter(lines).join("\n");
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let mut body = vec![0; length.parse().unwrap()];
    reader.read_exact(&mut body).unwrap();
    Request { head, body: serde_json::from_slice(&body).unwrap() }
}
