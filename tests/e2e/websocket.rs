//! MCP over WebSocket.
