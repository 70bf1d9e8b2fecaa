//! Writes the file that `doctor --bundle` makes. All of it has passed through the masking of secrets.

use std::{os::unix::ffi::OsStrExt, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use mountscope_model::{
    answers,
    event::Text,
    requests::{Encoding, Selection},
};
use mountscope_sys::{private_file, procfs::Procfs};
use mountscope_worker::{
    Pool, WorkerError,
    protocol::{WriteFile, Written},
};
use tokio::{task::spawn_blocking, time::timeout};

use crate::cli::backend::Backend;

/// The file may be meant for the very filesystem that hangs, so it gets `--timeout` too, but no less than this.
const MIN_WRITE_TIME: Duration = Duration::from_secs(2);

pub async fn write(
    file: &Path,
    backend: &Backend,
    report: Bytes,
    text: String,
    time_limit: Duration,
) -> Result<()> {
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
    save(file, archive, time_limit.max(MIN_WRITE_TIME))
        .await
        .with_context(|| format!("cannot write {}", file.display()))
}

async fn save(file: &Path, contents: Vec<u8>, time_limit: Duration) -> Result<()> {
    let path = std::path::absolute(file)?;
    // What these lead to depends on the process that opens them.
    if !["/dev", "/proc"].iter().any(|directory| path.starts_with(directory)) {
        let job =
            WriteFile { path: Text::copy(path.as_os_str().as_bytes()), contents: contents.clone() };
        match Pool::new(Procfs::open()?).run_for(job, time_limit).await {
            Ok(Written::Done) => return Ok(()),
            Ok(Written::IsDescriptor) => {}
            Ok(Written::Failed(reason)) => bail!(reason),
            Err(WorkerError::Stopped) => bail!("its filesystem hangs"),
            Err(error) => return Err(error.into()),
        }
    }
    let written = spawn_blocking(move || private_file::write(&path, &contents));
    Ok(timeout(time_limit, written).await.map_err(|_| anyhow!("nothing reads it"))???)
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
