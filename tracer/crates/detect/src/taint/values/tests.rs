//! Finding values, and who owns them.

use super::*;
use proptest::prelude::*;
use skillspy_testing::{request_by, seeded};

#[test]
fn a_piece_of_a_longer_word_or_value_is_no_match() {
    let mut values = Values::default();
    values.claim("ann", Class::Identity, &request_by("ann"));
    values.add("order-1001", Class::Sent, &request_by("ann"));
    values.add("note for ann", Class::Sent, &request_by("bob"));
    assert_eq!(values.find_texts("annual order-10012"), []);
    assert_eq!(values.find_texts("a note for ann"), ["note for ann".into()]);
    assert_eq!(values.find_texts("user_ann:order-1001").len(), 2);
}

#[test]
fn sending_back_what_was_given_does_not_make_it_public() {
    let mut values = Values::default();
    values.add("secret-1", Class::Sent, &request_by("ann"));
    values.give("secret-1", &request_by("bob"));
    values.obtain("secret-1", &request_by("bob"));
    assert!(values.get("secret-1").unwrap().is_foreign_to(&"cy".into()));
    values.obtain("secret-1", &request_by("cy"));
    assert!(values.get("secret-1").unwrap().is_public);
}

#[test]
fn a_value_that_others_pushed_out_is_still_its_owners() {
    let mut values = Values::default();
    values.add("a private sentence", Class::Sent, &request_by("ann"));
    for number in 0..2 * MAX_VALUES {
        values.add(&format!("value-{number:06}"), Class::Sent, &request_by("bob"));
    }
    assert!(values.get("a private sentence").is_none());
    assert_eq!(values.find_texts("It was a private sentence, and value-000004.").len(), 2);
    assert_eq!(&**values.get("a private sentence").unwrap().owner(), "ann");
    assert_eq!(values.take_evicted(), 0);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_value_is_found_in_any_text(value in ".{8,260}", before in ".{0,20}", after in ".{0,20}") {
        let mut values = Values::default();
        values.add(&value, Class::Sent, &request_by("ann"));
        let found = values.find(&format!("{before} {value} {after}")).len();
        prop_assert!(found == 1 || value.len() > MAX_VALUE_BYTES);
    }
}
