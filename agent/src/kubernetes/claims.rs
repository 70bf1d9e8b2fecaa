//! Reads the claims of this node's pods, and their PersistentVolumes, one at a time.
//!
//! kubelet's paths have only the volume's name, or a digest of its handle. Neither object can be selected
//! by node, so watching them would send the whole cluster's to every node. What we need of them does not
//! change while a pod uses them, so each is read when a pod that needs it arrives.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use foldhash::HashMap;
use kube::core::{Request, params::GetParams};
use serde::de::DeserializeOwned;
use tokio::{
    sync::watch::Sender,
    time::{Instant, sleep, timeout_at},
};

use super::{
    connection::Connection,
    failure::{Failure, Part},
    objects::{PersistentVolume, PersistentVolumeClaim},
};
use crate::workload::{Cluster, KnownVolume, LONGEST_NAME};

/// This keeps a node to at most 50 reads of each kind in a second.
const BETWEEN_READS: Duration = Duration::from_millis(20);
/// The bounds of the pause before an object that is missing or unbound is read again.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(120)];

/// The path of a collection in the API, and the name of an object in it.
type Address = (String, String);

pub async fn read_claims(api: &Connection, cluster: &Sender<Cluster>, part: Part) {
    let needs = |volume: &KnownVolume| {
        let claim = volume.claim.as_ref().filter(|_| volume.name.is_none())?;
        let claims = format!("/api/v1/namespaces/{}/persistentvolumeclaims", claim.namespace);
        Some((claims, claim.name.clone()))
    };
    let learn = |volume: &mut KnownVolume, read: &PersistentVolumeClaim| {
        volume.name = Some(read.spec.volume_name.clone()).filter(|name| !name.is_empty());
        volume.claim.iter_mut().for_each(|claim| claim.uid = Some(read.metadata.uid.clone()));
    };
    keep_reading(api, cluster, part, needs, learn).await;
}

pub async fn read_volumes(api: &Connection, cluster: &Sender<Cluster>, part: Part) {
    let needs = |volume: &KnownVolume| {
        let name = volume.name.clone().filter(|_| volume.backing.is_none())?;
        Some(("/api/v1/persistentvolumes".to_owned(), name))
    };
    let learn = |volume: &mut KnownVolume, read: &PersistentVolume| {
        volume.backing = Some(read.spec.backing());
    };
    keep_reading(api, cluster, part, needs, learn).await;
}

/// Reads each object that a volume `needs`, and lets every volume that needs it `learn` from it.
async fn keep_reading<Object: DeserializeOwned>(
    api: &Connection,
    cluster: &Sender<Cluster>,
    mut part: Part,
    needs: impl Fn(&KnownVolume) -> Option<Address>,
    learn: impl Fn(&mut KnownVolume, &Object),
) {
    let mut changes = cluster.subscribe();
    // For each object that has been tried and is still needed: when to try again, and the latest pause.
    let mut retries = HashMap::<Address, (Instant, Duration)>::default();
    loop {
        let needed: BTreeSet<Address> = {
            let cluster = changes.borrow_and_update();
            let pods = cluster.pods.values().filter(|pod| !pod.is_gone());
            pods.flat_map(|pod| &pod.volumes).filter_map(&needs).collect()
        };
        retries.retain(|address, _| needed.contains(address));
        let due = |address: &Address| retries.get(address).map(|(due, _)| *due);
        let Some(address) = needed.into_iter().min_by_key(due) else {
            part.is_idle();
            let _ = changes.changed().await;
            continue;
        };
        if let Some(due) = due(&address).filter(|due| *due > Instant::now()) {
            let _ = timeout_at(due, changes.changed()).await;
            continue;
        }

        let pause = retries.get(&address).map_or(PAUSES[0], |(_, pause)| PAUSES[1].min(*pause * 2));
        retries.insert(address.clone(), (Instant::now() + pause, pause));
        match get::<Object>(api, &address).await {
            Ok(object) => {
                part.works();
                part.reset_backoff();
                let is_served = |volume: &KnownVolume| needs(volume).as_ref() == Some(&address);
                let Some(object) = object else { continue };
                cluster.send_modify(|cluster| {
                    for pod in
                        cluster.pods.values_mut().filter(|it| it.volumes.iter().any(is_served))
                    {
                        let volumes = Arc::make_mut(pod).volumes.iter_mut();
                        volumes.filter(|it| is_served(it)).for_each(|it| learn(it, &object));
                    }
                });
            }
            Err(failure) => sleep(part.has_failed(&failure)).await,
        }
    }
}

/// Gives `None` if there is no such object.
async fn get<Object: DeserializeOwned>(
    api: &Connection,
    (collection, name): &Address,
) -> Result<Option<Object>, Failure> {
    // Whoever creates a pod can write anything as the name of a claim, and it becomes part of a URL.
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-.:_".contains(&byte));
    if !is_plain || name.len() > LONGEST_NAME {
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
