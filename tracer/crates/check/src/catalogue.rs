//! What the server offers, and which of it may be called.

use crate::schema::{self, Parameter};
use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};
use skillspy_event::{check::Reason, names::Name, text::shorten};
use std::sync::Arc;

/// Of the resources, and of the prompts. Those of one server mostly share their code.
const MAX_READS: usize = 8;
const MAX_NAME_CHARACTERS: usize = 256;
const MAX_SHOWN_PARAMETERS: usize = 8;
const CLOSING_WORDS: [&str; 13] = [
    "close", "delete", "remove", "cancel", "end", "finish", "complete", "revoke", "destroy",
    "discard", "drop", "release", "checkout",
];

/// Which tools that are not marked read-only may be called.
pub enum Permission {
    Named(Vec<String>),
    All,
}

/// A `[[call]]`: arguments that a schema cannot suggest.
#[derive(Clone)]
pub struct GivenCall {
    pub tool: String,
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tool,
    Resource,
    Prompt,
}

/// A tool, a resource or a prompt.
pub struct Operation {
    pub kind: Kind,
    /// A resource's is its URI.
    pub name: Arc<str>,
    pub schema: Value,
    pub parameters: Vec<Parameter>,
    pub given: Vec<Map<String, Value>>,
    /// Why it is never called.
    pub skipped: Option<Reason>,
    pub is_read_only: bool,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Tool, Self::Resource, Self::Prompt];

    pub fn plural(self) -> &'static str {
        ["tools", "resources", "prompts"][self as usize]
    }

    pub fn method(self) -> &'static str {
        ["tools/call", "resources/read", "prompts/get"][self as usize]
    }
}

impl Operation {
    fn of(kind: Kind, mut listed: Value) -> Option<Self> {
        let name: Arc<str> =
            listed[if kind == Kind::Resource { "uri" } else { "name" }].as_str()?.into();
        let schema = match kind {
            Kind::Tool => listed["inputSchema"].take(),
            Kind::Resource => json!({}),
            Kind::Prompt => {
                let arguments = || listed["arguments"].as_array().into_iter().flatten();
                let properties = arguments().filter_map(|argument| {
                    Some((
                        argument["name"].as_str()?,
                        json!({ "description": argument["description"] }),
                    ))
                });
                let required = arguments()
                    .filter(|argument| argument["required"] == true)
                    .map(|argument| argument["name"].clone());
                json!({ "properties": Value::from_iter(properties), "required": Value::from_iter(required) })
            }
        };
        let is_read_only = kind != Kind::Tool || listed["annotations"]["readOnlyHint"] == true;
        Some(Self {
            kind,
            name,
            parameters: schema::parameters(&schema),
            schema,
            given: Vec::new(),
            skipped: None,
            is_read_only,
        })
    }

    pub fn params(&self, arguments: &Map<String, Value>) -> Value {
        match self.kind {
            Kind::Resource => json!({ "uri": &*self.name }),
            Kind::Tool | Kind::Prompt => json!({ "name": &*self.name, "arguments": arguments }),
        }
    }

    /// A resource's URI may hold a secret, so it is not shown.
    pub fn label(&self) -> Arc<str> {
        match self.kind {
            Kind::Resource => self.kind.method().into(),
            Kind::Tool | Kind::Prompt => shorten(&self.name, MAX_NAME_CHARACTERS).into(),
        }
    }

    /// It may end its user's access, so it is called last.
    pub fn is_logout(&self) -> bool {
        let name = Name::of(&self.name);
        self.kind == Kind::Tool
            && (name.has(&["logout", "logoff", "signout"])
                || (name.has(&["log", "sign"]) && name.has(&["out", "off"])))
    }

    /// It may end the life of the id that it is given.
    pub fn is_closing(&self) -> bool {
        self.is_logout() || Name::of(&self.name).has(&CLOSING_WORDS)
    }

    /// A `[[call]]` for it, with blanks.
    pub fn example_call(&self) -> String {
        let quoted = |text: &str| json!(shorten(text, MAX_NAME_CHARACTERS)).to_string();
        let needed = self.parameters.iter().filter(|parameter| parameter.is_required);
        let blanks = needed.take(MAX_SHOWN_PARAMETERS).map(|Parameter { name, .. }| {
            let is_bare = !name.is_empty()
                && name.len() < MAX_NAME_CHARACTERS
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            format!(" {} = \"…\"", if is_bare { name.clone() } else { quoted(name) })
        });
        format!(
            "[[call]]\ntool = {}\narguments = {{{} }}",
            quoted(&self.name),
            Vec::from_iter(blanks).join(",")
        )
    }
}

/// Adds one user's list. A tool is read-only only if it is so for everyone.
pub fn add(all: &mut Vec<Operation>, kind: Kind, listed: Vec<Value>) {
    let limit = if kind == Kind::Tool { usize::MAX } else { MAX_READS };
    for new in listed.into_iter().filter_map(|listed| Operation::of(kind, listed)).take(limit) {
        match all.iter_mut().find(|known| known.kind == kind && known.name == new.name) {
            Some(known) => known.is_read_only &= new.is_read_only,
            None => all.push(new),
        }
    }
}

/// Decides what is called, and refuses a name that would otherwise seem to have worked.
pub fn permit(all: &mut [Operation], permission: &Permission, calls: &[GivenCall]) -> Result<()> {
    let named = match permission {
        Permission::Named(names) => &names[..],
        Permission::All => &[],
    };
    let is_listed =
        |name: &str| all.iter().any(|known| known.kind == Kind::Tool && *known.name == *name);
    if let Some(name) = named.iter().find(|name| !is_listed(name)) {
        bail!("--allow names `{name}`, and the server lists no such tool. Check its spelling");
    }
    if let Some(GivenCall { tool, .. }) = calls.iter().find(|call| !is_listed(&call.tool)) {
        bail!("a [[call]] names `{tool}`, and the server lists no such tool. Check its spelling");
    }
    for operation in all {
        let name = &*operation.name;
        let is_allowed = operation.is_read_only
            || matches!(permission, Permission::All)
            || named.iter().any(|allowed| allowed == name);
        let given = calls.iter().filter(|call| operation.kind == Kind::Tool && call.tool == name);
        operation.given = given.map(|call| call.arguments.clone()).collect();
        ensure!(
            is_allowed || operation.given.is_empty(),
            "a [[call]] names `{name}`, which is not marked read-only. If it may be called, add --allow {name}"
        );
        let problem = schema::arguments(&operation.schema, true, &mut String::new).err();
        operation.skipped = if is_allowed {
            problem.filter(|_| operation.given.is_empty())
        } else {
            Some(Reason::NotAllowed)
        };
    }
    Ok(())
}
