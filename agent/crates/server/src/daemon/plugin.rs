//! `--csi-driver`: makes the CSI plugin's two sockets, and keeps the plugin registered with kubelet.
//!
//! kubelet registers each socket that appears in its `plugins_registry/`, and at its start each one that
//! is there. So the way to be registered again is to make that socket again.

use std::{
    ffi::OsStr,
    fs::File,
    io,
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use mountscope_engine::Handle;
use mountscope_executor::KubeletSetup;
use mountscope_model::{
    errors::one_line,
    event::{Text, harmless},
};
use mountscope_sys::procfs::Procfs;
use mountscope_worker::spec::HostNamespaces;
use tokio::sync::watch;

use super::socket::{self, SocketLock};
use crate::{
    csi::{self, Plugin, Registration, Socket},
    services::Startup,
};

/// kubelet does not try again by itself after it has refused a plugin.
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Config {
    pub driver: String,
    pub socket: Option<PathBuf>,
    pub kubelet_root: Text,
}

/// The namespaces that the plugin needs besides the daemon's. They must be opened before the daemon
/// leaves its first mount namespace, and must stay open for its workers.
#[derive(Default)]
pub struct Namespaces {
    names: Option<File>,
    network: Option<File>,
}

impl Namespaces {
    /// `entered` is the path of the mount namespace that the daemon is about to enter. The network that
    /// goes with it is that of the same process, or else that of PID 1.
    pub fn open(entered: &Path, procfs: &Procfs) -> io::Result<Self> {
        let beside = entered.ends_with("ns/mnt").then(|| File::open(entered.with_file_name("net")));
        let network = beside.unwrap_or_else(|| procfs.file("1/ns/net"))?;
        let own = procfs.namespace("self", "net")?;
        let is_another = network.metadata()?.ino() != u64::from(own);
        Ok(Self {
            names: Some(procfs.file("self/ns/mnt")?),
            network: is_another.then_some(network),
        })
    }

    fn paths(&self, procfs: &Procfs) -> HostNamespaces {
        let path = |file: &Option<File>| {
            Some(format!("{}/fd/{}", procfs.own_pid()?, file.as_ref()?.as_raw_fd()))
        };
        HostNamespaces { names: path(&self.names), network: path(&self.network) }
    }
}

/// A plugin whose sockets are being served.
pub struct Serving {
    pub setup: KubeletSetup,
    registration: watch::Receiver<Registration>,
}

impl Config {
    /// Listens on both sockets, and adds them to `sockets`. A call waits until the daemon has started.
    pub fn serve(
        &self,
        node: String,
        startup: Startup,
        namespaces: &Namespaces,
        procfs: &Procfs,
        sockets: &mut Vec<SocketLock>,
    ) -> Result<Serving> {
        let name = &self.driver;
        let root = Path::new(OsStr::from_bytes(&self.kubelet_root));
        let usual = || root.join(format!("plugins/{name}/csi.sock"));
        let endpoint = std::path::absolute(self.socket.clone().unwrap_or_else(usual))?;
        let (listener, socket) = socket::listen(&endpoint, "--csi-socket")?;
        sockets.push(socket.clone());
        let (sender, registration) = watch::channel(None);
        let plugin =
            Arc::new(Plugin { name: name.clone(), node, endpoint, startup, registration: sender });
        let kind = Socket::Csi(plugin.clone());
        socket.serve(
            Some(listener),
            move |listener| csi::serve(kind.clone(), listener),
            || false,
        )?;

        // kubelet sends this path as the authority of its requests, and only what follows an `@` in it
        // has to be a host name.
        let path = root.join(format!("plugins_registry/{name}@reg.sock"));
        let (listener, socket) = match socket::listen(&path, "--kubelet-root") {
            Ok((listener, socket)) => (Some(listener), socket),
            Err(error) => {
                plugin.registration.send_replace(Some(Err(one_line(&error))));
                (None, SocketLock::still_to_make(path, "--kubelet-root"))
            }
        };
        sockets.insert(0, socket.clone());
        let registrar = root.join(format!("plugins_registry/{name}-reg.sock"));
        let kind = Socket::Registration(plugin);
        let is_due = renewals(registrar, registration.clone());
        socket.serve(listener, move |listener| csi::serve(kind.clone(), listener), is_due)?;
        let namespaces = namespaces.paths(procfs);
        let setup = KubeletSetup { root: self.kubelet_root.clone(), namespaces };
        Ok(Serving { setup, registration })
    }
}

/// Gives a function that says when to register again. That is a while after a refusal, and when `registrar`
/// has gone: it is the socket of a node-driver-registrar with our name, and kubelet then forgets the name.
fn renewals(
    registrar: PathBuf,
    mut registration: watch::Receiver<Registration>,
) -> impl FnMut() -> bool + Send + 'static {
    let mut had_registrar = registrar.exists();
    let mut retry_at = None;
    move || {
        if registration.has_changed().unwrap_or(false) {
            let is_refused = matches!(*registration.borrow_and_update(), Some(Err(_)));
            retry_at = is_refused.then(|| Instant::now() + RETRY_AFTER);
        }
        let has_registrar = registrar.exists();
        let has_registrar_gone =
            std::mem::replace(&mut had_registrar, has_registrar) && !has_registrar;
        has_registrar_gone || retry_at.take_if(|time| *time <= Instant::now()).is_some()
    }
}

impl Serving {
    /// Keeps the feature `csi` in step with what kubelet says.
    pub fn show_in_status(&self, engine: &Handle) {
        let mut registration = self.registration.clone();
        let engine = engine.clone();
        let show = move |latest: Registration| match latest {
            Some(Ok(())) => engine.features().on("csi"),
            Some(Err(why)) => engine.features().off(
                "csi",
                format!("the plugin could not be registered with kubelet: {}", harmless(&why)),
                "fix that; the daemon keeps trying",
            ),
            None => engine.features().off(
                "csi",
                "kubelet has not registered the plugin yet".to_owned(),
                "wait for kubelet, or check that --kubelet-root is its --root-dir",
            ),
        };
        show(registration.borrow_and_update().clone());
        tokio::spawn(async move {
            while registration.changed().await.is_ok() {
                let latest = registration.borrow_and_update().clone();
                show(latest);
            }
        });
    }
}
