//! Has a worker read the `vol_data.json` of each CSI volume that is mounted, for its driver and its name.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    engine::Handle,
    event::Text,
    worker::{Pool, protocol::ReadVolumeFiles},
};

const PATIENCE: Duration = Duration::from_secs(5);
/// Pods start in bursts, and this pause lets one job cover several.
const BETWEEN_JOBS: Duration = Duration::from_millis(50);
const AFTER_A_FAILURE: Duration = Duration::from_secs(10);

pub async fn keep_reading(engine: Handle, workers: Pool) {
    engine.ask_for_volume_files();
    loop {
        let mut unread = engine.unread_volume_files().await;
        // kubelet's root is on a disk. A file on a filesystem with a server could hang and hold up the rest.
        engine.last_table(|table| {
            unread.retain(|(_, path)| {
                let disk = table.containing(path.as_bytes()).map(|entry| &entry.mount);
                disk.is_some_and(|it| !it.is_served() && table.served_above(it).next().is_none())
            });
        });
        let (keys, paths): (Vec<_>, Vec<Text>) =
            unread.into_iter().map(|(key, path)| (key, Text::from(path))).unzip();
        let files = loop {
            if paths.is_empty() {
                break Vec::new();
            }
            // `run` waits until a killed worker has gone, so a stalled disk holds only one.
            match workers.run(ReadVolumeFiles(paths.clone()), sleep(PATIENCE)).await {
                Ok(files) => break files,
                Err(_) => sleep(AFTER_A_FAILURE).await,
            }
        };
        let found = keys.into_iter().zip(files).filter_map(|(key, file)| Some((key, file?)));
        engine.learn_volume_files(found.collect());
        sleep(BETWEEN_JOBS).await;
    }
}
