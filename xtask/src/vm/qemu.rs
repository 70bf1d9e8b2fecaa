//! Boots a guest in QEMU, and passes on the output and the exit code of its job.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result};

use super::image::Image;
use crate::architecture::Architecture;

/// The last three arguments are there only to make the guest faster.
const KERNEL_ARGUMENTS: &str =
    "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0";
/// Our exit code if the guest ends without giving its job's.
const GUEST_FAILED: u8 = 125;
/// The exit code of timeout(1) when the time has run out.
const TIMED_OUT: i32 = 124;
const CONSOLE_LINES: usize = 40;
const DEFAULT_MEMORY_MIB: u32 = 1024;

/// The emulator of an architecture, and its Debian package.
pub fn program(architecture: Architecture) -> (&'static str, &'static str) {
    match architecture {
        Architecture::Amd64 => ("qemu-system-x86_64", "qemu-system-x86"),
        Architecture::Arm64 => ("qemu-system-aarch64", "qemu-system-arm"),
    }
}

/// Where the job's stdout and stderr go.
pub type Outputs<'a> = [&'a mut (dyn Write + Send); 2];

#[derive(Clone, clap::Args)]
pub struct Machine {
    /// How many CPUs the guest has
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    cpus: u8,
    /// How much memory the guest has
    #[arg(long, value_name = "MIB", default_value_t = DEFAULT_MEMORY_MIB)]
    memory: u32,
    /// Stop the guest after this long, and exit with 125
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    timeout: u32,
    /// Use KVM instead of software emulation
    #[arg(long)]
    kvm: bool,
    /// Advance the guest's clock by one nanosecond for each instruction, so that its CPU times count those
    #[arg(long, conflicts_with_all = ["kvm", "cpus"])]
    count_instructions: bool,
}

impl Machine {
    pub fn emulated(cpus: u8, timeout_seconds: u32) -> Self {
        Self {
            cpus,
            memory: DEFAULT_MEMORY_MIB,
            timeout: timeout_seconds,
            kvm: false,
            count_instructions: false,
        }
    }

    /// Boots the guest, and returns the exit code of its job.
    pub fn run(
        &self,
        image: &Image,
        initramfs: &Path,
        scratch: &Path,
        [to_stdout, to_stderr]: Outputs<'_>,
    ) -> Result<u8> {
        let console = scratch.join("console");
        let status = scratch.join("status");
        let mut qemu = self.command(image, initramfs);
        // These become the guest's serial ports ttyS0 to ttyS3, in this order.
        let ports = [&console, Path::new("/dev/stdout"), Path::new("/dev/stderr"), &status];
        for (number, port) in ports.iter().enumerate() {
            qemu.arg("-chardev").arg(format!("file,id=port{number},path={}", port.display()));
            match image.architecture {
                Architecture::Amd64 => qemu.args(["-serial", &format!("chardev:port{number}")]),
                Architecture::Arm64 => {
                    qemu.args(["-device", &format!("pci-serial,chardev=port{number}")])
                }
            };
        }
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut qemu = qemu.spawn().context("cannot start QEMU")?;
        let (stdout, stderr) = qemu
            .stdout
            .take()
            .zip(qemu.stderr.take())
            .context("QEMU has no pipes for its output")?;
        thread::scope(|scope| {
            scope.spawn(|| copy_lines(stdout, to_stdout));
            scope.spawn(|| copy_lines(stderr, &mut *to_stderr));
        });
        let ended = qemu.wait()?;

        let status = fs::read_to_string(status).unwrap_or_default();
        if let Some(Ok(code)) = status.lines().next().map(str::parse::<u8>) {
            return Ok(code);
        }
        if ended.code() == Some(TIMED_OUT) {
            writeln!(to_stderr, "\nthe guest was still running after {} s", self.timeout)?;
        } else {
            writeln!(to_stderr, "\nthe guest died (QEMU: {ended})")?;
        }
        print_tail(&console, to_stderr)?;
        Ok(GUEST_FAILED)
    }

    fn command(&self, image: &Image, initramfs: &Path) -> Command {
        let (board, emulated) = match image.architecture {
            // A clock that counts instructions has no jitter, so the kernel needs other random numbers.
            Architecture::Amd64 if self.count_instructions => ("pc", "qemu64,+rdrand"),
            Architecture::Amd64 => ("pc", "qemu64"),
            Architecture::Arm64 => ("virt", "cortex-a72"),
        };
        let (accelerator, cpu) = if self.kvm { ("kvm", "host") } else { ("tcg", emulated) };
        // setpriv sets a parent-death signal, so that the guest does not outlive us if we are killed.
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig=TERM", "timeout", "--foreground", "--kill-after=10"])
            .args([&self.timeout.to_string(), program(image.architecture).0])
            .args(["-nodefaults", "-no-reboot", "-nic", "none", "-display", "none"])
            .args(["-machine", board, "-accel", accelerator, "-cpu", cpu])
            .args(if self.count_instructions { &["-icount", "shift=0"][..] } else { &[] })
            .args(["-smp", &self.cpus.to_string(), "-m", &self.memory.to_string()])
            .args(["-append", KERNEL_ARGUMENTS, "-kernel"])
            .arg(image.vmlinux())
            .arg("-initrd")
            .arg(initramfs)
            .args(read_only_share("host", Path::new("/")))
            .args(read_only_share("layer", &image.layer()));
        command
    }
}

fn read_only_share(tag: &str, directory: &Path) -> [String; 2] {
    let path = directory.to_string_lossy().replace(',', ",,");
    let options = "security_model=none,readonly=on,multidevs=remap";
    ["-virtfs".to_owned(), format!("local,mount_tag={tag},path={path},{options}")]
}

/// Copies whole lines. A serial port delivers one byte at a time, so stdout and stderr would
/// otherwise be jumbled when both go to the same terminal or file.
fn copy_lines(from: impl Read, mut to: impl Write) -> io::Result<()> {
    let mut from = BufReader::new(from);
    let mut line = Vec::new();
    while from.read_until(b'\n', &mut line)? > 0 {
        to.write_all(&line)?;
        line.clear();
    }
    to.flush()
}

fn print_tail(console: &Path, to: &mut dyn Write) -> io::Result<()> {
    let console = fs::read(console).unwrap_or_default();
    let console = String::from_utf8_lossy(&console);
    for line in console.lines().skip(console.lines().count().saturating_sub(CONSOLE_LINES)) {
        writeln!(to, "console: {line}")?;
    }
    Ok(())
}
