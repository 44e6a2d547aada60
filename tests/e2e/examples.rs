//! Servers with no authentication, each with a fault and with its fix.
