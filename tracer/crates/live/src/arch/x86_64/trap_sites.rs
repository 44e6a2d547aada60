//! Functions that the tracer probes in itself, to time the two ways in which the kernel gets past a uprobe.

/// Starts with an instruction that the kernel emulates.
#[unsafe(naked)]
pub extern "C" fn emulated() {
    // SAFETY: it restores the one register that it touches, and returns.
    std::arch::naked_asm!("push rbx", "pop rbx", "ret")
}

/// Starts with an instruction that the kernel must single-step.
#[unsafe(naked)]
pub extern "C" fn stepped() {
    // SAFETY: a caller expects nothing of rax.
    std::arch::naked_asm!("mov rax, rdi", "ret")
}
