//! State behind nested Maps, Proxies and private fields.
