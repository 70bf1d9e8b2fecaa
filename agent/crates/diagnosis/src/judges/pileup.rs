//! `pileup`, in containers. The engine's detector sees those of the home namespace as they grow.

use std::collections::BTreeMap;

use mountscope_engine::{
    detect::pileup::{self, NEARLY_FULL},
    findings::{Affected, Draft},
};
use mountscope_model::table::Dev;

use super::Evidence;
use crate::evidence::containers::Containers;

pub fn judge(evidence: &Evidence<'_>) -> Vec<Draft> {
    let mut drafts = in_containers(evidence.containers, evidence.engine.findings().mount_max());
    drafts.iter_mut().for_each(|draft| draft.is_in_scope = !evidence.is_home_only);
    drafts
}

/// `limit` is fs.mount-max, or zero if that is not known.
fn in_containers(containers: &Containers, limit: u64) -> Vec<Draft> {
    let mut drafts = Vec::new();
    // By the filesystem, since propagation repeats a stack. Each has the height of its tallest.
    let mut stacks = BTreeMap::<Dev, (usize, Affected)>::new();
    for container in &containers.all {
        for (top, height) in &container.stacks {
            let (tallest, affected) = stacks.entry(top.dev).or_default();
            *tallest = (*height).max(*tallest);
            affected.containers.push(container.affected(&top.target));
        }
        if limit > 0 && container.size as u64 * 100 >= limit * NEARLY_FULL {
            let affected = Affected {
                containers: vec![container.affected(&"/".into())],
                ..Affected::default()
            };
            drafts.push(Draft {
                affected,
                ..pileup::nearly_full(container.view.mnt_ns, container.size as u64, limit)
            });
        }
    }
    drafts.extend(
        stacks
            .into_iter()
            .map(|(dev, (height, affected))| pileup::stack(dev, height, affected, None)),
    );
    drafts
}

#[cfg(test)]
mod tests {
    use mountscope_engine::detect::pileup::MIN_STACK_HEIGHT;

    use super::in_containers;
    use crate::fixtures::{containers, summaries};

    #[test]
    fn a_container_can_have_a_stack_and_can_near_the_limit() {
        #[rustfmt::skip]
        let cases = [
            (MIN_STACK_HEIGHT - 1, 1000, ""),
            (MIN_STACK_HEIGHT, 1000, "pileup 42:/data"),
            (6, 10, ""),
            (7, 10, "pileup 42:/"),
            (7, 0, ""),
        ];
        for (height, limit, expected) in cases {
            let line = |parent: usize| {
                format!("{} {parent} 8:16 / /data rw - ext4 /dev/sdb rw", parent + 1)
            };
            let lines = Vec::from_iter((1..=height).map(line));
            assert_eq!(
                summaries(&in_containers(&containers(&lines), limit)),
                expected,
                "{height} of {limit}"
            );
        }
    }
}
