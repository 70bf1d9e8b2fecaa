//! Debian's kernels, cut down to what boots quickly under emulation.

use std::{
    collections::HashSet,
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

use super::{apt, image::Image};
use crate::shell;

/// The modules that mount the guest's root.
const BOOT_MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p", "overlay"];
/// The other modules that a guest can load. Those that they depend on are included too.
const MODULES: &[&str] = &[
    "btrfs",
    "ccm",
    "cifs",
    "cmac",
    "crc32c_generic",
    "ctr",
    "dm_mod",
    "ecb",
    "ext4",
    "fuse",
    "gcm",
    "ghash_generic",
    "ksmbd",
    "loop",
    "nf_tables",
    "nfsd",
    "nfsv3",
    "nfsv4",
    "nft_reject_ipv4",
    "nls_utf8",
    "seqiv",
    "sha512_generic",
    "squashfs",
    "xfs",
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

impl Kernel {
    /// Debian's generic flavour of the kernel. The smaller cloud flavour lacks 9p, over which the
    /// guest mounts the host's files.
    pub fn metapackage(self) -> &'static str {
        match self {
            Self::V6_1 => "linux-image-amd64",
            Self::V6_12 => "linux-image-6.12-amd64",
        }
    }

    pub fn install(self, image: &Image, scratch: &Path) -> Result<()> {
        let package = apt::resolve(self.metapackage())?;
        let release = package.trim_start_matches("linux-image-");
        apt::unpack(std::slice::from_ref(&package), scratch)?;
        if !scratch.join("lib").exists() {
            symlink("usr/lib", scratch.join("lib"))?;
        }

        let all = Modules { base: scratch, release };
        let kept = Modules { base: &image.layer().join("usr"), release };
        all.index()?;
        all.copy(&[BOOT_MODULES, MODULES].concat(), &kept)?;
        kept.index()?;
        fs::create_dir(image.boot_modules())?;
        for (position, module) in kept.files(BOOT_MODULES)?.iter().enumerate() {
            fs::copy(module, image.boot_modules().join(format!("{position:02}.ko")))?;
        }
        extract_elf(&scratch.join(format!("boot/vmlinuz-{release}")), &image.vmlinux())
    }
}

/// A tree of modules, at `base/lib/modules/release`.
struct Modules<'a> {
    base: &'a Path,
    release: &'a str,
}

impl Modules<'_> {
    fn directory(&self) -> PathBuf {
        self.base.join("lib/modules").join(self.release)
    }

    fn index(&self) -> Result<()> {
        shell::run(kmod("depmod")?.arg("--basedir").arg(self.base).arg(self.release))
    }

    /// The files of these modules, each after those that it needs.
    fn files(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = shell::output(
            kmod("modprobe")?
                .args(["--config=/dev/null", "--show-depends", "--all"])
                .args(["--set-version", self.release, "--dirname"])
                .arg(self.base)
                .args(names),
        )?;
        let mut seen = HashSet::new();
        Ok(plan
            .lines()
            .filter_map(|line| line.strip_prefix("insmod "))
            .map(|file| PathBuf::from(file.trim_end()))
            .filter(|file| seen.insert(file.clone()))
            .collect())
    }

    /// Copies these modules and those that they need. The copies are decompressed, because xz is
    /// slow under emulation.
    fn copy(&self, names: &[&str], to: &Self) -> Result<()> {
        fs::create_dir_all(to.directory())?;
        let lists = ["modules.order", "modules.builtin", "modules.builtin.modinfo"];
        for file in self.files(names)?.into_iter().chain(lists.map(|it| self.directory().join(it)))
        {
            let copy = to.directory().join(file.file_name().context("a module has no name")?);
            fs::copy(file, &copy)?;
            if copy.extension().is_some_and(|extension| extension == "xz") {
                shell::run(Command::new("xz").arg("--decompress").arg(copy))?;
            }
        }
        Ok(())
    }
}

fn kmod(program: &str) -> Result<Command> {
    Ok(Command::new(shell::find(program).with_context(|| format!("{program} is missing"))?))
}

/// Extracts the ELF kernel from a bzImage. QEMU can boot it directly, which saves the guest from
/// decompressing it at every boot.
fn extract_elf(bzimage: &Path, to: &Path) -> Result<()> {
    let bytes = fs::read(bzimage)?;
    let payload = payload(&bytes).context("the kernel is not a bzImage")?;
    let decompressor = match payload {
        [0xfd, b'7', b'z', ..] => "xz",
        [0x28, 0xb5, 0x2f, ..] => "zstd",
        _ => bail!("the kernel is compressed with neither xz nor zstd"),
    };
    let compressed = bzimage.with_file_name("payload");
    fs::write(&compressed, payload)?;
    shell::run(
        Command::new(decompressor)
            .arg("-dc")
            .stdin(File::open(compressed)?)
            .stdout(File::create(to)?),
    )
}

/// The compressed kernel inside a bzImage. The offsets are those of the x86 boot protocol.
fn payload(bzimage: &[u8]) -> Option<&[u8]> {
    const SETUP_SECTORS: usize = 0x1f1;
    const PAYLOAD_OFFSET: usize = 0x248;
    const PAYLOAD_LENGTH: usize = 0x24c;
    let word = |at: usize| Some(u32::from_le_bytes(*bzimage.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*bzimage.get(SETUP_SECTORS)?) + 1) * 512 + word(PAYLOAD_OFFSET)?;
    // The last word is the uncompressed size, which decompressors take for garbage.
    bzimage.get(start..start + word(PAYLOAD_LENGTH)?.checked_sub(4)?)
}
