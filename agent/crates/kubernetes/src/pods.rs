//! Lists this node's pods, and then follows their changes.

use std::{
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
use mountscope_engine::workload::{Cluster, Life};
use mountscope_sys as sys;
use tokio::{
    sync::watch::Sender,
    time::{sleep, timeout},
};

use super::{
    answer,
    connection::{ApiClient, TIMEOUT},
    error::ApiServerError,
    feature::ApiFeature,
    objects::{Pod, PodList},
};

const PODS: &str = "/api/v1/pods";
/// The server ends each watch after this many seconds. If it does not, we know that it has gone silent.
const WATCH_SECONDS: u32 = 50;
/// Watches begin at least this far apart, however quickly the server ends them.
const MIN_WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Only a watch that lasts this long shows that the server is well again. One that it accepts can still fail at once.
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// How many deleted pods are remembered. One that was deleted by force is unmounted afterwards, or never.
const MAX_DELETED_PODS: usize = 512;

pub async fn watch(
    api: &ApiClient,
    node: &str,
    cluster: &Sender<Cluster>,
    mut feature: ApiFeature,
) {
    // The version that the next watch goes on from. Without one, the pods must be listed first.
    let mut version = None;
    loop {
        let began = Instant::now();
        let result = async {
            let version = match &mut version {
                Some(version) => version,
                None => version.insert(list(api, node, cluster).await?),
            };
            follow(api, node, version, cluster, &mut feature).await
        };
        let pause = match result.await {
            Ok(()) => Duration::ZERO,
            Err(failure) => {
                // A list would only add to the load of a server that is busy. After any other failure the version
                // may be of no use, as when the cluster has been restored from a backup.
                version.take_if(|_| !matches!(failure.code(), Some(429 | 502 | 503)));
                // The status 410 only says that the server no longer has the changes since that version.
                let is_routine = failure.code() == Some(410);
                is_routine.then(|| feature.excuse_once(&failure)).flatten().unwrap_or_else(|| {
                    cluster.send_if_modified(|cluster| std::mem::take(&mut cluster.is_current));
                    feature.report_failure(&failure)
                })
            }
        };
        sleep(pause.max(MIN_WATCH_INTERVAL.saturating_sub(began.elapsed()))).await;
    }
}

/// Reads all the pods afresh, and gives the version of that list.
async fn list(
    api: &ApiClient,
    node: &str,
    cluster: &Sender<Cluster>,
) -> Result<String, ApiServerError> {
    // `match_any` lets the server answer from its cache, which has an index by node.
    let parameters = ListParams::default().fields(&selector(node)).match_any();
    let list: PodList = api.list(Request::new(PODS).list(&parameters)?).await?;
    cluster.send_modify(|cluster| replace_all(cluster, list.items.unwrap_or_default()));
    sys::release_free_memory();
    if cluster.borrow().pods.is_empty() {
        tracing::info!(
            "the API server has no pod on a node named {node}; if it should, check --node"
        );
    }
    Ok(list.metadata.resource_version)
}

/// Follows one watch to its end, and keeps `version` at the latest change.
async fn follow(
    api: &ApiClient,
    node: &str,
    version: &mut String,
    cluster: &Sender<Cluster>,
    feature: &mut ApiFeature,
) -> Result<(), ApiServerError> {
    let parameters = WatchParams::default().fields(&selector(node)).timeout(WATCH_SECONDS);
    let mut changes =
        pin!(api.watch::<Pod>(Request::new(PODS).watch(&parameters, version)?).await?);
    let accepted = Instant::now();
    cluster.send_if_modified(|cluster| !std::mem::replace(&mut cluster.is_current, true));
    feature.turn_on();
    let apply_changes = async {
        while let Some(change) = changes.try_next().await? {
            *version = apply(change, cluster)?;
        }
        Ok(())
    };
    let limit = Duration::from_secs(WATCH_SECONDS.into()) + TIMEOUT;
    let result = timeout(limit, apply_changes).await.unwrap_or(Err(ApiServerError::TimedOut));
    if accepted.elapsed() >= STEADY_AFTER {
        feature.reset_backoff();
    }
    result
}

fn selector(node: &str) -> String {
    format!("spec.nodeName={node}")
}

/// Takes in one change, and gives the version from which a later watch must go on.
fn apply(change: WatchEvent<Pod>, cluster: &Sender<Cluster>) -> Result<String, ApiServerError> {
    let (life, pod) = match change {
        WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod.life(), pod),
        WatchEvent::Deleted(pod) => (Life::Gone(Instant::now()), pod),
        WatchEvent::Bookmark(bookmark) => return Ok(bookmark.metadata.resource_version),
        WatchEvent::Error(status) => return Err(answer::refusal(*status, None)),
    };
    cluster.send_if_modified(|cluster| {
        let has_changed = put(cluster, &pod, life);
        forget_oldest_deleted(cluster);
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
    for pod in &pods {
        put(cluster, pod, pod.life());
    }
    forget_oldest_deleted(cluster);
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

fn forget_oldest_deleted(cluster: &mut Cluster) {
    let pods = cluster.pods.iter();
    let mut gone: Vec<(Instant, &String)> = pods
        .filter_map(|(uid, pod)| if let Life::Gone(at) = pod.life { Some((at, uid)) } else { None })
        .collect();
    gone.sort_unstable();
    let oldest = gone.iter().rev().skip(MAX_DELETED_PODS);
    let excess: Vec<String> = oldest.map(|(_, uid)| (*uid).clone()).collect();
    for uid in excess {
        cluster.pods.remove(&uid);
    }
}
