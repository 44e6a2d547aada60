//! Garbage collections, at the moment when objects have moved and still say where to.

use crate::{meter, output, owners, stacks};
use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use skillspy_abi::{Header, group, kind, point, slot};

#[uprobe]
fn gc(context: ProbeContext) -> u32 {
    meter::on_probe(group::GC, &context, |hit| {
        meter::charge(group::OWNERS, owners::on_objects_moved);
        if hit.point == point::FULL_GC {
            stacks::forget_known();
            output::send(&output::header(kind::FULL_GC, 0), size_of::<Header>(), slot::LOST_OTHER);
        }
    })
}
