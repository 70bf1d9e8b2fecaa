pub mod abuse;
pub mod churn;
pub mod doctor;
pub mod executor;
pub mod footprint;
pub mod paced;
pub mod queries;
pub mod syscall;
