//! The executor's promises.

mod hung;
