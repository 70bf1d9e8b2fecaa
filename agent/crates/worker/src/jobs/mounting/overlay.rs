//! Opens the layers of an overlay, and passes them to the kernel.
//!
//! Layers expose directories as a bind does, so they are confined in the same way: the kernel gets
//! handles that have been checked, and no path that it would walk again.

use std::os::fd::OwnedFd;

use mountscope_model::{
    event::Text,
    options::{Layer, LayerKind},
    table::split_option,
};

use super::context::{self, Context};
use crate::{
    jobs::{
        errors::cannot,
        lookup::{identity, paths},
    },
    protocol::{Found, JobError},
};

/// Handles on an overlay's layers, which must stay open until the filesystem has been created. For
/// any other type the list is empty.
pub struct OpenLayers(Vec<(LayerKind, OwnedFd)>);

impl OpenLayers {
    pub fn open(layers: &[Layer], roots: &[Text]) -> Result<Self, JobError> {
        let written: Vec<Text> = layers.iter().map(|layer| layer.path.clone()).collect();
        let with_kind = |(layer, opened): (&Layer, Result<OwnedFd, _>)| {
            Ok((layer.kind, opened.map_err(cannot(format_args!("open {}", layer.path)))?))
        };
        let opened = layers.iter().zip(paths::open_sources(&written, roots)?).map(with_kind);
        opened.collect::<Result<_, JobError>>().map(Self)
    }

    pub fn describe(&self) -> Vec<Found> {
        self.0.iter().map(|(_, handle)| identity::describe(handle)).collect()
    }

    /// Sets the layers in a filesystem context. Returns false if there are too many for this
    /// kernel's new mount API, so that the caller must use mount(2).
    pub fn try_set(&self, context: &Context<'_>) -> Result<bool, JobError> {
        if self.0.iter().all(|(kind, handle)| context.try_set_directory(kind.key(), handle)) {
            return Ok(true);
        }
        // Before Linux 6.13 a handle must be passed by its path in procfs, which mountinfo then
        // shows.
        let options = self.as_options();
        if !options.iter().all(|option| context::fits(option)) {
            return Ok(false);
        }
        let mut pairs = options.iter().map(|option| split_option(option));
        pairs.try_for_each(|(key, value)| context.set_value(key, value)).map(|()| true)
    }

    /// The options that name the handles by their paths in procfs.
    pub fn as_options(&self) -> Vec<Text> {
        let mut options: Vec<String> = Vec::new();
        for (kind, handle) in &self.0 {
            let path = paths::pinned(handle);
            match (kind, options.last_mut()) {
                (LayerKind::Lower, Some(list)) => list.extend([":", &path]),
                (LayerKind::Data, Some(list)) => list.extend(["::", &path]),
                (LayerKind::Lower | LayerKind::Data, None) => {
                    options.push(format!("lowerdir={path}"))
                }
                (LayerKind::Upper | LayerKind::Work, _) => {
                    options.push(format!("{}={path}", kind.key()))
                }
            }
        }
        options.into_iter().map(Text::from).collect()
    }
}
