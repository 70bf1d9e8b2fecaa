//! Collects the mounts that one finding lists.

use mountscope_model::{
    answers::doctor::{ContainerMount, Finding, MAX_LISTED},
    event::Text,
};

/// The mounts that one fault concerns.
#[derive(Clone, Default)]
pub struct AffectedMounts {
    pub targets: Vec<Text>,
    pub containers: Vec<ContainerMount>,
}

impl AffectedMounts {
    /// Adds a mount on `target`, in a container or else in the home namespace.
    pub fn add(&mut self, target: &Text, container: Option<&ContainerMount>) {
        match container {
            None if self.targets.len() < MAX_LISTED => self.targets.push(target.clone()),
            Some(container) if self.containers.len() < MAX_LISTED => {
                self.containers
                    .push(ContainerMount { target: target.clone(), ..container.clone() });
            }
            _ => {}
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.targets.iter().for_each(|target| self.add(target, None));
        other.containers.iter().for_each(|container| self.add(&container.target, Some(container)));
    }

    /// Names the first of them, for the start of a message.
    pub fn first(&self) -> String {
        match (self.targets.first(), self.containers.first()) {
            (Some(target), _) => target.to_string(),
            (None, Some(container)) => {
                format!("{} in the namespace of process {}", container.target, container.pid)
            }
            (None, None) => "a filesystem".to_owned(),
        }
    }

    /// Lists these mounts in a finding.
    pub fn attach_to(self, finding: Finding) -> Finding {
        finding.on(self.targets, self.containers)
    }
}

#[cfg(test)]
mod tests {
    use super::{AffectedMounts, MAX_LISTED};
    use crate::fixtures::container;

    #[test]
    fn the_hosts_mounts_and_the_containers_each_have_their_own_limit() {
        let mut affected = AffectedMounts::default();
        for container in [None, Some(&container(42))] {
            (0..=MAX_LISTED).for_each(|_| affected.add(&"/data".into(), container));
        }
        affected.merge(affected.clone());
        assert_eq!((affected.targets.len(), affected.containers.len()), (MAX_LISTED, MAX_LISTED));
    }
}
