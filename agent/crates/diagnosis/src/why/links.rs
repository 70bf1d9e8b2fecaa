//! Keeps the place in a path while its symlinks are followed. Its users do the looking up.

use std::collections::VecDeque;

use mountscope_model::{event::Text, table::path};

/// The kernel has the same limit.
const MAX_LINKS: usize = 40;

#[derive(Debug, thiserror::Error)]
#[error("its symlinks lead round in a circle")]
pub struct TooManyLinks;

/// A symlink that was met on a path.
pub struct Symlink {
    directory: Text,
    link: Text,
    /// The names of the path that come after it.
    after: Vec<Text>,
}

impl Symlink {
    /// The one with this `index` among the `names` below `top`.
    pub fn among(top: &Text, names: &[Text], index: usize, link: Text) -> Self {
        Self {
            directory: path::join(top, names.iter().take(index).map(|name| &**name)),
            after: names.iter().skip(index + 1).cloned().collect(),
            link,
        }
    }
}

pub struct Walk {
    /// What is to be looked up next. It has no `..`.
    pub path: Text,
    /// What follows that. It is empty, or begins with `..`, which can be taken by its text only once all
    /// before it is known to have no symlink.
    rest: VecDeque<Text>,
    links: usize,
}

impl Walk {
    pub fn along(written: &Text) -> Self {
        Self { path: written.clone(), rest: VecDeque::new(), links: 0 }
    }

    /// The same, for a path that may have `..` in it.
    pub fn along_any(written: &Text) -> Self {
        let mut walk = Self {
            rest: path::components(written).map(Text::copy).collect(),
            ..Self::along(&"/".into())
        };
        walk.descend();
        walk
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.is_empty()
    }

    /// Goes on once the path has been found to exist, and to have no symlink.
    pub fn step_up(&mut self) {
        self.rest.pop_front();
        self.path = Text::copy(path::parent(&self.path).unwrap_or(b"/"));
        self.descend();
    }

    pub fn follow(&mut self, symlink: Symlink) -> Result<(), TooManyLinks> {
        if self.links == MAX_LINKS {
            return Err(TooManyLinks);
        }
        self.links += 1;
        let Symlink { directory, link, after } = symlink;
        self.path = if link.starts_with(b"/") { "/".into() } else { directory };
        let names = path::components(&link).map(Text::copy).chain(after);
        self.rest = names.chain(self.rest.drain(..)).collect();
        self.descend();
        Ok(())
    }

    fn descend(&mut self) {
        while let Some(name) = self.rest.pop_front_if(|name| **name != *b"..") {
            self.path = path::join(&self.path, [&*name]);
        }
    }
}

/// The names that lead from `top` down to `path`.
pub fn names_below(path: &Text, top: &Text) -> Vec<Text> {
    path::components(path::below(path, top).unwrap_or_default()).map(Text::copy).collect()
}

#[cfg(test)]
mod tests {
    use super::{Symlink, Text, TooManyLinks, Walk, names_below, path};

    /// Follows a path through a filesystem in which every name exists, and these are symlinks.
    fn resolve(written: &str, links: &[(&str, &str)]) -> Result<String, TooManyLinks> {
        let top = Text::from("/");
        let mut walk = Walk::along(&written.into());
        loop {
            let names = names_below(&walk.path, &top);
            let symlink = (0..names.len()).find_map(|index| {
                let place = path::join(&top, names[..=index].iter().map(|name| &**name));
                let (_, link) = links.iter().find(|(from, _)| *from.as_bytes() == *place)?;
                Some(Symlink::among(&top, &names, index, (*link).into()))
            });
            match symlink {
                Some(symlink) => walk.follow(symlink)?,
                None if walk.is_at_end() => return Ok(walk.path.to_string()),
                None => walk.step_up(),
            }
        }
    }

    #[test]
    fn symlinks_are_followed_as_the_kernel_follows_them() {
        #[rustfmt::skip]
        let cases: &[(&[(&str, &str)], &str)] = &[
            (&[], "/a/b/c"),
            (&[("/a/b", "/x")], "/x/c"),
            (&[("/a/b", "x")], "/a/x/c"),
            (&[("/a/b/c", "./x//y/")], "/a/b/x/y"),
            (&[("/a/b", "../x")], "/x/c"),
            (&[("/a/b", "../../../x")], "/x/c"),
            (&[("/a", "/x"), ("/x/b", "y")], "/x/y/c"),
            // `..` leaves the directory that a symlink leads to, not the one that the symlink is in.
            (&[("/a/b", "/x/../y"), ("/x", "/deep/down")], "/deep/y/c"),
        ];
        for (links, expected) in cases {
            assert_eq!(resolve("/a/b/c", links).unwrap(), *expected, "{links:?}");
        }
    }

    #[test]
    fn forty_symlinks_are_followed_and_no_more() {
        let names: Vec<String> = (0..=41).map(|number| format!("/{number}")).collect();
        let chain: Vec<(&str, &str)> =
            names.windows(2).map(|pair| (&*pair[0], &*pair[1])).collect();
        assert_eq!(resolve("/1", &chain).unwrap(), "/41");
        assert!(resolve("/0", &chain).is_err());
    }
}
