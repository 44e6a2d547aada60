//! From a closure to its name, its script and the scope that it captured.

use super::{Class, Heap, Object};
use skillspy_event::redact;
use std::ops::Range;

/// A longer name is cut, since the target chooses its length.
const MAX_NAME_UNITS: usize = 200;
/// `SharedFunctionInfo::function_data` (`src/objects/shared-function-info.tq`, as are the next
/// two).
const SHARED_DATA: u64 = 8;
/// `UncompiledData::inferred_name`.
const UNCOMPILED_NAME: u64 = 8;
/// `UncompiledData::start_position`, which `end_position` follows. Each has 32 bits.
const UNCOMPILED_RANGE: u64 = 16;
/// `DebugInfo::script` (`src/objects/debug-objects.tq`). Where the field is `script_or_debug_info`,
/// a function that is being debugged or covered reaches its script this way.
const DEBUG_INFO_SCRIPT: u64 = 24;

impl Heap {
    fn closure(&self, function: Object) -> Option<Object> {
        self.layout.types.functions().contains(&function.instance_type).then_some(function)
    }

    /// A closure's `SharedFunctionInfo`, which all closures of one piece of source have in common.
    pub fn shared_of(&self, function: Object) -> Option<Object> {
        self.typed_child(
            self.closure(function)?,
            self.layout.function_shared,
            self.layout.types.shared,
        )
    }

    pub fn context_of(&self, function: Object) -> Option<Object> {
        let context = self.child(self.closure(function)?, self.layout.function_context)?;
        (self.class(context) == Class::Context).then_some(context)
    }

    /// `None` for built-in and native functions.
    pub fn script_of(&self, shared: Object) -> Option<Object> {
        let script_type = self.layout.types.script;
        let script_or_info = self.child(shared, self.layout.shared_script)?;
        match self.class(script_or_info) {
            _ if script_or_info.instance_type == script_type => Some(script_or_info),
            Class::Internal => self.typed_child(script_or_info, DEBUG_INFO_SCRIPT, script_type),
            _ => None,
        }
    }

    pub fn function_name(&self, shared: Object) -> Option<String> {
        let name = self.child(shared, self.layout.shared_name)?;
        match self.scope(name) {
            Some(scope) => self.scope_function_name(&scope),
            None => self
                .string(name, MAX_NAME_UNITS)
                .filter(|name| !name.is_empty())
                .map(|name| redact::function_name(&name)),
        }
    }

    /// Where a function is in its source, also one that has never run.
    pub fn function_extent(&self, shared: Object) -> Option<Range<u32>> {
        self.function_range(shared).or_else(|| {
            let uncompiled = self.child(shared, SHARED_DATA)?;
            self.string_length(self.child(uncompiled, UNCOMPILED_NAME)?)?;
            let range = self.u32_field(uncompiled, UNCOMPILED_RANGE)?
                ..self.u32_field(uncompiled, UNCOMPILED_RANGE + 4)?;
            let length = self.script_key(self.script_of(shared)?)?.source_length;
            (!range.is_empty() && u64::from(range.end) <= length).then_some(range)
        })
    }

    /// Where a compiled function is in its source.
    pub fn function_range(&self, shared: Object) -> Option<Range<u32>> {
        let scope = self.scope(self.child(shared, self.layout.shared_name)?)?;
        self.scope_range(&scope)
    }
}
