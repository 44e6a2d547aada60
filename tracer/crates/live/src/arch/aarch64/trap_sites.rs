//! Functions that the tracer probes in itself, to time the two ways in which the kernel gets past a uprobe.

/// Starts with an instruction that the kernel simulates.
#[unsafe(naked)]
pub extern "C" fn emulated() {
    // SAFETY: it changes no register, and returns.
    std::arch::naked_asm!("b 2f", "2:", "ret")
}

/// Starts with an instruction that the kernel must single-step.
#[unsafe(naked)]
pub extern "C" fn stepped() {
    // SAFETY: a caller expects nothing of x1.
    std::arch::naked_asm!("mov x1, x0", "ret")
}
