//! Writes the file that `doctor --bundle` makes. All of it has passed through the masking of secrets.

use std::{path::Path, thread, time::Duration};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use mountscope_model::{
    answers,
    requests::{Encoding, Selection},
};
use mountscope_sys::procfs::Procfs;
use tokio::{sync::oneshot, time::timeout};

use super::private_file;
use crate::cli::backend::Backend;

/// The file may be meant for the very filesystem that hangs.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn write(file: &Path, backend: &Backend, report: Bytes, text: String) -> Result<()> {
    let (status, mounts, events): (Bytes, Bytes, Bytes) = match backend {
        Backend::Daemon(client) => (
            client.get("/v1/status").await?,
            client.get("/v1/mounts?format=mountinfo").await?,
            client.get("/v1/history").await?,
        ),
        Backend::Local(services) => {
            let (entries, position) = services.mounts(&Selection::All).await;
            let status = answers::json(&services.status().await);
            (status.into(), Encoding::Mountinfo.encode(&entries, position).into(), Bytes::new())
        }
    };
    let archive = pack(&[
        ("findings.txt", text.as_bytes()),
        ("findings.json", &report),
        ("status.json", &status),
        ("mountinfo", &mounts),
        ("events.jsonl", &events),
        ("kernel.txt", &Procfs::open()?.read("version")?),
    ])?;
    let (sender, written) = oneshot::channel();
    let path = file.to_owned();
    thread::Builder::new().spawn(move || {
        let _ = sender.send(private_file::write(&path, &archive));
    })?;
    let written =
        timeout(WRITE_TIMEOUT, written).await.map_err(|_| anyhow!("its filesystem hangs"));
    written
        .and_then(|result| Ok(result??))
        .with_context(|| format!("cannot write {}", file.display()))
}

fn pack(files: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        archive.append_data(&mut header, format!("mountscope-bundle/{name}"), *bytes)?;
    }
    Ok(archive.into_inner()?.finish()?)
}
