//! Resolves and opens paths. `paths` and `target` keep a request inside the allowed directories, and
//! `places` and `locate` look up any path for a query.

pub mod identity;
pub mod locate;
pub mod paths;
pub mod places;
pub mod target;
