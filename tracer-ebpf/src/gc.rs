//! Garbage collections, at the moment when objects have moved and still say where to.

use crate::{
    abi::{Header, kind, point, slot},
    bpf::Hit,
    output, owners,
};
use aya_ebpf::{macros::uprobe, programs::ProbeContext};

#[uprobe]
fn gc(context: ProbeContext) -> u32 {
    let Some(hit) = Hit::in_main_thread(&context) else {
        return 0;
    };
    owners::on_objects_moved();
    if hit.point == point::FULL_GC {
        output::send(&output::header(kind::FULL_GC, 0), size_of::<Header>(), slot::LOST_OTHER);
    }
    0
}
