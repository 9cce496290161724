//! Servers on loopback, for tests and benchmarks: a scripted model that speaks whichever API the path
//! names, a web site, and Telegram.

mod events;
mod site;
mod telegram;

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use serde_json::Value;

pub use crate::events::{INPUT_TOKENS, OUTPUT_TOKENS};
pub use crate::site::{Certificates, Site};
pub use crate::telegram::{TELEGRAM_TOKEN, Telegram};

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    pub arrived: Instant,
}

#[derive(Debug, Clone)]
pub enum Answer {
    /// Text, and calls by name and arguments.
    Reply(String, Vec<(String, String)>, End),
    Status(u16, Vec<(&'static str, String)>, String),
}

/// How a streamed reply ends, after its content.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum End {
    Whole,
    OutputLimit,
    /// The body ends cleanly, with no stop reason.
    Early,
    Disconnect,
    Overloaded,
    /// Silence, until the client hangs up.
    Stall,
}

pub fn say(text: &str) -> Answer {
    Answer::Reply(text.into(), Vec::new(), End::Whole)
}

pub fn calls(calls: &[(&str, Value)]) -> Answer {
    let calls = calls.iter().map(|(name, arguments)| ((*name).to_owned(), arguments.to_string()));
    Answer::Reply(String::new(), calls.collect(), End::Whole)
}

pub fn shell(command: &str) -> Answer {
    calls(&[("shell", serde_json::json!({ "command": command }))])
}

pub fn refuse(status: u16, message: &str) -> Answer {
    Answer::Status(status, Vec::new(), serde_json::json!({ "error": { "message": message } }).to_string())
}

impl Answer {
    pub fn ending(self, end: End) -> Self {
        match self {
            Self::Reply(text, calls, _) => Self::Reply(text, calls, end),
            status => status,
        }
    }
}

impl Request {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// Of JSON or of a form.
    pub fn fields(&self) -> Value {
        let Some((_, boundary)) = self.header("content-type").and_then(|kind| kind.split_once("boundary="))
        else {
            return self.json();
        };
        let field = |part: &str| {
            let (head, content) = part.strip_suffix("\r\n")?.split_once("\r\n\r\n")?;
            Some((
                head.split('"').nth(1)?.to_owned(),
                serde_json::from_str(content).unwrap_or(Value::from(content)),
            ))
        };
        self.text().split(&format!("--{boundary}")).filter_map(field).collect()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

pub struct Server {
    /// Without a path.
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    /// Gives these answers in order, and keeps the requests.
    pub fn script(answers: Vec<Answer>) -> io::Result<Self> {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let seen = requests.clone();
        let server = Self::answering(move |request| {
            let mut seen = seen.lock().unwrap_or_else(PoisonError::into_inner);
            seen.push(request.clone());
            answers.get(seen.len() - 1).cloned().unwrap_or_else(|| refuse(400, "the script has ended"))
        })?;
        Ok(Self { requests, ..server })
    }

    pub fn answering(answer: impl Fn(&Request) -> Answer + Send + Sync + 'static) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("http://{}", listener.local_addr()?);
        let answer = Arc::new(answer);
        std::thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let answer = answer.clone();
                std::thread::spawn(move || serve(connection, &*answer));
            }
        });
        Ok(Self { url, requests: Arc::default() })
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

fn serve(mut connection: TcpStream, answer: &dyn Fn(&Request) -> Answer) -> io::Result<()> {
    connection.set_nodelay(true)?;
    let mut reader = BufReader::new(connection.try_clone()?);
    while let Some(request) = read_request(&mut reader)? {
        match answer(&request) {
            Answer::Status(status, headers, body) => {
                let headers: String =
                    headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                let head = format!("HTTP/1.1 {status} X\r\n{headers}content-type: application/json\r\n");
                connection
                    .write_all(format!("{head}content-length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
            }
            Answer::Reply(text, calls, end) => {
                let body = events::stream(&request.path, &text, &calls, end);
                let last = if matches!(end, End::Stall | End::Disconnect) { "" } else { "0\r\n\r\n" };
                let head =
                    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n";
                connection.write_all(format!("{head}\r\n{:x}\r\n{body}\r\n{last}", body.len()).as_bytes())?;
                if end == End::Disconnect {
                    break;
                }
            }
        }
    }
    Ok(())
}

fn read_request(reader: &mut impl BufRead) -> io::Result<Option<Request>> {
    let mut lines = reader.by_ref().lines();
    let Some(first) = lines.next().transpose()? else { return Ok(None) };
    let headers = lines.map_while(|line| {
        let line = line.ok()?;
        line.split_once(':').map(|(name, value)| (name.to_lowercase(), value.trim().to_owned()))
    });
    let path = first.split(' ').nth(1).unwrap_or_default().to_owned();
    let method = first.split(' ').next().unwrap_or_default().to_owned();
    let mut request =
        Request { method, path, headers: headers.collect(), body: Vec::new(), arrived: Instant::now() };
    let length = request.header("content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
    request.body.reserve(length);
    reader.take(length as u64).read_to_end(&mut request.body)?;
    Ok(Some(request))
}
