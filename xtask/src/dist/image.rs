//! Builds the archive of an OCI image that holds one static program, without a container engine.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::architecture;
use crate::shell;

/// `command` is the image's entry point. Its first word is the path that `program` gets in the
/// image, which must be directly in `/`.
pub fn build(program: &Path, command: &[&str], name: &str, to: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let (root, layout) = (scratch.path().join("root"), scratch.path().join("layout"));
    fs::create_dir_all(&root)?;
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    fs::copy(program, root.join(command[0].trim_start_matches('/')))?;
    let layer = scratch.path().join("layer");
    archive(&root, &layer)?;

    let store = |kind: &str, contents: &[u8]| {
        store(&layout, &format!("application/vnd.oci.image.{kind}"), contents)
    };
    let layer = store("layer.v1.tar", &fs::read(layer)?)?;
    let config = json!({
        "architecture": architecture()?,
        "os": "linux",
        "config": {"Entrypoint": command, "Env": ["PATH=/:/usr/sbin:/usr/bin:/sbin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": store("config.v1+json", config.to_string().as_bytes())?,
        "layers": [layer],
    });
    let mut manifest = store("manifest.v1+json", manifest.to_string().as_bytes())?;
    manifest["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    fs::write(
        layout.join("index.json"),
        json!({"schemaVersion": 2, "manifests": [manifest]}).to_string(),
    )?;
    fs::write(layout.join("oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    archive(&layout, to)
}

/// Saves a blob under its digest, and gives its descriptor.
fn store(layout: &Path, media_type: &str, contents: &[u8]) -> Result<Value> {
    let unnamed = layout.join("blob");
    fs::write(&unnamed, contents)?;
    let sum = shell::output(Command::new("sha256sum").arg(&unnamed))?;
    let digest = sum.split(' ').next().context("sha256sum printed nothing")?;
    fs::rename(unnamed, layout.join("blobs/sha256").join(digest))?;
    Ok(
        json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": contents.len()}),
    )
}

/// Makes a reproducible tar archive: the same files always give the same bytes.
fn archive(directory: &Path, to: &Path) -> Result<()> {
    let mut names: Vec<_> =
        directory.read_dir()?.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.sort();
    shell::run(
        Command::new("tar")
            .args(["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "-cf"])
            .arg(to)
            .arg("-C")
            .arg(directory)
            .args(names),
    )
}
