//! Maps, sums and strings with a limit on their size, so that no stream can exhaust our memory.

use std::{collections::BTreeMap, hash::Hash};

use foldhash::HashMap;
use mountscope_model::event::Text;

pub const NAME_BYTES: usize = 256;
pub const PATH_BYTES: usize = 4096;
/// The largest integer that we write to JSON. Parsers that use floats would round a larger one.
pub const LARGEST: u64 = (1 << 53) - 1;

pub fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more).min(LARGEST);
}

pub fn clip(text: &Text, max_bytes: usize) -> Text {
    text.get(..max_bytes).map_or_else(|| text.clone(), Text::copy)
}

/// A map in which the first `CAPACITY` keys get a value each. All later keys share one more value,
/// whose key is `None`.
pub struct Groups<K, V, const CAPACITY: usize>(BTreeMap<Option<K>, V>);

impl<K, V, const CAPACITY: usize> Default for Groups<K, V, CAPACITY> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord, V: Default, const CAPACITY: usize> Groups<K, V, CAPACITY> {
    pub fn entry(&mut self, key: K) -> &mut V {
        let key = Some(key);
        let fits = self.0.len() < CAPACITY || self.0.contains_key(&key);
        self.0.entry(key.filter(|_| fits)).or_default()
    }

    pub fn existing(&mut self, key: K) -> Option<&mut V> {
        self.0.get_mut(&Some(key))
    }

    pub fn overflowed(&self) -> bool {
        self.0.contains_key(&None)
    }

    pub fn into_rows(self) -> impl Iterator<Item = (Option<K>, V)> {
        self.0.into_iter()
    }
}

/// A map that forgets old keys. It holds at least the `CAPACITY` that were last passed to `entry`, and
/// at most twice as many.
pub struct Recent<K, V, const CAPACITY: usize> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K, V, const CAPACITY: usize> Default for Recent<K, V, CAPACITY> {
    fn default() -> Self {
        Self { young: HashMap::default(), old: HashMap::default() }
    }
}

impl<K: Eq + Hash, V: Default, const CAPACITY: usize> Recent<K, V, CAPACITY> {
    pub fn entry(&mut self, key: K) -> &mut V {
        let earlier = self.old.remove(&key);
        if self.young.len() >= CAPACITY && !self.young.contains_key(&key) {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.entry(key).or_insert_with(|| earlier.unwrap_or_default())
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn take(&mut self, key: &K) -> V {
        self.young.remove(key).or_else(|| self.old.remove(key)).unwrap_or_default()
    }
}
