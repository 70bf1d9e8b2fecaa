//! `fuse_unresponsive`: requests wait, and the server does not answer a probe of ours either.
//!
//! A count of waiting requests alone cannot tell a busy server from a hung one.

use foldhash::HashMap;

use super::{Board, Finding, Subject};
use crate::{
    event::{Facts, Text},
    table::Dev,
    units,
};

/// One look at a connection.
pub struct Sample {
    pub dev: Dev,
    /// Our own probe's request included.
    pub waiting: u32,
    /// When the probe that is still unanswered was sent.
    pub probing_since: Option<u64>,
}

#[derive(Default)]
pub struct Connections {
    /// Since when each has had requests waiting at every look, or was last probed.
    busy_since: HashMap<Dev, u64>,
}

impl Connections {
    /// Gives the connections to probe now.
    pub fn check(
        &mut self,
        samples: &[Sample],
        targets_of: impl Fn(Dev) -> Vec<Text>,
        stuck_after: u64,
        now: u64,
        board: &mut Board,
    ) -> Vec<Dev> {
        let find = |dev: &Dev| samples.iter().find(|sample| sample.dev == *dev);
        board.clear_if(
            now,
            "it is no longer mounted",
            |subject, _| matches!(subject, Subject::Fuse(dev) if find(dev).is_none()),
        );
        board.clear_if(now, "its server has answered or exited", |subject, _| matches!(subject, Subject::Fuse(dev) if find(dev).is_some_and(|sample| sample.probing_since.is_none())));
        self.busy_since.retain(|dev, _| find(dev).is_some_and(|sample| sample.waiting > 0));

        let mut to_probe = Vec::new();
        for sample in samples.iter().filter(|sample| sample.waiting > 0) {
            let busy_since = self.busy_since.entry(sample.dev).or_insert(now);
            match sample.probing_since {
                Some(sent) if now.saturating_sub(sent) >= stuck_after => {
                    board.raise(Subject::Fuse(sample.dev), now, || {
                        describe(targets_of(sample.dev), sample.waiting - 1, now - sent)
                    })
                }
                None if now > *busy_since => {
                    // A server that is merely busy is asked again only after this long.
                    *busy_since = now + stuck_after;
                    to_probe.push(sample.dev);
                }
                _ => {}
            }
        }
        to_probe
    }
}

fn describe(targets: Vec<Text>, waiting: u32, age: u64) -> Finding {
    let place = targets.first().cloned().unwrap_or_default();
    Finding {
        message: format!(
            "the FUSE server of {place} has not answered for {}, so whatever touches it will hang: restart that server, or get rid of the mount with `mountscope umount --lazy`",
            units::duration(age)
        ),
        facts: Facts {
            targets: Some(targets),
            pods: Some(Vec::new()),
            waiting: Some(waiting),
            age_ns: Some(age),
            ..Facts::default()
        },
        process: None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Board, Connections, Dev, Sample};

    /// Looks once a tick, and gives the ticks at which a probe was asked for.
    fn watch(ticks: &[(u32, Option<u64>)], board: &mut Board) -> Vec<u64> {
        let mut connections = Connections::default();
        let mut wants_probe = |now: u64, (waiting, probing_since)| {
            !connections
                .check(
                    &[Sample { dev: Dev::default(), waiting, probing_since }],
                    |_| Vec::new(),
                    3,
                    now,
                    board,
                )
                .is_empty()
        };
        (0..)
            .zip(ticks)
            .filter(|(now, tick)| wants_probe(*now, **tick))
            .map(|(now, _)| now)
            .collect()
    }

    #[test]
    fn a_busy_server_is_probed_now_and_then_and_raises_nothing() {
        let mut board = Board::default();
        assert_eq!(watch(&[(9, None); 10], &mut board), [1, 5, 9]);
        assert!(board.take_events().is_empty());
    }

    #[test]
    fn an_unanswered_probe_raises_one_alert_until_it_is_answered() {
        let mut board = Board::default();
        let hung = (3, Some(1));
        assert_eq!(
            watch(&[(2, None), (2, None), hung, hung, hung, hung, (0, None)], &mut board),
            [1]
        );
        let waiting: Vec<_> =
            board.take_summary().into_iter().map(|(name, facts)| (name, facts.waiting)).collect();
        assert_eq!(waiting, [("alert", Some(2)), ("alert.cleared", Some(2))]);
    }
}
