//! The flags that turn on all of a daemon's features, and the servers that those talk to.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use serde_json::{Value, json};

use crate::{Sandbox, cluster::ApiServer, csi};

const DRIVER: &str = "nfs.csi.k8s.io";

pub struct EveryFeature {
    pub api_server: ApiServer,
    kubelet_root: String,
    collector: SocketAddr,
    exports: Arc<AtomicU64>,
}

impl EveryFeature {
    /// kubelet's root is `kubelet` in the sandbox.
    pub fn start(sandbox: &Sandbox) -> Self {
        // The sandbox gets none of the machine's later mounts, so `--auto-fix` can never find more of its containers.
        let plan: Value = serde_json::from_slice(&sandbox.run(&["fix", "--json"]).stdout).unwrap();
        assert_eq!(plan["actions"], json!([]), "the daemon might repair this machine's own mounts");

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let collector = listener.local_addr().unwrap();
        let exports = Arc::new(AtomicU64::new(0));
        let count = exports.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                while accept_export(&stream).is_ok() {
                    count.fetch_add(1, Ordering::Relaxed);
                }
            }
        });
        let kubelet_root = sandbox.dir("kubelet");
        Self { api_server: ApiServer::start(sandbox), kubelet_root, collector, exports }
    }

    /// Adds the flags to a command that runs the daemon.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.api_server
            .configure(command)
            .args(["--csi-driver", DRIVER, "--kubelet-root", &self.kubelet_root])
            .args(["--metrics", "127.0.0.1:0", "--auto-fix", "rebind"])
            .args(["--otlp", &format!("http://{}", self.collector)])
    }

    /// kubelet connects anew for each call.
    pub fn connect_to_plugin(&self) -> csi::Client {
        csi::Client::connect(format!("{}/plugins/{DRIVER}/csi.sock", self.kubelet_root))
    }

    /// How many requests the OTLP collector has accepted.
    pub fn exports(&self) -> u64 {
        self.exports.load(Ordering::Relaxed)
    }
}

fn accept_export(mut stream: &TcpStream) -> io::Result<()> {
    let mut request = BufReader::new(stream);
    let head = (&mut request).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let lengths = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let length = lengths.last().ok_or(io::ErrorKind::UnexpectedEof)?;
    io::copy(&mut request.take(length), &mut io::sink())?;
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
}
