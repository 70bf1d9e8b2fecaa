//! The directories under which the executor may work, and the check of a path's text against them. They
//! are those of `--allow-under`, or for kubelet's requests its directory of pods.

use std::time::Duration;

use mountscope_model::{
    event::Text,
    table::path::{self, PathError},
};
use mountscope_sys::mount_api;
use mountscope_worker::Pool;
use rustix::io::Errno;

use super::{Failure, FailureKind};

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why nothing is allowed on a kernel that is too old for the executor.
pub const OLD_KERNEL: &str = "the executor needs Linux 5.12 or later, which has mount_setattr(2)";

#[derive(Default)]
pub struct Roots {
    /// The directories with their symlinks resolved, which is how the table spells its targets.
    pub real: Vec<Text>,
    /// The same directories, in the same order, as they were given on the command line.
    written: Vec<Text>,
    /// Whether directories were given, and the kernel lacks what the executor needs to work in them.
    pub is_kernel_too_old: bool,
    are_for_kubelet: bool,
}

impl Roots {
    pub async fn resolve(written: Vec<Text>, workers: &Pool) -> Self {
        if !written.is_empty() && *mount_api::TRIAL == Err(Errno::NOSYS) {
            return Self { is_kernel_too_old: true, ..Self::default() };
        }
        let mut real = Vec::new();
        for root in &written {
            let resolved = workers.follow(root.clone(), RESOLVE_TIMEOUT).await;
            real.push(resolved.unwrap_or_else(|error| {
                tracing::warn!(
                    "cannot resolve the symlinks in --allow-under {root}, \
                         so it is used as written: {error}"
                );
                root.clone()
            }));
        }
        Self { real, written, ..Self::default() }
    }

    /// The directory of pods under kubelet's root. Until kubelet has run, neither need exist.
    pub async fn of_pods(root: &Text, workers: &Pool) -> Self {
        if *mount_api::TRIAL == Err(Errno::NOSYS) {
            return Self { is_kernel_too_old: true, are_for_kubelet: true, ..Self::default() };
        }
        let written = path::join(root, [&b"pods"[..]]);
        let mut real = written.clone();
        for existing in path::ancestors(&written) {
            match workers.follow(Text::copy(existing), RESOLVE_TIMEOUT).await {
                Ok(found) => {
                    real = path::join(&found, path::components(&written[existing.len()..]))
                }
                Err(error) if error.errno() == Some(Errno::NOENT) => continue,
                Err(error) => tracing::warn!("cannot resolve the symlinks in {written}: {error}"),
            }
            break;
        }
        Self {
            real: vec![real],
            written: vec![written],
            is_kernel_too_old: false,
            are_for_kubelet: true,
        }
    }

    /// What these directories are called in a message.
    pub fn name(&self) -> String {
        match self.written.first().filter(|_| self.are_for_kubelet) {
            Some(pods) => format!("kubelet's directory {pods}"),
            None => "the directories given by --allow-under".to_owned(),
        }
    }

    /// Checks that `path` is under an allowed directory, by either of that directory's names.
    /// Returns it normalized, and with the directory's real name.
    pub fn confine(&self, path: &[u8]) -> Result<Text, Failure> {
        let outside = || {
            let why = if self.is_kernel_too_old {
                OLD_KERNEL
            } else if self.are_for_kubelet {
                &format!("it is not under {}, so check --kubelet-root", self.name())
            } else if self.real.is_empty() {
                "this socket only observes, as the daemon was started without --allow-under"
            } else {
                "it is not under a directory given by --allow-under"
            };
            Failure::new(FailureKind::Outside, format!("{} is refused: {why}", Text::copy(path)))
        };
        match path::normalize(path) {
            Ok(normal) => self.respell(&normal).ok_or_else(outside),
            Err(PathError::ParentStep(_))
                if self.respell(&without_parent_steps(path)).is_none() =>
            {
                Err(outside())
            }
            Err(error) => Err(Failure::malformed(error.to_string())),
        }
    }

    fn respell(&self, path: &[u8]) -> Option<Text> {
        let mut spellings =
            self.written.iter().zip(&self.real).chain(self.real.iter().zip(&self.real));
        spellings.find_map(|(spelling, real)| {
            Some(path::join(real, path::components(path::below(path, spelling)?)))
        })
    }
}

fn without_parent_steps(path: &[u8]) -> Text {
    let mut names = Vec::new();
    for name in path::components(path) {
        if name == b".." {
            names.pop();
        } else {
            names.push(name);
        }
    }
    path::join(b"/", names)
}

#[cfg(test)]
mod tests {
    use super::{FailureKind, Roots};

    #[test]
    fn only_paths_under_a_root_pass_by_either_of_its_names() {
        let roots = Roots {
            real: vec!["/run/v".into()],
            written: vec!["/var/run/v".into()],
            ..Roots::default()
        };
        let confine = |path: &str| roots.confine(path.as_bytes()).map_err(|failure| failure.kind);
        assert_eq!(confine("/var/run/v//a/"), Ok("/run/v/a".into()));
        assert_eq!(confine("/run/v"), Ok("/run/v".into()));
        assert_eq!(confine("/run/vv"), Err(FailureKind::Outside));
        assert_eq!(confine("/run/v/../x"), Err(FailureKind::Outside));
        assert_eq!(confine("/run/v/a/../b"), Err(FailureKind::Malformed));
    }
}
