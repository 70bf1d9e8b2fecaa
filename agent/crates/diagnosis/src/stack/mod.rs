//! What a filesystem rests on, from its mount down to its disks or out to its server, and which of that is broken.
//!
//! `devices/` reads the layers under a block device, each kind in a file of its own. `servers` describes a server
//! from what is known of it already. `assembly` joins them into one tree for a filesystem.

mod assembly;
pub mod devices;
mod servers;

use mountscope_model::{
    event::{FindingKind, Layer, LayerKind},
    remedy::Remedy,
    table::Dev,
};

pub use self::assembly::Assembler;

/// What a broken layer does to those above it. The gravest comes last.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Effect {
    /// It works, with less to spare.
    Degraded,
    /// Writes that need new space wait or fail.
    Full,
    /// Requests wait.
    Stalled,
    /// Requests fail.
    Failed,
}

impl Effect {
    pub fn finding(self) -> FindingKind {
        match self {
            Self::Degraded => FindingKind::Degraded,
            Self::Full => FindingKind::Full,
            Self::Stalled => FindingKind::Stalled,
            Self::Failed => FindingKind::Failed,
        }
    }
}

/// What is wrong with one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Defect {
    /// This is `None` for what explains a finding but makes none, since it is also a part of normal work.
    pub effect: Option<Effect>,
    /// What follows the layer's name in a sentence, such as "is offline". It is empty if the finding of its
    /// filesystem says as much already.
    pub predicate: String,
    pub remedies: Vec<Remedy>,
}

/// How the effects of the layers below one reach those above it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Coupling {
    /// It needs them all.
    #[default]
    Direct,
    /// It works while one of them does, apart from the devices that it has given up on.
    Paths { given_up: Vec<Dev> },
    /// It can lose some, and its own state says when it has lost too many.
    Redundant,
    /// It is a loop device, which is spared the faults that stop only writes if it makes none or needs no space.
    File { is_read_only: bool, may_grow: bool },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub layer: Layer,
    /// The number of the device or of the filesystem that it is.
    pub dev: Option<Dev>,
    pub defect: Option<Defect>,
    pub coupling: Coupling,
    pub below: Vec<Node>,
    /// Whether its defect stops writes alone.
    pub stops_only_writes: bool,
}

impl Node {
    pub fn new(kind: LayerKind, name: impl ToString, state: impl ToString) -> Self {
        let name = name.to_string();
        let layer = Layer {
            kind,
            name,
            state: state.to_string(),
            ok: true,
            depth: 0,
            process: None,
            pod: None,
        };
        Self {
            layer,
            dev: None,
            defect: None,
            coupling: Coupling::Direct,
            below: Vec::new(),
            stops_only_writes: false,
        }
    }

    pub fn broken(
        mut self,
        effect: impl Into<Option<Effect>>,
        predicate: impl ToString,
        remedies: Vec<Remedy>,
    ) -> Self {
        self.layer.ok = false;
        self.defect =
            Some(Defect { effect: effect.into(), predicate: predicate.to_string(), remedies });
        self
    }

    /// Works out the state of a layer that has several paths, once those are below it. It has `hidden` more, whose
    /// devices are of no known kind.
    fn count_paths(mut self, hidden: usize) -> Self {
        let Coupling::Paths { given_up } = &self.coupling else { return self };
        let works = |path: &&Node| {
            path.effect() <= Some(Effect::Degraded)
                && !path.dev.is_some_and(|dev| given_up.contains(&dev))
        };
        let is_hidden = |dev: &&Dev| self.below.iter().all(|path| path.dev != Some(**dev));
        let working = self.below.iter().filter(works).count()
            + hidden.saturating_sub(given_up.iter().filter(is_hidden).count());
        let total = self.below.len() + hidden;
        self.layer.state = format!("{working} of {total} paths up");
        let remedies = vec![match self.layer.kind {
            LayerKind::Nvme => {
                Remedy::command("check its paths and their target", "nvme list-subsys")
            }
            _ => Remedy::command("check its paths and their target", "multipath -ll"),
        }];
        match working {
            0 => self.broken(Effect::Stalled, "has no path left", remedies),
            _ if working < total => self.broken(
                Effect::Degraded,
                format!("has only {working} of its {total} paths"),
                remedies,
            ),
            _ => self,
        }
    }

    /// Whether a layer that has just been read, and is to have `more_below` added, is broken or has anything broken in
    /// it.
    pub fn is_broken_anywhere(&self, more_below: usize) -> bool {
        let lacks_paths = matches!(
            &self.coupling,
            Coupling::Paths { given_up } if !given_up.is_empty() || self.below.len() + more_below == 0
        );
        self.defect.is_some()
            || lacks_paths
            || self.below.iter().any(|lower| lower.is_broken_anywhere(0))
    }

    /// What reaches this layer from one that is just below it.
    fn effect_from(&self, lower: &Node) -> Option<Effect> {
        let effect = lower.effect()?;
        match self.coupling {
            Coupling::Direct => Some(effect),
            Coupling::Paths { .. } | Coupling::Redundant => Some(Effect::Degraded),
            Coupling::File { is_read_only, may_grow } => {
                let is_spared = match effect {
                    Effect::Full if lower.effect_from_below() != Some(Effect::Full) => {
                        is_read_only || !may_grow
                    }
                    Effect::Full => is_read_only,
                    _ => is_read_only && lower.stops_only_writes,
                };
                (!is_spared).then_some(effect)
            }
        }
    }

    pub fn effect_from_below(&self) -> Option<Effect> {
        self.below.iter().filter_map(|lower| self.effect_from(lower)).max()
    }

    fn effect(&self) -> Option<Effect> {
        self.defect.as_ref().and_then(|defect| defect.effect).max(self.effect_from_below())
    }

    /// The broken layers on the way down to the lowest one, along the branch that does the most harm.
    pub fn broken_below(&self) -> Vec<&Node> {
        let is_spared =
            |lower: &Node| lower.effect().is_some() && self.effect_from(lower).is_none();
        let branches = self.below.iter().filter(|lower| !is_spared(lower)).map(|lower| {
            let own = lower.defect.is_some().then_some(lower);
            (lower.effect(), Vec::from_iter(own.into_iter().chain(lower.broken_below())))
        });
        // Of equal ones, the first is taken.
        let worst = branches.rev().max_by_key(|(effect, broken)| (*effect, broken.len()));
        worst.map(|(_, broken)| broken).unwrap_or_default()
    }

    fn set_depth(&mut self, depth: u32) {
        self.layer.depth = depth;
        self.below.iter_mut().for_each(|lower| lower.set_depth(depth + 1));
    }

    /// From the top down. Each layer comes before those that it rests on.
    pub fn layers(&self) -> Vec<Layer> {
        [self.layer.clone()].into_iter().chain(self.below.iter().flat_map(Self::layers)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{Coupling, Dev, Effect, LayerKind, Node};

    fn disk(minor: u32, effect: Option<Effect>) -> Node {
        let node = Node {
            dev: Some(Dev { major: 8, minor }),
            ..Node::new(LayerKind::Scsi, minor, "running")
        };
        effect.map_or(node.clone(), |effect| node.broken(effect, "is broken", Vec::new()))
    }

    fn above(coupling: Coupling, below: Vec<Node>) -> Node {
        let middle = Node { coupling, below, ..Node::new(LayerKind::Multipath, "middle", "live") };
        Node {
            below: vec![middle.count_paths(0)],
            ..Node::new(LayerKind::Filesystem, "/data", "ok")
        }
    }

    #[test]
    fn a_fault_reaches_the_filesystem_unless_a_layer_between_can_do_without() {
        use Effect::{Degraded, Failed, Full, Stalled};
        let paths = |given_up: &[u32]| Coupling::Paths {
            given_up: given_up.iter().map(|minor| Dev { major: 8, minor: *minor }).collect(),
        };
        let file = |is_read_only, may_grow| Coupling::File { is_read_only, may_grow };
        // Each case ends with the effect, and the name of the lowest broken layer.
        #[rustfmt::skip]
        let cases = [
            (Coupling::Direct, vec![None, None], None, None),
            (Coupling::Direct, vec![Some(Degraded), Some(Failed)], Some(Failed), Some("1")),
            (paths(&[]), vec![None, Some(Failed)], Some(Degraded), Some("1")),
            (paths(&[]), vec![Some(Failed), Some(Failed)], Some(Stalled), Some("0")),
            (paths(&[0]), vec![None, None], Some(Degraded), Some("middle")),
            (paths(&[0]), vec![None, Some(Stalled)], Some(Stalled), Some("1")),
            (paths(&[]), vec![], Some(Stalled), Some("middle")),
            (Coupling::Redundant, vec![Some(Failed), None], Some(Degraded), Some("0")),
            (file(false, true), vec![Some(Full)], Some(Full), Some("0")),
            (file(false, false), vec![Some(Full)], None, None),
            (file(true, true), vec![Some(Full)], None, None),
            (file(true, false), vec![Some(Failed)], Some(Failed), Some("0")),
        ];
        for (coupling, disks, effect, lowest) in cases {
            let case = format!("{coupling:?} on {disks:?}");
            let top = above(
                coupling,
                (0..).zip(disks).map(|(minor, effect)| disk(minor, effect)).collect(),
            );
            assert_eq!(top.effect_from_below(), effect, "{case}");
            assert_eq!(top.broken_below().last().map(|node| &*node.layer.name), lowest, "{case}");
        }
    }
}
