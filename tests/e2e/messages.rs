//! Leaks through the MCP messages that are no tool results.
