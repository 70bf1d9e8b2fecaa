//! A thin pool. The filesystems on it count space that it may not have, so only its own status shows that it is full.

use mountscope_model::{event::LayerKind, remedy::Remedy};

use super::{Device, LayerReader};
use crate::stack::{Effect, Node};

/// From this many percent on, a pool is nearly full. LVM's own automatic extension has acted long before.
const NEARLY_FULL: u64 = 90;

pub struct ThinPool;

impl LayerReader for ThinPool {
    fn read(&self, device: &mut Device<'_>) -> Option<Node> {
        let node = describe(&device.mapped_name(), device.status_of("thin-pool")?);
        device.rest_on_members();
        device.reading.needs_status = true;
        Some(node)
    }
}

/// `status` is `TRANSACTION USED/TOTAL USED/TOTAL HELD MODE ...`, with the blocks of metadata before those of data.
fn describe(name: &str, status: &str) -> Node {
    let words: Vec<&str> = status.split_whitespace().collect();
    let percent = |index: usize| {
        let (used, total) = words.get(index)?.split_once('/')?;
        (used.parse::<u64>().ok()? * 100).checked_div(total.parse().ok()?)
    };
    let node = |state: &str| Node::new(LayerKind::ThinPool, name, state);
    let extend = |what: &str| {
        vec![Remedy::advice(format!(
            "extend the {what} of the thin pool, as with lvextend, or delete thin volumes or snapshots that \
             are not needed"
        ))]
    };
    let repair = || {
        vec![Remedy::advice(
            "stop what uses the thin pool, and repair its metadata, as with lvconvert --repair",
        )]
    };
    let (Some(metadata), Some(data), Some(mode)) = (percent(1), percent(2), words.get(4)) else {
        return node(status.trim()).broken(Effect::Failed, "has failed", repair());
    };
    match *mode {
        _ if words.contains(&"needs_check") => node("needs_check").broken(
            Effect::Failed,
            "has had an error in its metadata, and takes no more writes",
            repair(),
        ),
        "out_of_data_space" => node(mode).broken(
            Effect::Full,
            "is out of data space, so writes hang and then fail, whatever df says",
            extend("data"),
        ),
        "ro" if metadata >= NEARLY_FULL => node("out_of_metadata_space").broken(
            Effect::Full,
            "is out of space for its metadata, and has become read-only",
            extend("metadata"),
        ),
        _ if data.max(metadata) >= NEARLY_FULL => {
            let (what, used) =
                if data >= metadata { ("data", data) } else { ("metadata", metadata) };
            node(&format!("{used}% of {what} space used")).broken(
                Effect::Degraded,
                format!("has used {used}% of its {what} space"),
                extend(what),
            )
        }
        _ => node(&format!("{mode}, {data}% of data space used")),
    }
}

#[cfg(test)]
mod tests {
    use super::{Effect, describe};

    #[test]
    fn a_pool_is_judged_by_its_mode_and_by_the_fuller_of_its_devices() {
        let rest = "discard_passdown queue_if_no_space - 256";
        #[rustfmt::skip]
        let cases = [
            (format!("0 10/100 29/100 - rw {rest}"), None, "rw, 29% of data space used"),
            (format!("0 10/100 29/100 - ro {rest}"), None, "ro, 29% of data space used"),
            (format!("0 10/100 95/100 - rw {rest}"), Some(Effect::Degraded), "95% of data space used"),
            (format!("0 91/100 5/100 - rw {rest}"), Some(Effect::Degraded), "91% of metadata space used"),
            (format!("0 10/100 100/100 - out_of_data_space {rest}"), Some(Effect::Full), "out_of_data_space"),
            (format!("0 100/100 5/100 - ro {rest}"), Some(Effect::Full), "out_of_metadata_space"),
            ("0 9/100 5/100 - ro ignore_discard queue_if_no_space needs_check 256".to_owned(),
                Some(Effect::Failed), "needs_check"),
            ("Fail".to_owned(), Some(Effect::Failed), "Fail"),
        ];
        for (status, effect, state) in cases {
            let node = describe("pool", &status);
            assert_eq!((node.effect(), &*node.layer.state), (effect, state), "{status}");
        }
    }
}
