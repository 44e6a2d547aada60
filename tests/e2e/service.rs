//! A multi-tenant billing service, correct and with one fault at a time.
