//! Lists this node's pods, and then follows their changes.

use std::{
    convert::Infallible,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use futures_util::TryStreamExt;
use kube::core::{
    Request, WatchEvent,
    params::{ListParams, WatchParams},
};
use tokio::{
    sync::watch::Sender,
    time::{sleep, timeout},
};

use super::{
    connection::{Connection, PATIENCE},
    failure::{Failure, Part},
    objects::{Pod, PodList},
};
use crate::{
    sys,
    workload::{Cluster, Life},
};

/// The server ends each watch after this many seconds. If it does not, we know that it has gone silent.
const WATCH_SECONDS: u32 = 50;
/// Watches begin at least this far apart, however quickly the server ends them.
const SHORTEST_WATCH: Duration = Duration::from_secs(1);
/// How many deleted pods are remembered. One that was deleted by force is unmounted afterwards, or never.
const MOST_GONE: usize = 512;

pub async fn watch(api: &Connection, node: &str, cluster: &Sender<Cluster>, mut part: Part) {
    loop {
        let Err(failure) = follow(api, node, cluster, &mut part).await;
        // The status 410 only says that the server no longer has the changes since our list.
        if failure.code() == Some(410) {
            sleep(SHORTEST_WATCH).await;
        } else {
            cluster.send_if_modified(|cluster| std::mem::take(&mut cluster.is_current));
            sleep(part.has_failed(&failure)).await;
        }
    }
}

async fn follow(
    api: &Connection,
    node: &str,
    cluster: &Sender<Cluster>,
    part: &mut Part,
) -> Result<Infallible, Failure> {
    let (pods, selector) = (Request::new("/api/v1/pods"), format!("spec.nodeName={node}"));
    // `match_any` lets the server answer from its cache, which has an index by node.
    let list: PodList =
        api.request(pods.list(&ListParams::default().fields(&selector).match_any())?).await?;
    let mut version = list.metadata.resource_version;
    cluster.send_modify(|cluster| replace_all(cluster, list.items.unwrap_or_default()));
    sys::release_free_memory();
    if cluster.borrow().pods.is_empty() {
        tracing::info!(
            "the API server has no pod on a node named {node}; if it should, check --node"
        );
    }
    let parameters = WatchParams::default().fields(&selector).timeout(WATCH_SECONDS);
    loop {
        let (began, request) = (Instant::now(), pods.watch(&parameters, &version)?);
        let mut changes = pin!(api.watch::<Pod>(request).await?);
        cluster.send_if_modified(|cluster| !std::mem::replace(&mut cluster.is_current, true));
        part.works();
        let take_in = async {
            while let Some(change) = changes.try_next().await? {
                version = apply(change, cluster)?;
            }
            Ok::<(), Failure>(())
        };
        let limit = Duration::from_secs(WATCH_SECONDS.into()) + PATIENCE;
        timeout(limit, take_in).await.unwrap_or(Err(Failure::Silent))?;
        part.reset_backoff();
        sleep(SHORTEST_WATCH.saturating_sub(began.elapsed())).await;
    }
}

/// Takes in one change, and gives the version from which a later watch must go on.
fn apply(change: WatchEvent<Pod>, cluster: &Sender<Cluster>) -> Result<String, Failure> {
    let (life, pod) = match change {
        WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod.life(), pod),
        WatchEvent::Deleted(pod) => (Life::Gone(Instant::now()), pod),
        WatchEvent::Bookmark(bookmark) => return Ok(bookmark.metadata.resource_version),
        WatchEvent::Error(status) => return Err(Failure::Refused(status)),
    };
    cluster.send_if_modified(|cluster| {
        let has_changed = put(cluster, &pod, life);
        forget_the_longest_gone(cluster);
        has_changed
    });
    Ok(pod.metadata.resource_version)
}

fn replace_all(cluster: &mut Cluster, pods: Vec<Pod>) {
    let listed: HashSet<&str> = pods.iter().map(Pod::uid_on_node).collect();
    for (uid, pod) in &mut cluster.pods {
        if !listed.contains(&**uid) && !pod.is_gone() {
            Arc::make_mut(pod).life = Life::Gone(Instant::now());
        }
    }
    pods.iter().for_each(|pod| _ = put(cluster, pod, pod.life()));
    forget_the_longest_gone(cluster);
}

/// Says whether that has changed anything. A pod's name and volumes never change, so only its life can.
fn put(cluster: &mut Cluster, pod: &Pod, life: Life) -> bool {
    let uid = pod.uid_on_node();
    if cluster.pods.get(uid).is_some_and(|known| known.life == life) {
        return false;
    }
    let known = cluster.pods.entry(uid.to_owned()).or_insert_with(|| pod.to_known().into());
    Arc::make_mut(known).life = life;
    true
}

fn forget_the_longest_gone(cluster: &mut Cluster) {
    let pods = cluster.pods.iter();
    let mut gone: Vec<(Instant, &String)> = pods
        .filter_map(|(uid, pod)| if let Life::Gone(at) = pod.life { Some((at, uid)) } else { None })
        .collect();
    gone.sort_unstable();
    let excess = gone.iter().rev().skip(MOST_GONE).map(|(_, uid)| (*uid).clone());
    excess.collect::<Vec<_>>().iter().for_each(|uid| _ = cluster.pods.remove(uid));
}
