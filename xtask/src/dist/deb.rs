//! The Debian package: the binary, its unit, man pages and completions.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::Command,
};

use anyhow::Result;

use super::VERSION;
use crate::{architecture::Architecture, shell};

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "usr/share/bash-completion/completions/mountscope"),
    ("fish", "usr/share/fish/vendor_completions.d/mountscope.fish"),
    ("zsh", "usr/share/zsh/vendor-completions/_mountscope"),
];
const DEFAULTS: &str = "\
# Each flag of `mountscope run` can also be set here, as an environment variable.
#MOUNTSCOPE_METRICS=127.0.0.1:9470
#MOUNTSCOPE_ALLOW_UNDER=/srv/volumes
";

/// `runnable` is a build for this machine, which prints the man pages and the completions.
pub fn build(architecture: Architecture, binary: &Path, runnable: &Path, to: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let tree = scratch.path().join("tree");
    let put = |name: &str, contents: &[u8]| {
        let file = tree.join(name);
        fs::create_dir_all(file.parent().unwrap_or(&tree))?;
        fs::write(file, contents)
    };
    let control = format!(
        "Package: mountscope\nVersion: {VERSION}\nArchitecture: {}\n\
         Maintainer: The mountscope authors\nSection: admin\nPriority: optional\n\
         Description: eBPF-assisted mount observability daemon\n \
         Says what is mounted, who mounts it, how long that takes, and why a mount is stuck.\n",
        architecture.name()
    );
    put("DEBIAN/control", control.as_bytes())?;
    put("DEBIAN/conffiles", b"/etc/default/mountscope\n")?;
    put("etc/default/mountscope", DEFAULTS.as_bytes())?;
    put("usr/bin/mountscope", &fs::read(binary)?)?;
    fs::set_permissions(tree.join("usr/bin/mountscope"), Permissions::from_mode(0o755))?;
    put(
        "usr/lib/systemd/system/mountscope.service",
        &fs::read("deploy/systemd/mountscope.service")?,
    )?;
    put(
        "usr/share/doc/mountscope/copyright",
        &[
            fs::read("LICENSE-MIT")?,
            b"\nor, at your choice:\n\n".to_vec(),
            fs::read("LICENSE-APACHE")?,
        ]
        .concat(),
    )?;
    for (shell_name, file) in COMPLETIONS {
        put(
            file,
            shell::output(Command::new(runnable).args(["completions", shell_name]))?.as_bytes(),
        )?;
    }
    let manuals = tree.join("usr/share/man/man1");
    fs::create_dir_all(&manuals)?;
    shell::run(Command::new(runnable).arg("man").arg(&manuals))?;
    shell::run(Command::new("gzip").arg("-9nr").arg(&manuals))?;
    shell::output(
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "-Zgzip", "--build"])
            .args([&tree, to]),
    )
    .map(drop)
}
