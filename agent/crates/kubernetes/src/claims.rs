//! Reads the claims of this node's pods, and their PersistentVolumes, one at a time.
//!
//! kubelet's paths have only the volume's name, or a digest of its handle. Neither object can be selected
//! by node, so watching them would send the whole cluster's to every node. What we need of them does not
//! change while a pod uses them, so each is read when a pod that needs it arrives.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use kube::core::{Request, params::GetParams};
use mountscope_engine::workload::{Cluster, KnownVolume};
use mountscope_model::{backoff::Backoff, kubelet::MAX_NAME_LENGTH};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep, timeout_at},
};

use super::{
    connection::ApiClient,
    error::ApiServerError,
    feature::ApiFeature,
    objects::{PersistentVolume, PersistentVolumeClaim},
};

/// This keeps a node to at most 50 reads of each kind in a second.
const BETWEEN_READS: Duration = Duration::from_millis(20);
/// The pause before an object that is missing or unbound is read again.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));

/// The path of a collection in the API, and the name of an object in it.
type Address = (String, String);

pub async fn read_claims(api: &ApiClient, cluster: &Sender<Cluster>, feature: ApiFeature) {
    let needs = |volume: &KnownVolume| {
        let claim = volume.claim.as_ref().filter(|_| volume.name.is_none())?;
        let claims = format!("/api/v1/namespaces/{}/persistentvolumeclaims", claim.namespace);
        Some((claims, claim.name.clone()))
    };
    let learn = |volume: &mut KnownVolume, read: &PersistentVolumeClaim| {
        volume.name = Some(read.spec.volume_name.clone()).filter(|name| !name.is_empty());
        volume.claim.iter_mut().for_each(|claim| claim.uid = Some(read.metadata.uid.clone()));
    };
    keep_reading(api, cluster, feature, needs, learn).await;
}

pub async fn read_volumes(api: &ApiClient, cluster: &Sender<Cluster>, feature: ApiFeature) {
    let needs = |volume: &KnownVolume| {
        let name = volume.name.clone().filter(|_| volume.backing.is_none())?;
        Some(("/api/v1/persistentvolumes".to_owned(), name))
    };
    let learn = |volume: &mut KnownVolume, read: &PersistentVolume| {
        volume.backing = Some(read.spec.backing());
    };
    keep_reading(api, cluster, feature, needs, learn).await;
}

/// Reads each object that a volume `needs`, and lets every volume that needs it `learn` from it.
async fn keep_reading<Object: DeserializeOwned>(
    api: &ApiClient,
    cluster: &Sender<Cluster>,
    mut feature: ApiFeature,
    needs: impl Fn(&KnownVolume) -> Option<Address>,
    learn: impl Fn(&mut KnownVolume, &Object),
) {
    let mut changes = cluster.subscribe();
    // For each object that has been tried and is still needed: when to try again, and its backoff.
    let mut retries = HashMap::<Address, (Instant, Backoff)>::default();
    loop {
        let needed: BTreeSet<Address> = {
            let cluster = changes.borrow_and_update();
            let pods = cluster.pods.values().filter(|pod| !pod.is_gone());
            pods.flat_map(|pod| &pod.volumes).filter_map(&needs).collect()
        };
        retries.retain(|address, _| needed.contains(address));
        let due = |address: &Address| retries.get(address).map(|(due, _)| *due);
        let Some(address) = needed.into_iter().min_by_key(due) else {
            feature.withdraw_if_off();
            let _ = changes.changed().await;
            continue;
        };
        if let Some(due) = due(&address).filter(|due| *due > Instant::now()) {
            let _ = timeout_at(due, changes.changed()).await;
            continue;
        }

        let mut backoff = retries.get(&address).map_or(BACKOFF, |(_, backoff)| *backoff);
        retries.insert(address.clone(), (Instant::now() + backoff.next_delay(), backoff));
        match get::<Object>(api, &address).await {
            Ok(object) => {
                feature.turn_on();
                feature.reset_backoff();
                let needs_it = |volume: &KnownVolume| needs(volume).as_ref() == Some(&address);
                let Some(object) = object else { continue };
                cluster.send_modify(|cluster| {
                    let pods = cluster.pods.values_mut();
                    for pod in pods.filter(|pod| pod.volumes.iter().any(needs_it)) {
                        let volumes = Arc::make_mut(pod).volumes.iter_mut();
                        for volume in volumes.filter(|volume| needs_it(volume)) {
                            learn(volume, &object);
                        }
                    }
                });
            }
            Err(failure) => sleep(feature.report_failure(&failure)).await,
        }
    }
}

/// Gives `None` if there is no such object.
async fn get<Object: DeserializeOwned>(
    api: &ApiClient,
    (collection, name): &Address,
) -> Result<Option<Object>, ApiServerError> {
    // Whoever creates a pod can write anything as the name of a claim, and it becomes part of a URL.
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.:_".contains(&byte));
    if !is_plain || name.len() > MAX_NAME_LENGTH {
        return Ok(None);
    }
    let Ok(request) = Request::new(collection).get(name, &GetParams::default()) else {
        return Ok(None);
    };
    let (answer, ()) = tokio::join!(api.request(request), sleep(BETWEEN_READS));
    match answer {
        Err(failure) if matches!(failure.code(), Some(400 | 404)) => Ok(None),
        other => other.map(Some),
    }
}
