//! Builds the archive of an OCI image that holds one static program, without a container engine.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{architecture::Architecture, shell};

const INDEX: &str = "index.v1+json";
const MANIFEST: &str = "manifest.v1+json";

/// `programs` has a build of the program for each architecture. `command` is the image's entry point.
/// Its first word is the path that the program gets in the image, which must be directly in `/`.
pub fn build(
    programs: &[(Architecture, PathBuf)],
    command: &[&str],
    name: &str,
    to: &Path,
) -> Result<()> {
    let layout = tempfile::tempdir()?;
    let layout = layout.path();
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let manifests = programs
        .iter()
        .map(|(architecture, program)| store_variant(layout, *architecture, program, command))
        .collect::<Result<Vec<_>>>()?;
    let index = json!({"schemaVersion": 2, "mediaType": media_type(INDEX), "manifests": manifests});
    let mut index = store(layout, INDEX, index.to_string().as_bytes())?;
    index["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});
    fs::write(
        layout.join("index.json"),
        json!({"schemaVersion": 2, "manifests": [index]}).to_string(),
    )?;
    fs::write(layout.join("oci-layout"), json!({"imageLayoutVersion": "1.0.0"}).to_string())?;
    archive(layout, to)
}

/// Saves the image of one architecture, and gives the descriptor of its manifest.
fn store_variant(
    layout: &Path,
    architecture: Architecture,
    program: &Path,
    command: &[&str],
) -> Result<Value> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path().join("root");
    let layer = scratch.path().join("layer");
    fs::create_dir_all(&root)?;
    fs::copy(program, root.join(command[0].trim_start_matches('/')))?;
    archive(&root, &layer)?;
    let layer = store(layout, "layer.v1.tar", &fs::read(layer)?)?;
    let config = json!({
        "architecture": architecture.name(),
        "os": "linux",
        "config": {"Entrypoint": command, "Env": ["PATH=/:/usr/sbin:/usr/bin:/sbin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type(MANIFEST),
        "config": store(layout, "config.v1+json", config.to_string().as_bytes())?,
        "layers": [layer],
    });
    let mut manifest = store(layout, MANIFEST, manifest.to_string().as_bytes())?;
    manifest["platform"] = json!({"architecture": architecture.name(), "os": "linux"});
    Ok(manifest)
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

/// Saves a blob under its digest, and gives its descriptor.
fn store(layout: &Path, kind: &str, contents: &[u8]) -> Result<Value> {
    let unnamed = layout.join("blob");
    fs::write(&unnamed, contents)?;
    let digest = shell::sha256(&unnamed)?;
    fs::rename(unnamed, layout.join("blobs/sha256").join(&digest))?;
    Ok(
        json!({"mediaType": media_type(kind), "digest": format!("sha256:{digest}"), "size": contents.len()}),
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
