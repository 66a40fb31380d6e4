//! The last error of each of a member's background jobs, which status reports show as alarms.

use std::{
    collections::BTreeMap,
    mem::{Discriminant, discriminant},
};

use parking_lot::Mutex;

use crate::error::ServiceError;

/// A recurring job. It displays as the beginning of its alarm.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Job {
    #[strum(to_string = "cannot vote")]
    Vote,
    #[strum(to_string = "cannot replay the feed")]
    Replay,
    #[strum(to_string = "cannot mint")]
    Mint,
    #[strum(to_string = "cannot open a purpose's key")]
    OpenPurposeKey,
    #[strum(to_string = "cannot store a key file")]
    ImportKey,
    #[strum(to_string = "cannot log quarantine verdicts")]
    LogVerdicts,
}

/// The error of each job whose last run failed.
#[derive(Default)]
pub struct JobErrors(Mutex<BTreeMap<Job, JobError>>);

/// What an alarm needs of a [`ServiceError`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct JobError {
    pub variant: Discriminant<ServiceError>,
    pub detail: String,
}

impl JobErrors {
    /// Records the result of one run of `job`. An error is logged unless it repeats the job's previous error.
    pub fn record_result(&self, shard: &str, job: Job, result: Result<(), ServiceError>) {
        let Err(error) = result else {
            self.0.lock().remove(&job);
            return;
        };
        let error = JobError { variant: discriminant(&error), detail: error.format_detail() };
        let previous_error = self.0.lock().insert(job, error.clone());
        if previous_error.as_ref() != Some(&error) {
            tracing::warn!("shard {shard}: {job}: {}", error.detail);
        }
    }

    pub fn list_errors(&self) -> Vec<(Job, JobError)> {
        self.0.lock().clone().into_iter().collect()
    }
}
