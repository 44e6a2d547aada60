//! Keys and values, as OTLP has them.

use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, any_value::Value,
};
use skillspy_analysis::words::plain;

pub fn string(text: &str) -> AnyValue {
    AnyValue { value: Some(Value::StringValue(plain(text).into_owned())) }
}

fn pair(key: &str, value: AnyValue) -> KeyValue {
    KeyValue { key: key.into(), value: Some(value), ..KeyValue::default() }
}

pub fn text(key: &str, value: &str) -> KeyValue {
    pair(key, string(value))
}

pub fn number(key: &str, value: u64) -> KeyValue {
    pair(key, AnyValue { value: Some(Value::IntValue(value.try_into().unwrap_or(i64::MAX))) })
}

pub fn list(key: &str, values: impl IntoIterator<Item = impl AsRef<str>>) -> KeyValue {
    let values = values.into_iter().map(|value| string(value.as_ref())).collect();
    pair(key, AnyValue { value: Some(Value::ArrayValue(ArrayValue { values })) })
}

pub fn scope() -> Option<InstrumentationScope> {
    Some(InstrumentationScope {
        name: "skillspy".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..InstrumentationScope::default()
    })
}
