//! What the daemon and its commands report: the table, calls, the stream and the socket.

mod api;
mod calls;
mod commands;
mod durations;
mod fallback;
mod filters;
mod flags;
mod floods;
mod history;
mod lifecycle;
mod loss;
mod paths;
mod places;
mod readability;
mod routine;
mod saved;
mod secrets;
mod short_lived;
mod silence;
mod steady;
mod stream;
mod support;
mod table;
