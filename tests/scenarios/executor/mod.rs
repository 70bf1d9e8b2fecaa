//! The executor's promises.

mod boundary;
mod confinement;
mod crashes;
mod devices;
mod differential;
mod evidence;
mod fuse_helpers;
mod helpers;
mod hung;
mod incidents;
mod kinds;
mod nfs;
mod nfs_options;
mod random;
mod remounts;
mod requests;
mod rig;
mod scheduling;
mod secrets;
mod stale_table;
mod teardown;
mod unmounts;
