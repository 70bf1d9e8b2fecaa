//! A TCP relay that can hold back the server's replies.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::{Shutdown, SocketAddrV4, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex, mpsc},
    thread,
    time::Duration,
};

use nix::sched::{CloneFlags, setns, unshare};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pace {
    #[default]
    Prompt,
    Delayed(Duration),
    Stopped,
}

#[derive(Clone, Default)]
pub struct Relay(Arc<Gate>);

#[derive(Default)]
struct Gate {
    pace: Mutex<Pace>,
    changed: Condvar,
}

impl Relay {
    /// Starts relaying connections from `address` to `server`, until the process ends.
    pub fn start(address: SocketAddrV4, server: SocketAddrV4) -> Self {
        let relay = Self::default();
        let listener = TcpListener::bind(address).unwrap();
        let accepting = relay.clone();
        let (ready, is_ready) = mpsc::channel();
        thread::spawn(move || {
            leave_sandbox();
            ready.send(()).unwrap();
            for client in listener.incoming().flatten() {
                let relay = accepting.clone();
                thread::spawn(move || relay.serve(&client, server));
            }
        });
        is_ready.recv().unwrap();
        relay
    }

    pub fn set_pace(&self, pace: Pace) {
        *self.0.pace.lock().unwrap() = pace;
        self.0.changed.notify_all();
    }

    fn serve(&self, client: &TcpStream, server: SocketAddrV4) -> io::Result<()> {
        let server = TcpStream::connect(server)?;
        thread::scope(|scope| {
            scope.spawn(|| forward(client, &server, || ()));
            forward(&server, client, || self.hold_back())
        })
    }

    fn hold_back(&self) {
        let Gate { pace, changed } = &*self.0;
        let mut pace = pace.lock().unwrap();
        if let delayed @ Pace::Delayed(delay) = *pace {
            pace = changed.wait_timeout_while(pace, delay, |pace| *pace == delayed).unwrap().0;
        }
        drop(changed.wait_while(pace, |pace| *pace == Pace::Stopped));
    }
}

fn forward(mut from: &TcpStream, mut to: &TcpStream, before_each: impl Fn()) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 18];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        before_each();
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Both)
}

/// Moves this thread out of the test's mount namespace, which the relay's threads would otherwise
/// keep alive.
fn leave_sandbox() {
    unshare(CloneFlags::CLONE_FS).unwrap();
    setns(File::open("/proc/1/ns/mnt").unwrap(), CloneFlags::CLONE_NEWNS).unwrap();
}
