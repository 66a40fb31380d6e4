// Usage: node client.js SERVER_CONFIG TOOL_CALLS (both JSON)
// Starts the stdio MCP server, sends each tool call in order, and prints the tool names and the results as JSON.

import process from "node:process";

import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const DEFAULT_TIMEOUT_MILLISECONDS = 90_000;

const [serverConfig, toolCalls] = process.argv.slice(2).map((argument) => JSON.parse(argument));
const client = new Client({ name: "counterfoil-tests", version: "1" });
await client.connect(new StdioClientTransport(serverConfig));
const { tools } = await client.listTools();
const results = [];
for (const { timeout = DEFAULT_TIMEOUT_MILLISECONDS, ...toolCall } of toolCalls) {
  try {
    // With an `onprogress` callback, the SDK sends a progress token.
    results.push(await client.callTool(toolCall, { timeout, onprogress: () => {} }));
  } catch (error) {
    results.push({ thrown: error.message });
  }
}
await client.close();
process.stdout.write(JSON.stringify({ tools: tools.map(({ name }) => name).sort(), results }));
