//! Works on paths as plain bytes. Nothing here asks the kernel, so nothing can hang, and no symlink
//! is followed.

use smallvec::SmallVec;

use crate::event::Text;

pub const PATH_MAX: usize = 4096;

#[derive(Debug, Eq, PartialEq, thiserror::Error)]
pub enum PathError {
    #[error("the path \"{0}\" is not absolute")]
    Relative(Text),
    #[error("the path {0} contains `..`")]
    ParentStep(Text),
    #[error("the path {0} contains a NUL")]
    Nul(Text),
    #[error("a path of {0} bytes is too long: the limit is {limit}", limit = PATH_MAX - 1)]
    TooLong(usize),
}

/// Drops doubled and trailing slashes, and `.` components, from an absolute path. `..` is an error,
/// because only the kernel knows where it leads after a symlink.
pub fn normalize(path: &[u8]) -> Result<Text, PathError> {
    if path.len() >= PATH_MAX {
        return Err(PathError::TooLong(path.len()));
    }
    if path.contains(&0) {
        return Err(PathError::Nul(Text::copy(path)));
    }
    if !path.starts_with(b"/") {
        return Err(PathError::Relative(Text::copy(path)));
    }
    if components(path).any(|name| name == b"..") {
        return Err(PathError::ParentStep(Text::copy(path)));
    }
    Ok(join(b"/", components(path)))
}

pub fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."))
}

pub fn join<'a>(base: &[u8], names: impl IntoIterator<Item = &'a [u8]>) -> Text {
    let mut path = SmallVec::<[u8; 256]>::from_slice(base);
    for name in names {
        if !path.ends_with(b"/") {
            path.push(b'/');
        }
        path.extend_from_slice(name);
    }
    Text::copy(&path)
}

/// The part of `path` that is below `top`. It is empty if the two are equal, and `None` if `path`
/// is not under `top`.
pub fn below<'a>(path: &'a [u8], top: &[u8]) -> Option<&'a [u8]> {
    let rest = path.strip_prefix(top)?;
    if rest.is_empty() || top == b"/" { Some(rest) } else { rest.strip_prefix(b"/") }
}

pub fn is_at_or_under(path: &[u8], top: &[u8]) -> bool {
    below(path, top).is_some()
}

/// Whether one of two directories has the other in it, or they are the same.
pub fn overlap(first: &[u8], second: &[u8]) -> bool {
    is_at_or_under(first, second) || is_at_or_under(second, first)
}

pub fn parent(path: &[u8]) -> Option<&[u8]> {
    let slash = path.iter().rposition(|byte| *byte == b'/')?;
    (path.len() > 1).then(|| &path[..slash.max(1)])
}

/// `path`, its parent, and so on up to `/`.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |path| parent(path))
}

#[cfg(test)]
mod tests {
    use super::{PathError, ancestors, below, normalize};

    #[test]
    fn doubled_and_trailing_slashes_mean_nothing() {
        assert_eq!(normalize(b"//a/.//b/"), Ok("/a/b".into()));
        assert_eq!(normalize(b"///"), Ok("/".into()));
    }

    #[test]
    fn what_text_cannot_settle_is_refused() {
        assert!(matches!(normalize(b"/a/../b"), Err(PathError::ParentStep(_))));
        assert!(matches!(normalize(b"a"), Err(PathError::Relative(_))));
        assert!(matches!(normalize(b"/a\0"), Err(PathError::Nul(_))));
        assert_eq!(normalize(&[b'/'; 4096]), Err(PathError::TooLong(4096)));
    }

    #[test]
    fn below_goes_by_whole_names() {
        assert_eq!(below(b"/a/b", b"/a"), Some(&b"b"[..]));
        assert_eq!(below(b"/a", b"/"), Some(&b"a"[..]));
        assert_eq!(below(b"/ab", b"/a"), None);
        assert_eq!(ancestors(b"/a/b").collect::<Vec<_>>(), [&b"/a/b"[..], b"/a", b"/"]);
    }
}
