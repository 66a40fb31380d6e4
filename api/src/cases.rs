//! Audit cases.

use counterfoil_verify::{Hash, leaf::Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The progress of a case.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum CaseStatus {
    /// Work has not started.
    #[default]
    Open,
    /// Work is in progress.
    Investigating,
    /// Work has ended.
    Closed,
}

/// An edit of a case. An omitted field is unchanged.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct CaseEdit {
    /// The new title.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(min_length = 1, max_length = 200)]
    pub title: Option<String>,
    /// The new status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<CaseStatus>,
    /// The new assignee. An empty string unassigns the case.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(max_length = 200)]
    pub assignee: Option<String>,
    /// A note to add.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(min_length = 1)]
    pub note: Option<String>,
    /// The ids of receipts to link.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub link: Vec<Hash>,
    /// The ids of receipts to unlink.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unlink: Vec<Hash>,
}

/// The merged state of a case.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Case {
    /// The case's id.
    pub id: String,
    /// Its title.
    pub title: String,
    /// Its status.
    pub status: CaseStatus,
    /// Its assignee, if it has one.
    pub assignee: Option<String>,
    /// Its notes, oldest first.
    pub notes: Vec<CaseNote>,
    /// The ids of the linked receipts.
    pub receipts: Vec<Hash>,
    /// Every edit, oldest first. Each is an entry that can be proved.
    pub history: Vec<CaseChange>,
}

/// A note on a case.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CaseNote {
    /// The name of the token that added the note.
    pub by: String,
    /// The time logged.
    pub time: Time,
    /// The note's text.
    pub text: String,
}

/// A logged edit of a case.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct CaseChange {
    /// The origin of the feed that holds the edit.
    pub origin: String,
    /// The entry's index in that feed.
    pub index: u64,
    /// The name of the token that made the edit.
    pub writer: String,
    /// The time logged.
    pub time: Time,
    /// The edit as it was requested.
    pub edit: CaseEdit,
}

/// Every case.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CaseList {
    /// The cases, most recently changed first.
    pub cases: Vec<Case>,
}
