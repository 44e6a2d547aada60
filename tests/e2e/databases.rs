//! Calls to real Postgres, Redis, MySQL and MongoDB servers.
