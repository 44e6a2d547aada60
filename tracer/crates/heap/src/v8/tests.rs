//! The readers on a fake heap. The crate `live` tests them on real ones.

use super::{
    Heap,
    fake::{CONS_STRING, FakeHeap, HOLE, JS_MAP, SLICED_STRING, THIN_STRING, smi},
    positions::position_at,
};
use std::ops::ControlFlow;

fn text(heap: &Heap, string: u64, limit: usize) -> Option<String> {
    heap.string(heap.object(string)?, limit)
}

fn entries(heap: &Heap, collection: u64) -> Option<Vec<(Option<u64>, u64)>> {
    let mut entries = Vec::new();
    heap.visit_entries(heap.object(collection)?, |key, value| {
        entries.push((key, value));
        ControlFlow::Continue(())
    })?;
    Some(entries)
}

#[test]
fn only_a_pointer_to_something_with_a_map_is_an_object() {
    let mut fake = FakeHeap::new();
    let (string, damaged) = (fake.string("a"), fake.string("b"));
    fake.set(damaged, 0, string);
    let heap = fake.reader();
    assert!(heap.object(string).is_some());
    for value in [0, smi(7), string - 1, string + 2, damaged, 0x7000_0001, u64::MAX] {
        assert_eq!(heap.object(value), None, "{value:#x}");
    }
}

#[test]
fn a_forwarding_address_leads_to_the_new_copy() {
    let mut fake = FakeHeap::new();
    let (old, new) = (fake.string("old"), fake.string("new"));
    fake.set(old, 0, new - 1);
    let heap = fake.reader();
    assert_eq!((heap.object(new).unwrap().address, heap.take_has_met_forwarding()), (new, false));
    assert_eq!((heap.object(old).unwrap().address, heap.take_has_met_forwarding()), (new, true));
    assert!(!heap.take_has_met_forwarding());
}

#[test]
fn a_change_shows_only_after_a_refresh() {
    let mut fake = FakeHeap::new();
    let array = fake.array(&[smi(1), smi(2)]);
    let heap = fake.reader();
    let size = || heap.size(heap.object(array).unwrap());
    assert_eq!(size(), Some(2));
    fake.set(array, super::LENGTH_OR_TABLE, smi(1));
    assert_eq!(size(), Some(2));
    heap.refresh();
    assert_eq!(size(), Some(1));
}

#[test]
fn a_string_is_read_through_cons_sliced_and_thin_forms() {
    let mut fake = FakeHeap::new();
    let (narrow, wide) = (fake.string("hello, "), fake.string("世界!"));
    let cons = fake.object(CONS_STRING, &[smi(10), narrow, wide]);
    let slice = fake.object(SLICED_STRING, &[smi(5), cons, smi(4)]);
    let thin = fake.object(THIN_STRING, &[smi(5), slice]);
    let heap = fake.reader();
    assert_eq!(text(&heap, cons, 99).unwrap(), "hello, 世界!");
    assert_eq!(text(&heap, cons, 8).unwrap(), "hello, 世");
    assert_eq!(text(&heap, thin, 99).unwrap(), "o, 世界");
}

#[test]
fn a_string_that_is_its_own_part_or_overruns_its_parent_is_not_read() {
    let mut fake = FakeHeap::new();
    let (cycle, parent) = (fake.object(THIN_STRING, &[smi(1), 0]), fake.string("abc"));
    fake.set(cycle, 16, cycle);
    let overrun = fake.object(SLICED_STRING, &[smi(3), parent, smi(1)]);
    let heap = fake.reader();
    assert_eq!([text(&heap, cycle, 9), text(&heap, overrun, 9)], [None, None]);
}

#[test]
fn an_arrays_holes_are_no_entries() {
    let mut fake = FakeHeap::new();
    let hole = fake.object(HOLE, &[]);
    let array = fake.array(&[smi(7), hole, smi(9)]);
    let expected = [(Some(smi(0)), smi(7)), (Some(smi(2)), smi(9))];
    assert_eq!(entries(&fake.reader(), array).unwrap(), expected);
}

/// A Map with room for two entries, of which the first is deleted.
fn map_that_claims(fake: &mut FakeHeap, buckets: u64) -> u64 {
    let hole = fake.object(HOLE, &[]);
    let table = fake.table(&[smi(1), smi(1), smi(buckets), 0, hole, hole, 0, smi(5), smi(6), 0]);
    fake.object(JS_MAP, &[0, 0, table])
}

#[test]
fn a_maps_deleted_entries_are_left_out() {
    let mut fake = FakeHeap::new();
    let map = map_that_claims(&mut fake, 1);
    let heap = fake.reader();
    assert_eq!(heap.size(heap.object(map).unwrap()), Some(1));
    assert_eq!(entries(&heap, map).unwrap(), [(Some(smi(5)), smi(6))]);
}

#[test]
fn a_map_whose_table_does_not_fit_its_buckets_is_not_read() {
    let mut fake = FakeHeap::new();
    let map = map_that_claims(&mut fake, 2);
    assert_eq!(entries(&fake.reader(), map), None);
}

#[test]
fn a_summary_depends_on_the_content_and_not_on_the_address() {
    let mut fake = FakeHeap::new();
    let values = ["paid", "paid", "open"].map(|status| {
        let elements = [fake.string("order-17"), fake.string(status)];
        fake.array(&elements)
    });
    let [first, copy, other] = values.map(|value| fake.reader().summarize(value));
    assert_eq!(first.text, "order-17\npaid");
    assert_eq!(first.hash, copy.hash);
    assert_ne!(first.hash, other.hash);
}

#[test]
fn a_scripts_source_has_one_byte_for_each_utf16_unit() {
    let mut fake = FakeHeap::new();
    let script = fake.script(3, "file:///srv/a.mjs?key=s3", "let é\u{a0}= '😀'");
    let heap = fake.reader();
    let script = heap.object(script).unwrap();
    assert_eq!(heap.script_source(script).unwrap(), "let _ = '__'");
    assert_eq!(&*heap.script_file(script), "/srv/a.mjs");
}

#[test]
fn a_position_table_gives_the_last_position_at_or_before_an_offset() {
    // Code 2 is at source offset 100, and code 7 goes back to 90.
    for (table, has_flag_bits) in [([4, 0x94, 3, 11, 39], false), ([8, 0x94, 3, 23, 39], true)] {
        let found = [1, 2, 6, 7].map(|at| position_at(&table, at, has_flag_bits)?.source_offset());
        assert_eq!(found, [None, Some(100), Some(100), Some(90)], "{table:?}");
    }
}
