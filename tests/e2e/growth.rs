//! Growth that matters, and growth that has a cap.
