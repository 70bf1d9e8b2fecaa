//! A stand-in for Kubernetes' API server, on loopback. It serves the objects that a test gives it,
//! records every request, and can be made to fail. `cargo xtask e2e` has the real one.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Instant,
};

use serde_json::{Value, json};

use crate::Sandbox;

pub const NODE: &str = "node-1";
pub const NAMESPACE: &str = "shop";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    pub body: Value,
    pub at: Instant,
}

#[derive(Clone, Copy, Default)]
pub enum Behaviour {
    #[default]
    Well,
    /// It takes requests, and answers none.
    Silent,
    /// It closes each connection.
    Down,
    /// It answers with this status each request whose path has these words.
    Refusing(u16, &'static str),
    /// It answers each watch with the status 429, and says only in a header how many seconds to wait.
    Throttling(u64),
    /// It accepts each watch, and then says that the version which was asked for is too old.
    Forgetful,
    /// As `Refusing`, with a body that is one line of 600 MiB.
    Flooding(u16, &'static str),
}

#[derive(Default)]
struct State {
    behaviour: Behaviour,
    token: String,
    pods: BTreeMap<String, Value>,
    /// The claims and the volumes, by their paths.
    objects: BTreeMap<String, Value>,
    requests: Vec<Request>,
    /// The Events by their names, as they are after all patches.
    events: BTreeMap<String, Value>,
    watches: Vec<TcpStream>,
    unanswered: Vec<TcpStream>,
    /// Every change to a pod. A resource version is a position in this list.
    changes: Vec<Value>,
}

pub struct ApiServer {
    state: Arc<Mutex<State>>,
    pub address: SocketAddr,
    pub kubeconfig: PathBuf,
    token_file: PathBuf,
}

/// The uid of the pod with this number.
pub fn pod_uid(number: usize) -> String {
    format!("0f3a1b2c-1111-2222-3333-{number:012}")
}

/// The running pod `web-NUMBER`, whose container mounts these claims.
pub fn pod(number: usize, claims: &[&str]) -> Value {
    let volume = |claim| json!({"name": format!("for-{claim}"), "persistentVolumeClaim": {"claimName": claim}});
    let mount = |claim| json!({"name": format!("for-{claim}"), "mountPath": "/data"});
    json!({
        "metadata": {"namespace": NAMESPACE, "name": format!("web-{number}"), "uid": pod_uid(number)},
        "spec": {
            "nodeName": NODE,
            "volumes": Vec::from_iter(claims.iter().map(volume)),
            "containers": [{"name": "app", "volumeMounts": Vec::from_iter(claims.iter().map(mount))}],
        },
        "status": {"phase": "Running", "containerStatuses": [{"state": {"running": {}}}]},
    })
}

impl ApiServer {
    pub fn start(sandbox: &Sandbox) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        fs::create_dir_all(sandbox.own("account")).unwrap();
        let kubeconfig = sandbox.own("account/kubeconfig");
        let token_file = sandbox.own("account/token");
        let config = json!({
            "current-context": "a",
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": {"server": format!("http://{address}")}}],
            "users": [{"name": "a", "user": {"tokenFile": token_file}}],
        });
        fs::write(&kubeconfig, config.to_string()).unwrap();
        let server = Self { state: Arc::default(), address, kubeconfig, token_file };
        server.accept_only("CANARY-1");
        fs::write(&server.token_file, "CANARY-1\r\n").unwrap();
        let state = server.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || serve(stream, &state));
            }
        });
        server
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Makes a command that runs the daemon use this server.
    pub fn configure<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command
            .args(["--kubernetes", "--node", NODE])
            .env("KUBECONFIG", &self.kubeconfig)
            .env("NO_PROXY", "*")
    }

    /// Changes how it behaves, and ends every connection that is open.
    pub fn set_behaviour(&self, behaviour: Behaviour) {
        let state = &mut *self.lock();
        state.behaviour = behaviour;
        let open = state.watches.drain(..).chain(state.unanswered.drain(..));
        open.for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }

    pub fn accept_only(&self, token: &str) {
        self.lock().token = token.to_owned();
        self.set_behaviour(Behaviour::Well);
    }

    pub fn put_pod(&self, pod: Value) {
        let mut state = self.lock();
        let is_new = state.pods.insert(pod["metadata"]["uid"].to_string(), pod.clone()).is_none();
        state.announce(if is_new { "ADDED" } else { "MODIFIED" }, pod);
    }

    pub fn delete_pod(&self, number: usize) {
        let mut state = self.lock();
        let pod = state.pods.remove(&json!(pod_uid(number)).to_string()).unwrap();
        state.announce("DELETED", pod);
    }

    /// Adds a claim with the uid `uid-CLAIM`. It is bound to `pv-CLAIM` of the driver `disk.example`,
    /// whose handle is `handle-CLAIM`.
    pub fn bind(&self, claim: &str) {
        let objects = &mut self.lock().objects;
        objects.insert(
            format!("/api/v1/namespaces/{NAMESPACE}/persistentvolumeclaims/{claim}"),
            json!({"metadata": {"uid": format!("uid-{claim}")}, "spec": {"volumeName": format!("pv-{claim}")}}),
        );
        objects.insert(
            format!("/api/v1/persistentvolumes/pv-{claim}"),
            json!({"spec": {"csi": {"driver": "disk.example", "volumeHandle": format!("handle-{claim}")}}}),
        );
    }

    pub fn requests(&self) -> Vec<Request> {
        self.lock().requests.clone()
    }

    pub fn events(&self) -> Vec<Value> {
        self.lock().events.values().cloned().collect()
    }
}

impl State {
    fn announce(&mut self, kind: &str, mut pod: Value) {
        pod["metadata"]["resourceVersion"] = (self.changes.len() + 1).to_string().into();
        let change = json!({"type": kind, "object": pod});
        self.watches.iter_mut().for_each(|watch| _ = writeln!(watch, "{change}"));
        self.changes.push(change);
    }

    fn answer(&mut self, Request { method, path, body, .. }: &Request) -> Result<Value, u16> {
        let path = path.split('?').next().unwrap();
        match &**method {
            "GET" if path == "/api/v1/pods" => {
                let version = self.changes.len().to_string();
                Ok(
                    json!({"metadata": {"resourceVersion": version}, "items": Vec::from_iter(self.pods.values())}),
                )
            }
            "GET" => self.objects.get(path).cloned().ok_or(404),
            "POST" => {
                let name = body["metadata"]["name"].as_str().unwrap().to_owned();
                self.events.insert(name, body.clone()).map_or(Ok(body.clone()), |_| Err(409))
            }
            _ => {
                let event = self.events.get_mut(path.rsplit('/').next().unwrap()).ok_or(404_u16)?;
                event["series"] = body["series"].clone();
                Ok(event.clone())
            }
        }
    }
}

/// Answers the one request of a connection.
fn serve(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(stream.try_clone()?);
    let head: Vec<String> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header =
        |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body)?;
    let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').map(str::to_owned);
    let method = words.next().unwrap();
    let path = words.next().unwrap();
    let body = serde_json::from_slice(&body).unwrap_or_default();
    let request = Request { method, path, body, at: Instant::now() };
    let is_watch = request.path.contains("watch=true");

    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let answer = match state.behaviour {
        Behaviour::Down => return Ok(()),
        Behaviour::Silent => {
            state.unanswered.push(stream);
            return Ok(());
        }
        Behaviour::Refusing(code, words) if request.path.contains(words) => Err(code),
        Behaviour::Throttling(seconds) if is_watch => {
            let head = format!("HTTP/1.1 429 -\r\nconnection: close\r\nretry-after: {seconds}");
            return write!(stream, "{head}\r\n\r\nToo many requests");
        }
        Behaviour::Forgetful if is_watch => {
            let error = json!({"type": "ERROR", "object": {"kind": "Status", "code": 410, "message": "too old"}});
            return writeln!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{error}");
        }
        Behaviour::Flooding(code, words) if request.path.contains(words) => {
            drop(state);
            write!(stream, "HTTP/1.1 {code} -\r\nconnection: close\r\n\r\n{{\"message\": \"")?;
            let mebibyte = vec![b'x'; 1 << 20];
            return (0..600).try_for_each(|_| stream.write_all(&mebibyte));
        }
        _ if header("authorization") != Some(&format!("Bearer {}", state.token)) => Err(401),
        _ if is_watch => {
            let version = request
                .path
                .split(['?', '&'])
                .find_map(|part| part.strip_prefix("resourceVersion="));
            write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
            let missed = &state.changes[version.unwrap().parse().unwrap()..];
            missed.iter().try_for_each(|change| writeln!(stream, "{change}"))?;
            state.watches.push(stream);
            return Ok(());
        }
        _ => state.answer(&request),
    };
    let (code, body) = match answer {
        Ok(body) => (200, body),
        Err(code) => (code, json!({"kind": "Status", "code": code, "message": "the test says no"})),
    };
    write!(stream, "HTTP/1.1 {code} -\r\nconnection: close\r\n\r\n{body}")
}
