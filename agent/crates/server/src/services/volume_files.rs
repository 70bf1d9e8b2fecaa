//! Has a worker read the `vol_data.json` of each CSI volume that is mounted, for its driver and its name.

use std::time::Duration;

use mountscope_engine::Handle;
use mountscope_model::event::Text;
use mountscope_worker::{Pool, protocol::ReadVolumeFiles};
use tokio::time::sleep;

const TIMEOUT: Duration = Duration::from_secs(5);
/// Pods start in bursts, and this pause lets one job cover several.
const BETWEEN_JOBS: Duration = Duration::from_millis(50);
const AFTER_A_FAILURE: Duration = Duration::from_secs(10);

pub async fn keep_reading(engine: Handle, workers: Pool) {
    engine.volumes().ask_for_files();
    loop {
        let mut unread = engine.names().unread_volume_files().await;
        // kubelet's root is on a disk. A file on a remote filesystem could hang and hold up the rest.
        engine.last_table(|table| {
            unread.retain(|(_, path)| {
                let disk = table.containing(path.as_bytes()).map(|entry| &entry.mount);
                disk.is_some_and(|disk| {
                    !disk.is_remote() && table.remote_above(disk).next().is_none()
                })
            });
        });
        let (keys, paths): (Vec<_>, Vec<Text>) =
            unread.into_iter().map(|(key, path)| (key, Text::from(path))).unzip();
        let files = loop {
            if paths.is_empty() {
                break Vec::new();
            }
            // `run` waits until a killed worker has gone, so a stalled disk holds only one.
            match workers.run(ReadVolumeFiles(paths.clone()), sleep(TIMEOUT)).await {
                Ok(files) => break files,
                Err(_) => sleep(AFTER_A_FAILURE).await,
            }
        };
        let found = keys.into_iter().zip(files).filter_map(|(key, file)| Some((key, file?)));
        engine.volumes().learn_files(found.collect());
        sleep(BETWEEN_JOBS).await;
    }
}
