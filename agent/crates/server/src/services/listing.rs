//! Follows the symlinks in the path of a listing.

use mountscope_diagnosis::why::locate::{self, Locator};
use mountscope_model::requests::Selection;

/// The same selection, by the path that its own leads to.
pub async fn resolve_selection(selection: Selection, locator: &Locator) -> Selection {
    let resolve = async |path| locator.locate(&path, locate::DEFAULT_TIMEOUT).await.path;
    match selection {
        Selection::All => Selection::All,
        Selection::Under(path) => Selection::Under(resolve(path).await),
        Selection::Refs(path) => Selection::Refs(resolve(path).await),
    }
}
