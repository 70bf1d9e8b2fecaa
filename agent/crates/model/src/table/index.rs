//! A map from a key to several values.

use std::{
    borrow::Borrow,
    collections::{BTreeSet, hash_map::Entry},
    hash::Hash,
};

use foldhash::HashMap;

/// The values of one key. Most keys have a single value, which is stored without an allocation. A
/// few have thousands.
enum Values<V> {
    One(V),
    #[expect(clippy::box_collection, reason = "it halves the size of every key's values")]
    Many(Box<BTreeSet<V>>),
}

pub struct Index<K, V>(HashMap<K, Values<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<K: Eq + Hash, V: Copy + Ord> Index<K, V> {
    pub fn insert(&mut self, key: K, value: V) {
        match self.0.entry(key) {
            Entry::Vacant(vacant) => {
                vacant.insert(Values::One(value));
            }
            Entry::Occupied(mut occupied) => match occupied.get_mut() {
                Values::One(first) => {
                    *occupied.get_mut() = Values::Many(Box::new(BTreeSet::from([*first, value])))
                }
                Values::Many(values) => {
                    values.insert(value);
                }
            },
        }
    }

    pub fn remove(&mut self, key: &K, value: V) {
        let emptied = match self.0.get_mut(key) {
            Some(Values::One(only)) => *only == value,
            Some(Values::Many(values)) => values.remove(&value) && values.is_empty(),
            None => false,
        };
        if emptied {
            self.0.remove(key);
        }
    }

    /// The key's values, in order.
    pub fn get<Q: Eq + Hash + ?Sized>(
        &self,
        key: &Q,
    ) -> impl DoubleEndedIterator<Item = V> + use<'_, K, V, Q>
    where
        K: Borrow<Q>,
    {
        let (one, many) = match self.0.get(key) {
            Some(Values::One(value)) => (Some(value), None),
            Some(Values::Many(values)) => (None, Some(&**values)),
            None => (None, None),
        };
        one.into_iter().chain(many.into_iter().flatten()).copied()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }

    pub fn count<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> usize
    where
        K: Borrow<Q>,
    {
        match self.0.get(key) {
            Some(Values::One(_)) => 1,
            Some(Values::Many(values)) => values.len(),
            None => 0,
        }
    }
}
