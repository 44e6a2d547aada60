//! Faults in which no recognizable value crosses.
