//! A multipath device. Its status shows that a path has failed only after a request or multipathd has tried that, so
//! the paths' own states count too.

use mountscope_model::{event::LayerKind, table::Dev};

use super::{Device, LayerReader};
use crate::stack::{Coupling, Node};

pub struct Multipath;

impl LayerReader for Multipath {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        // Each path is there as `MAJOR:MINOR A FAILURES`, with an F once it has failed.
        let words: Vec<&str> = device.status_of("multipath")?.split_whitespace().collect();
        let given_up = words
            .windows(2)
            .filter(|pair| pair[1] == "F")
            .filter_map(|pair| Dev::parse(pair[0]))
            .collect();
        device.rest_on_members();
        device.reading.needs_status = true;
        Some(Node {
            coupling: Coupling::Paths { given_up },
            ..Node::new(LayerKind::Multipath, device.mapped_name(), "")
        })
    }
}
