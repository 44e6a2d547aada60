use super::clients::{SEEDS, replay};
use super::*;
use crate::wire::databases::sql::{Dialect, parse};
use proptest::prelude::*;
use skillspy_testing::seeded;

#[test]
fn each_seed_is_read_whole_also_a_byte_at_a_time() {
    for steps in SEEDS.iter() {
        let (whole, split) = (replay(steps, &[]), replay(steps, &Vec::from_iter(0..1000)));
        assert!(whole.calls.len() > 20 && whole.gaps.is_empty(), "{:?}", whole.gaps);
        assert_eq!(whole.calls, split.calls);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..seeded() })]

    #[test]
    fn any_split_gives_the_same_calls(seed in 0..6usize, cuts in prop::collection::vec(any::<usize>(), 1..6)) {
        let (whole, split) = (replay(&SEEDS[seed], &[]), replay(&SEEDS[seed], &cuts));
        prop_assert_eq!((whole.calls, whole.gaps), (split.calls, split.gaps));
    }

    #[test]
    fn damage_leaves_other_connections_alone_and_nothing_behind(
        seed in 0..6usize,
        damage in prop::collection::vec(any::<(usize, usize, u8)>(), 1..40),
    ) {
        let mut steps = SEEDS[seed].clone();
        for (step, at, byte) in damage {
            let bytes = &mut steps[step % SEEDS[seed].len()].2;
            let at = at % bytes.len();
            bytes[at] = byte;
        }
        let mut trace = replay(&steps, &[]);
        for stream in 0..=u8::MAX {
            trace.observe(Activity::Closed { stream: stream.into() });
        }
        prop_assert_eq!(trace.databases.buffered(), 0);
        trace.write(redis::command("GET order:7"));
        trace.read("$2\r\nok\r\n");
        prop_assert_eq!(trace.lines().pop().unwrap(), "GET order:* Read [order:* 0=order, order:* 1=7] ok");
    }

    #[test]
    fn no_string_in_sql_reaches_a_shape(
        words in prop::collection::vec(
            "select|insert|into|update|set|from|where|values|with|as|set_config|use|t|[(),;.=\\[]|::|->>|\\$1|\\?|-7|é|'hush'",
            0..40,
        ),
        is_mysql: bool,
    ) {
        let dialect = if is_mysql { Dialect::Mysql } else { Dialect::Postgres };
        for statement in parse(words.join(" ").as_bytes(), dialect, false) {
            let asked = statement.bind(&[Some("hush".into())], Origin { at_ns: 0, context: None });
            prop_assert!(!asked.shape.contains("hush"), "{}", asked.shape);
        }
    }

    #[test]
    fn any_text_is_at_most_as_many_statements_as_it_has_parts(sql in "[ -~é\n]{0,60}", is_mysql: bool) {
        let dialect = if is_mysql { Dialect::Mysql } else { Dialect::Postgres };
        prop_assert!(parse(sql.as_bytes(), dialect, false).len() <= sql.split(';').count());
    }
}
