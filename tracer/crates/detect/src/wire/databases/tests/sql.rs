use super::*;
use crate::wire::databases::{
    reader::Asked,
    sql::{Dialect, parse},
};

/// The parameters are `a`, `b` and `c`.
fn asked(sql: &str, dialect: Dialect) -> Vec<Asked> {
    let parameters = ["a", "b", "c"].map(|value| Some(value.to_owned()));
    let origin = Origin { at_ns: 0, context: None };
    parse(sql.as_bytes(), dialect, false).iter().map(|it| it.bind(&parameters, origin)).collect()
}

fn check(dialect: Dialect, cases: &[(&str, &str)]) {
    let in_words = |Asked { shape, effect, slots, .. }: &Asked| {
        format!("{shape} {effect:?} [{}]", slots_in_words(&slots.items))
    };
    let found = cases.iter().map(|(sql, _)| {
        (*sql, asked(sql, dialect).iter().map(in_words).collect::<Vec<_>>().join("; "))
    });
    let wrong: Vec<_> = found.zip(cases).filter(|(found, case)| found.1 != case.1).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn compared_values_are_named_after_their_columns() {
    check(
        Dialect::Postgres,
        &[
            (
                "SELECT * FROM t WHERE x = $1 AND y='it''s' OR z >= -1.5",
                "SELECT t Read [t.x=a, t.y=it's, t.z=-1.5]",
            ),
            (
                "select 1 from t where false",
                &format!(
                    "SELECT t Read [{}=1]",
                    asked("select 2 from t where false", Dialect::Postgres)[0].slots.items[0].name
                ),
            ),
            (
                "select * from t where id in ($1, $2) and $3 = any(members)",
                "SELECT t Read [t.id=a, t.id=b, t.members=c]",
            ),
            (
                "select * from t where lower(mail) like lower($1::text) and n between 1 and 2",
                "SELECT t Read [t.mail=a, t.n=1, t.n=2]",
            ),
            (
                "select * from t a join u as b on b.k = $1, v where a.k = $2 and v.k = $3",
                "SELECT t Read [u.k=a, t.k=b, v.k=c]",
            ),
            (
                "select extract(year from d) from t where id in (select id from u where k = $1) and k = $2",
                "SELECT t Read [u.k=a, t.k=b]",
            ),
            (
                r#"SELECT "acme"."Order"."id" FROM "acme"."Order" WHERE ("acme"."Order"."org" = $1)"#,
                "SELECT Order Read [schema=acme, Order.org=a]",
            ),
            (
                "select * from t where k = $1 union select * from u where k = $2",
                "SELECT t Read [t.k=a, u.k=b]",
            ),
            (
                "with mine as (select * from t where k = $1) select * from mine",
                "SELECT t Read [t.k=a]",
            ),
            (
                "select * from t where doc->>'org' = $1 and k = current_setting('app.k')",
                "SELECT t Read [t.doc.org=a]",
            ),
            (
                "select * from orders_417 /* from /* x */ y */ where k = $q$a;b$q$ -- from z",
                "SELECT orders_* Read [orders_*=orders_417, orders_*.k=a;b]",
            ),
        ],
    );
}

#[test]
fn inserted_and_assigned_values_are_stored() {
    check(
        Dialect::Postgres,
        &[
            (
                "insert into t (x, y) values ($1, lower($2)), (E'\\'', default)",
                "INSERT t Write [t.x:=a, t.y:=b, t.x:=']",
            ),
            (
                "insert into t (x, y) select $1, $2 from u where k = $3",
                "INSERT t Write [t.x:=a, t.y:=b, u.k=c]",
            ),
            (
                "insert into t values ($1) on conflict (x) do update set y = $2 where t.k = $3",
                "INSERT t Write [t.1:=a, t.y:=b, t.k=c]",
            ),
            (
                "update t set x = x || $1, y = $2 where k = $3",
                "UPDATE t Write [t.x:=a, t.y:=b, t.k=c]",
            ),
            (
                "with old as (delete from t where k = $1 returning *) select * from old",
                "DELETE t Write [t.k=a]",
            ),
        ],
    );
    check(
        Dialect::Mysql,
        &[
            (
                "INSERT INTO `t` SET `x` = 'a\\'b', y = \"c\" # from u",
                "INSERT t Write [t.x:=a'b, t.y:=c]",
            ),
            (
                "insert into t (x) values (?) on duplicate key update y = ?",
                "INSERT t Write [t.x:=a, t.y:=b]",
            ),
        ],
    );
}

#[test]
fn settings_and_transactions_have_their_effects() {
    check(
        Dialect::Postgres,
        &[
            (
                "set app.tenant = 7; SET LOCAL ROLE ann;",
                "SET app.tenant Set [app.tenant~7]; SET role SetLocal [role~ann]",
            ),
            (
                "set session search_path to acme, public",
                "SET search_path Set [search_path~acme, public]",
            ),
            ("set session authorization 'ann'", "SET role Set [role~ann]"),
            (
                "set role none; reset app.k",
                r#"SET role Reset(Some("role")) []; RESET app.k Reset(Some("app.k")) []"#,
            ),
            ("discard all", "DISCARD ALL Reset(None) []"),
            (
                "select pg_catalog.set_config('app.k', $1::text, false)",
                "SELECT set_config Set [app.k~a]",
            ),
            (
                "select set_config($1, $2, true), set_config('role', $3, true)",
                "SELECT set_config SetLocal [a~b, role~c]",
            ),
            (
                "select set_config('app.k', '', false)",
                r#"SELECT set_config Reset(Some("app.k")) []"#,
            ),
            (
                "begin; set transaction read only; rollback to s; end",
                "BEGIN Begin []; SET Other []; ROLLBACK Other []; END End []",
            ),
            ("alter role ann password 'hush'; hush", "ALTER Other []; OTHER Other []"),
        ],
    );
    check(
        Dialect::Mysql,
        &[
            ("use `acme`", "USE Set [database~acme]"),
            (
                "set @tenant = ?, @@session.time_zone = '+00:00'",
                "SET tenant Set [@tenant~a, time_zone~+00:00]",
            ),
            ("set password = 'hush'", "SET Other []"),
        ],
    );
}

#[test]
fn statements_that_differ_only_in_values_have_one_number() {
    let number = |sql| asked(sql, Dialect::Postgres)[0].statement;
    assert_eq!(
        number("select x from a.t where k in (1, 2)"),
        number("SELECT x FROM b.t WHERE k IN ($1)")
    );
    assert_ne!(number("select x from t where k = 1"), number("select y from t where k = 1"));
}
