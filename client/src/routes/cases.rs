//! Audit cases.

use counterfoil_api::{Case, CaseEdit, CaseList};

use crate::{
    Client, Result,
    transport::{Request, validate_path_segment},
};

impl Client {
    /// Returns every case, the most recently changed first.
    pub async fn list_cases(&self) -> Result<CaseList> {
        self.transport.fetch_json(Request::get("/v1/cases")).await
    }

    /// Returns a case with its history.
    pub async fn get_case(&self, id: &str) -> Result<Case> {
        self.transport.fetch_json(Request::get(build_case_path(id)?)).await
    }

    /// Opens a case. `edit` must have a title.
    ///
    /// The request has an idempotency key, and is retried only on the replica that may have received it.
    pub async fn open_case(&self, edit: &CaseEdit) -> Result<Case> {
        self.transport.fetch_json(Request::post_idempotent("/v1/cases", edit)?).await
    }

    /// Changes a case or adds a note, and returns the case. It is retried like [`Client::open_case`].
    pub async fn edit_case(&self, id: &str, edit: &CaseEdit) -> Result<Case> {
        self.transport.fetch_json(Request::post_idempotent(build_case_path(id)?, edit)?).await
    }
}

fn build_case_path(id: &str) -> Result<String> {
    Ok(format!("/v1/cases/{}", validate_path_segment("case id", id)?))
}
