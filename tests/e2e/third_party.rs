//! Popular MCP servers from npm, driven as three users.
