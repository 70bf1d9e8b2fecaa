//! Keeps the list of open connections, so that an idle one can be closed when room runs out.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

#[derive(Default)]
struct State {
    open: usize,
    /// A serial number, which rises each time that a connection becomes idle.
    latest: u64,
    /// How to close each idle connection, the one that has been idle longest first.
    idle: BTreeMap<u64, Arc<Notify>>,
}

#[derive(Clone, Default)]
pub struct Clients {
    state: Arc<Mutex<State>>,
    closed: Arc<Notify>,
}

/// One open connection. It is idle unless it has a request, or is still being sent the answer to one.
pub struct Client {
    all: Clients,
    /// Its key in [`State::idle`], or `None` while it is busy.
    pub idle: watch::Sender<Option<u64>>,
    /// Is notified when the connection must make room for another.
    pub eviction: Arc<Notify>,
}

/// Keeps a connection from being closed for as long as this is held.
pub struct Busy(Arc<Client>);

#[derive(Clone, Copy, Eq, PartialEq)]
enum Activity {
    Idle,
    Busy,
}

impl Clients {
    pub fn count(&self) -> usize {
        self.state.lock().open
    }

    pub fn admit(&self) -> Arc<Client> {
        self.state.lock().open += 1;
        let client =
            Client { all: self.clone(), idle: watch::Sender::new(None), eviction: Arc::default() };
        client.set_activity(Activity::Idle);
        Arc::new(client)
    }

    /// Closes the connection that has been idle longest. Returns false if none is idle.
    pub async fn make_room(&self) -> bool {
        let Some((_, eviction)) = self.state.lock().idle.pop_first() else { return false };
        let closed = self.closed.notified();
        eviction.notify_one();
        closed.await;
        true
    }
}

impl Client {
    pub fn begin_request(self: &Arc<Self>) -> Busy {
        self.set_activity(Activity::Busy);
        Busy(self.clone())
    }

    fn set_activity(&self, activity: Activity) {
        let mut state = self.all.state.lock();
        state.latest += 1;
        let key = (activity == Activity::Idle).then_some(state.latest);
        if let Some(earlier) = self.idle.send_replace(key) {
            state.idle.remove(&earlier);
        }
        state.idle.extend(key.map(|key| (key, self.eviction.clone())));
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.set_activity(Activity::Idle);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.set_activity(Activity::Busy);
        self.all.state.lock().open -= 1;
        self.all.closed.notify_waiters();
    }
}
