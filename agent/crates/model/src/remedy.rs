//! The steps that fix a fault. Each is a value, from which its words and its command are made.
//!
//! A command must work as it is printed, with util-linux and with BusyBox, and must not hang on the mount
//! that it is about. The words name no path, so that they can be shown to the owner of a pod.

use crate::{
    answers::RemedyStep,
    event::Text,
    table::{Dev, Mount, Table, path},
};

/// How many paths a printed command has at most.
const MAX_PATHS: usize = 8;
const USUAL_FUSECTL: &str = "/sys/fs/fuse/connections";

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Remedy {
    /// Something that a person has to see to.
    Advice(String),
    /// The same, with a command that does it or helps with it.
    Command {
        advice: String,
        command: String,
    },
    /// Ends the connection of a FUSE filesystem. `fusectl` is where that is mounted, if it is.
    AbortConnection {
        dev: Dev,
        fusectl: Option<Text>,
    },
    /// Unmounts these paths of the home namespace.
    Unmount(Unmounts),
    /// Unmounts paths whose filesystem is dead, although programs still have files open there.
    Detach(Unmounts),
    RestartContainers,
    DeletePods,
}

/// What has to go if some mounts of the home namespace are to be unmounted.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Unmounts {
    /// A path is repeated for each further mount of the same filesystem that is stacked on it.
    pub targets: Vec<Text>,
    /// The mounts of other filesystems inside those.
    pub inside: Vec<Text>,
}

impl Unmounts {
    pub fn of(targets: &[Text], table: &Table) -> Self {
        let mut unmounts = Self::default();
        // One more than a command has, so that its words say that there are more.
        for top in targets.iter().filter_map(|target| table.visible_at(target)).take(MAX_PATHS + 1)
        {
            let is_same =
                |below: &&Mount| below.target == top.mount.target && below.dev == top.mount.dev;
            let stack = std::iter::successors(Some(&*top.mount), |mount| {
                table.parent_of(mount).filter(is_same)
            });
            unmounts.targets.extend(stack.take(MAX_PATHS + 1).map(|mount| mount.target.clone()));
            let mut parents = vec![top.mount.id];
            while let Some(parent) = parents.pop().filter(|_| unmounts.inside.len() <= MAX_PATHS) {
                for child in
                    table.children_of(parent).filter_map(|uid| table.get(uid)).take(MAX_PATHS + 1)
                {
                    if child.id != parent && !targets.contains(&child.target) {
                        unmounts.inside.push(child.target.clone());
                        parents.push(child.id);
                    }
                }
            }
        }
        unmounts
    }
}

impl Remedy {
    pub fn advice(text: impl ToString) -> Self {
        Self::Advice(text.to_string())
    }

    pub fn command(advice: impl ToString, command: impl ToString) -> Self {
        Self::Command { advice: advice.to_string(), command: command.to_string() }
    }

    pub fn to_step(&self) -> RemedyStep {
        let step =
            |advice: &str, command| RemedyStep { advice: advice.to_owned(), command, loses: None };
        match self {
            Self::Advice(advice) => step(advice, None),
            Self::Command { advice, command } => step(advice, Some(command.clone())),
            Self::AbortConnection { dev, fusectl } => {
                let loses = "whatever its server has not stored yet";
                let advice = format!(
                    "if it is stuck for good, and you can lose {loses}, restart that server or abort its \
                     connection, which frees every process that waits"
                );
                let command = abort_command(*dev, fusectl.as_ref());
                RemedyStep { advice, command: Some(command), loses: Some(loses.to_owned()) }
            }
            Self::Unmount(unmounts) => unmount_step("-c", unmounts, &unmounts.inside),
            // A lazy unmount takes the mounts inside along, whose paths may no longer work.
            Self::Detach(unmounts) => unmount_step("-c -l", unmounts, &[]),
            Self::RestartContainers => step("restart these containers", None),
            Self::DeletePods => {
                step("delete the pods that use it, so that it is mounted afresh", None)
            }
        }
    }
}

/// The steps in one sentence, with their commands.
pub fn in_a_sentence(remedies: &[Remedy]) -> String {
    let clause = |remedy: &Remedy| match remedy.to_step() {
        RemedyStep { advice, command: Some(command), .. } => format!("{advice}: `{command}`"),
        RemedyStep { advice, .. } => advice,
    };
    remedies.iter().map(clause).collect::<Vec<_>>().join("; ")
}

/// The steps in one sentence, without the commands, which may name another tenant's paths.
pub fn without_commands(remedies: &[Remedy]) -> String {
    remedies.iter().map(|remedy| remedy.to_step().advice).collect::<Vec<_>>().join("; ")
}

fn abort_command(dev: Dev, fusectl: Option<&Text>) -> String {
    let directory = fusectl.cloned().unwrap_or_else(|| USUAL_FUSECTL.into());
    let connection = (dev.major << 20 | dev.minor).to_string();
    let file = path::join(&directory, [connection.as_bytes(), b"abort"]).for_shell();
    match fusectl {
        Some(_) => format!("echo 1 > {file}"),
        None => format!("mount -t fusectl fusectl {USUAL_FUSECTL}; echo 1 > {file}"),
    }
}

/// With `-c`, umount does not look at the path first, which could hang.
fn unmount_step(flags: &str, unmounts: &Unmounts, further: &[Text]) -> RemedyStep {
    let mut targets = [&unmounts.targets, further].concat();
    // A mount must go before the one that it lies in.
    targets.sort_by(|first, second| second.cmp(first));
    let words: Vec<String> = targets.iter().take(MAX_PATHS).map(Text::for_shell).collect();
    let advice = match targets.len() {
        1 => "unmount it",
        ..=MAX_PATHS => "unmount each of its paths",
        _ => "unmount each of its paths, of which these are the first",
    };
    let command = format!("umount {flags} {}", words.join(" "));
    let loses = (!unmounts.inside.is_empty())
        .then_some("the other mounts inside it, with the data of any that is in memory");
    let advice =
        loses.map_or(advice.to_owned(), |loses| format!("if you can lose {loses}, {advice}"));
    RemedyStep { advice, command: Some(command), loses: loses.map(str::to_owned) }
}

#[cfg(test)]
mod tests {
    use super::{Dev, Remedy, Unmounts, in_a_sentence, without_commands};

    #[test]
    fn a_command_quotes_its_paths_and_the_words_for_a_tenant_have_none() {
        let remedies = [
            Remedy::Detach(Unmounts {
                targets: vec!["/a b".into(), "/a b/in".into()],
                inside: Vec::new(),
            }),
            Remedy::RestartContainers,
        ];
        assert_eq!(
            in_a_sentence(&remedies),
            "unmount each of its paths: `umount -c -l '/a b/in' '/a b'`; restart these containers"
        );
        assert_eq!(
            without_commands(&remedies),
            "unmount each of its paths; restart these containers"
        );
    }

    #[test]
    fn an_abort_says_first_what_it_loses_and_mounts_fusectl_if_need_be() {
        let abort = |fusectl| Remedy::AbortConnection { dev: Dev { major: 0, minor: 57 }, fusectl };
        let sentence = in_a_sentence(&[abort(Some("/ctl".into()))]);
        let (before, command) = sentence.split_once('`').unwrap();
        assert!(
            before.contains("you can lose") && command == "echo 1 > /ctl/57/abort`",
            "{sentence}"
        );
        assert!(abort(None).to_step().command.unwrap().starts_with("mount -t fusectl"));
    }
}
