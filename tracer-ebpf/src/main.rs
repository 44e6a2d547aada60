//! The kernel side of skillspy: one program for each probe group.
//!
//! One loaded copy traces one thread: the target's main thread, or a Worker. All state belongs to that
//! thread, and only its hits touch it. It runs one program at a time (perf events fire in user mode
//! only), which is why the state needs no locks.
#![no_std]
#![no_main]

mod accesses;
mod arch;
mod arrival;
mod bpf;
mod bulk;
mod elsewhere;
mod gc;
mod http2;
mod layout;
mod map_entry;
mod meter;
mod output;
mod owners;
mod parse;
mod stacks;
mod streams;
mod target;
mod threads;
mod wire;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
