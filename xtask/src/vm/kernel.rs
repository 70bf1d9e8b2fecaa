//! Debian's kernels, cut down to what boots quickly under emulation.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

use super::{apt::Archive, image::Image};
use crate::{architecture::Architecture, shell};

/// The modules that mount the guest's root.
const BOOT_MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p", "overlay"];
/// The other modules that a guest can load, if its kernel has them. Those that they depend on are
/// included too.
const MODULES: &[&str] = &[
    "aes_generic",
    "autofs4",
    "btrfs",
    "ccm",
    "ceph",
    "cifs",
    "cmac",
    "configfs",
    "crc32c_generic",
    "ctr",
    "dm_crypt",
    "dm_mirror",
    "dm_mod",
    "dm_multipath",
    "dm_round_robin",
    "dm_thin_pool",
    "ecb",
    "ext4",
    "fuse",
    "gcm",
    "ghash_generic",
    "iscsi_target_mod",
    "iscsi_tcp",
    "ksmbd",
    "loop",
    "nf_tables",
    "nfsd",
    "nfsv3",
    "nfsv4",
    "nft_reject_ipv4",
    "nls_utf8",
    "nvme_tcp",
    "nvmet_tcp",
    "raid1",
    "rbd",
    "sd_mod",
    "seqiv",
    "sha512_generic",
    "squashfs",
    "target_core_file",
    "tcm_loop",
    "xfs",
];

#[derive(Clone, Copy)]
pub struct Kernel {
    /// What the kernel is called on the command line.
    pub name: &'static str,
    version: &'static str,
    pub architecture: Architecture,
    /// The suite of Debian that has it, unless that is this machine's own.
    suite: Option<&'static str>,
}

pub const KERNELS: &[Kernel] = &[
    Kernel::new("5.10", "5.10", Architecture::Amd64, Some("bullseye")),
    Kernel::new("6.1", "6.1", Architecture::Amd64, None),
    Kernel::new("6.12", "6.12", Architecture::Amd64, None),
    Kernel::new("6.18", "6.18", Architecture::Amd64, Some("trixie-backports")),
    Kernel::new("7.3", "7.3", Architecture::Amd64, Some("trixie-backports")),
    Kernel::new("6.1-arm64", "6.1", Architecture::Arm64, Some("bookworm")),
    Kernel::new("6.12-arm64", "6.12", Architecture::Arm64, Some("trixie")),
];

impl clap::ValueEnum for Kernel {
    fn value_variants<'a>() -> &'a [Self] {
        KERNELS
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.name.into())
    }
}

impl Kernel {
    const fn new(
        name: &'static str,
        version: &'static str,
        architecture: Architecture,
        suite: Option<&'static str>,
    ) -> Self {
        Self { name, version, architecture, suite }
    }

    /// The major and the minor number of its version.
    pub fn version(&self) -> Vec<u32> {
        numbers(self.version)
    }

    /// The newest release of this version, in Debian's generic flavour. The smaller cloud flavour lacks
    /// 9p, over which the guest mounts the host's files.
    fn newest_release<'a>(&self, packages: &'a [String]) -> Option<&'a str> {
        let is_generic = |release: &&str| {
            let flavourless = release.strip_suffix(self.architecture.name());
            release.starts_with(&format!("{}.", self.version))
                && flavourless.is_some_and(|rest| {
                    rest.trim_end_matches('-').ends_with(|last: char| last.is_ascii_digit())
                })
        };
        let releases = packages.iter().filter_map(|name| name.strip_prefix("linux-image-"));
        releases.filter(is_generic).max_by_key(|release| numbers(release))
    }

    pub fn install(self, image: &Image, scratch: &Path) -> Result<()> {
        let archive = match self.suite {
            Some(suite) => Archive::suite(suite, self.architecture.name(), scratch)?,
            None => Archive::of_this_machine(),
        };
        let known = archive.names_beginning("linux-")?;
        let release =
            self.newest_release(&known).with_context(|| format!("apt has no {}", self.name))?;
        // Newer kernels come in several packages.
        let parts =
            ["image", "base", "binary", "modules"].map(|part| format!("linux-{part}-{release}"));
        let packages: Vec<String> =
            parts.into_iter().filter(|package| known.contains(package)).collect();
        let scratch = &scratch.join("kernel");
        archive.unpack(&packages, scratch)?;

        let all = Modules { base: scratch, release };
        let kept = Modules { base: &image.layer().join("usr"), release };
        all.index()?;
        let present = MODULES.iter().filter(|name| all.has(name));
        all.copy(&BOOT_MODULES.iter().chain(present).copied().collect::<Vec<_>>(), &kept)?;
        kept.index()?;
        fs::create_dir(image.boot_modules())?;
        for (position, module) in kept.files(BOOT_MODULES)?.iter().enumerate() {
            fs::copy(module, image.boot_modules().join(format!("{position:02}.ko")))?;
        }
        let places =
            [scratch.join(format!("boot/vmlinuz-{release}")), all.directory().join("vmlinuz")];
        let kernel =
            places.iter().find(|place| place.is_file()).context("the packages hold no kernel")?;
        match self.architecture {
            Architecture::Amd64 => extract_elf(kernel, &image.vmlinux()),
            Architecture::Arm64 => Ok(fs::copy(kernel, image.vmlinux()).map(drop)?),
        }
    }
}

/// The numbers in a version, by which versions are put in order.
fn numbers(version: &str) -> Vec<u32> {
    version.split(|character: char| !character.is_ascii_digit()).flat_map(str::parse).collect()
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

    fn has(&self, name: &str) -> bool {
        self.plan(&[name])
            .is_ok_and(|mut modprobe| modprobe.output().is_ok_and(|output| output.status.success()))
    }

    /// A command that prints how these modules would be loaded.
    fn plan(&self, names: &[&str]) -> Result<Command> {
        let mut modprobe = kmod("modprobe")?;
        modprobe
            .args(["--config=/dev/null", "--show-depends", "--all"])
            .args(["--set-version", self.release, "--dirname"])
            .arg(self.base)
            .args(names);
        Ok(modprobe)
    }

    /// The files of these modules, each after those that it needs.
    fn files(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let plan = shell::output(&mut self.plan(names)?)?;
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
        for file in
            self.files(names)?.into_iter().chain(lists.map(|list| self.directory().join(list)))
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
