//! Long loops that every kernel from 5.6 on accepts.
//!
//! The verifier follows a loop one iteration at a time, and gives up on a long one with a large body.
//! But it checks a *global* function only once, however often that is called. So the body of a loop is
//! a global function, its *step*, and a second one calls a batch of steps. Checking 512 batches of 512
//! steps then costs as much as checking 1,024 calls.
//!
//! Old kernels pass only numbers to a global function. So a step gets the slot of a
//! [`Buffer`](crate::shared::output::Buffer), and keeps its position there. It returns whether to go on.

/// Defines a global function. The verifier knows nothing about its arguments.
macro_rules! global {
    ($(#[$attribute:meta])* fn $name:ident($($argument:ident),*) -> bool $body:block) => {
        $(#[$attribute])*
        #[inline(always)]
        pub fn $name($($argument: u64),*) -> bool {
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn ${concat(global_, $name)}($($argument: u64),*) -> i32 {
                #[inline(always)]
                fn body($($argument: u64),*) -> bool $body
                body($($argument),*).into()
            }
            ${concat(global_, $name)}($($argument),*) != 0
        }
    };
}
pub(crate) use global;

/// Calls `step` until it says to stop, but at most `limit` times. Returns whether there is more to do.
#[inline(always)]
pub fn repeat(limit: u32, step: impl Fn() -> bool) -> bool {
    (0..limit).all(|_| step())
}
