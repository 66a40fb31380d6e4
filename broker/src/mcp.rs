//! An MCP server on standard input and output, whose tools are calls to the broker. It holds no secret.
//!
//! The doc comments of the tools and of their arguments are sent to the MCP client as their descriptions.

use std::{path::PathBuf, time::Duration};

use counterfoil_verify::broker::Status;
use rmcp::{
    RoleServer, ServerHandler, ServiceExt,
    handler::server::wrapper::Parameters,
    model::{
        CallToolResult, ContentBlock, Implementation, ProgressNotificationParam, ServerCapabilities, ServerConfig,
    },
    schemars::{self, JsonSchema},
    service::RequestContext,
    tool, tool_handler, tool_router,
};
use serde::Deserialize;
use serde_json::{Value, value::to_raw_value};

use crate::{
    connection::call_broker,
    error::{Error, Result},
    protocol::{Call, Reply, SqlCall},
};

/// A progress notification resets a client's timeout, so that it keeps waiting for an approval.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SqlArguments {
    /// A database from the `scopes` tool.
    database: String,
    /// One of that database's scopes. Choose the narrowest that is sufficient.
    scope: String,
    /// One PostgreSQL statement, with $1, $2 and so on for its values.
    statement: String,
    /// The values. Write decimals and large integers as strings, so that they are not rounded.
    #[serde(default)]
    params: Vec<Value>,
    /// The values' PostgreSQL types, such as "numeric" or "text[]". Usually not needed.
    #[serde(default)]
    types: Vec<String>,
    /// Why you are running it, for the person who may be asked to approve.
    reason: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct StatusArguments {
    /// The `request` digest in an earlier result.
    request: String,
}

#[derive(Clone)]
struct BrokerTools {
    socket_path: PathBuf,
}

/// Serves MCP until the client closes standard input. `socket_path` is the broker's socket for this agent.
pub async fn serve_stdio(socket_path: PathBuf) -> Result<()> {
    let service = BrokerTools { socket_path }.serve(rmcp::transport::stdio()).await;
    let service = service.map_err(|error| Error::McpHandshake(Box::new(error)))?;
    service.waiting().await.map_err(Error::McpTask)?;
    Ok(())
}

#[tool_router]
impl BrokerTools {
    /// Lists the databases and scopes that you may ask to use.
    #[tool(name = "scopes", annotations(read_only_hint = true))]
    async fn list_scopes(&self) -> CallToolResult {
        self.forward_call(&Call::Scopes {}).await
    }

    /// Runs one SQL statement in a transaction of its own. It may wait for a person's approval. It took effect only
    /// if `status` is "committed" or "read". If that is "unknown", use the `status` tool and do not send it again.
    #[tool(name = "sql")]
    async fn run_sql(
        &self,
        Parameters(arguments): Parameters<SqlArguments>,
        context: RequestContext<RoleServer>,
    ) -> CallToolResult {
        let SqlArguments { database, scope, statement, params, types, reason } = arguments;
        let params = params.iter().flat_map(to_raw_value).collect();
        let call = Call::Sql(SqlCall { database, scope, statement, params, types, reason, hold: false });
        // Cancellation closes the connection to the broker, which withdraws a request that is waiting for approval.
        tokio::select! {
            result = self.forward_call(&call) => result,
            () = report_progress_until_cancelled(&context) => {
                build_tool_result(&Reply::new(Status::Unknown, "the call was cancelled"))
            }
        }
    }

    /// Returns the status of an earlier request.
    #[tool(name = "status", annotations(read_only_hint = true))]
    async fn get_status(&self, Parameters(arguments): Parameters<StatusArguments>) -> CallToolResult {
        match arguments.request.parse() {
            Ok(digest) => self.forward_call(&Call::Status(digest)).await,
            Err(error) => build_tool_result(&Reply::new(Status::Invalid, error)),
        }
    }

    async fn forward_call(&self, call: &Call) -> CallToolResult {
        build_tool_result(&call_broker(&self.socket_path, call, |_| {}).await)
    }
}

#[tool_handler]
impl ServerHandler for BrokerTools {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("counterfoil", env!("CARGO_PKG_VERSION")))
            .with_instructions(
                "Runs SQL through a broker that authorizes and logs each statement. Call `scopes` first.",
            )
    }
}

async fn report_progress_until_cancelled(context: &RequestContext<RoleServer>) {
    let mut elapsed = Duration::ZERO;
    while context.ct.run_until_cancelled(tokio::time::sleep(PROGRESS_INTERVAL)).await.is_some() {
        elapsed += PROGRESS_INTERVAL;
        if let Some(token) = context.meta.get_progress_token() {
            let _ = context.peer.notify_progress(ProgressNotificationParam::new(token, elapsed.as_secs_f64())).await;
        }
    }
}

/// Returns `reply` as text and as structured content. Only the text keeps every digit of a number in a JSON column.
fn build_tool_result(reply: &Reply) -> CallToolResult {
    let content = vec![ContentBlock::text(serde_json::to_string(reply).unwrap_or_default())];
    let mut result = if reply.is_success() { CallToolResult::success(content) } else { CallToolResult::error(content) };
    result.structured_content = serde_json::to_value(reply).ok();
    result
}
