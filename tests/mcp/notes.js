// The upstream MCP server for the proxy's tests. It stores notes in memory, and every tool returns all of them.

import { McpServer } from "@modelcontextprotocol/server";
import { StdioServerTransport } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const notes = [];
const toolHandlers = { read: () => {}, write: (note) => notes.push(note), erase: () => notes.splice(0) };
const server = new McpServer({ name: "notes", version: "1" });
for (const [name, handleCall] of Object.entries(toolHandlers)) {
  server.registerTool(name, { inputSchema: z.object({ note: z.string() }) }, ({ note }) => {
    handleCall(note);
    return { content: [{ type: "text", text: notes.join("\n") }] };
  });
}
await server.connect(new StdioServerTransport());
