//! Leaks that the wire decides, and correct servers that look like them.
