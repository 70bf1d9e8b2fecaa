//! The executor's promises.

mod confinement;
mod crashes;
mod helpers;
mod hung;
mod incidents;
mod kinds;
mod nfs;
mod requests;
mod rig;
mod scheduling;
mod secrets;
mod teardown;
mod unmounts;
