//! A running `tidepool serve`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

pub struct Server {
    pub child: Child,
    pub url: String,
}

impl Server {
    pub fn start(model: &std::path::Path, arguments: &[&str]) -> Self {
        Self::start_by(Command::new(env!("CARGO_BIN_EXE_tidepool")), model, arguments)
    }

    /// The same, where `command` starts `tidepool`.
    pub fn start_by(mut command: Command, model: &std::path::Path, arguments: &[&str]) -> Self {
        command.arg("serve").arg(model).args(["--port", "0", "--threads", "1", "--dtype", "f32"]).args(arguments);
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { child, url: line.trim().strip_prefix("serving at ").unwrap().into() }
    }

    pub fn request(&self, route: &str, body: &Value) -> RequestBuilder {
        Client::builder().no_proxy().build().unwrap().post(format!("{}/{route}", self.url)).json(body)
    }

    pub fn choice(&self, route: &str, body: &Value) -> Value {
        self.request(route, body).send().unwrap().error_for_status().unwrap().json::<Value>().unwrap()["choices"][0]
            .take()
    }

    /// In ticks of the kernel's clock.
    pub fn processor_time(&self) -> String {
        fs::read_to_string(format!("/proc/{}/stat", self.child.id())).unwrap().split(' ').nth(13).unwrap().into()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}
