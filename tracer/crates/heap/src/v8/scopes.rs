//! Contexts, which hold captured variables, and the `ScopeInfo`s that name them.

use super::{
    Class, Heap, Object,
    collections::TABLE_COUNTERS,
    heap::{ARRAY_HEADER, as_smi},
};
use std::ops::Range;

/// A context's slot `SCOPE_INFO_INDEX` (`src/objects/contexts.h`, as are the next two).
const CONTEXT_SCOPE_INFO: u64 = 16;
/// `PREVIOUS_INDEX`, the context around it.
const CONTEXT_PREVIOUS: u64 = 24;
/// `EXTENSION_INDEX`: a module context's module, and a native context's global object.
const CONTEXT_EXTENSION: u64 = 32;
/// The value of a `Cell` (`src/objects/cell.tq`), and of a `ContextCell`.
pub(super) const CELL_VALUE: u64 = 8;

/// `ScopeInfo::context_local_count` (`src/objects/scope-info.tq`, as are the next six).
const SCOPE_VARIABLE_COUNT: u64 = 24;
/// `ScopeInfo::position_info`, where it comes before the variables.
const SCOPE_RANGE: u64 = 32;
/// `ScopeFlags::has_saved_class_variable`.
const HAS_CLASS_VARIABLE: u32 = 1 << 10;
/// `ScopeFlags::function_variable`.
const HAS_FUNCTION_NAME: u32 = 3 << 12;
/// `ScopeFlags::has_inferred_function_name`.
const HAS_INFERRED_NAME: u32 = 1 << 14;
/// `ScopeFlags::has_context_extension_slot`.
const HAS_EXTENSION: u32 = 1 << 26;
/// `ScopeFlags::scope_type`.
const SCOPE_TYPE: u32 = 15;
/// From this many variables on, their names are in a hash table
/// (`kScopeInfoMaxInlinedLocalNamesSize` in `src/common/globals.h`).
const MAX_INLINE_NAMES: u64 = 75;
/// A higher count is taken for garbage.
const MAX_VARIABLES: u64 = 1 << 17;
/// A longer name is cut, since the target chooses its length.
const MAX_NAME_UNITS: usize = 200;
/// `SourceTextModuleInfo::kRegularExportsIndex` (`src/objects/source-text-module.h`). That array
/// has a name, a cell index and the export names for each exported variable.
const REGULAR_EXPORTS: u64 = 2;

/// What a context was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScopeKind {
    Block,
    Function,
    Module,
    Native,
    Other,
}

/// A parsed `ScopeInfo`.
#[derive(Clone, Copy)]
pub struct Scope {
    pub info: Object,
    flags: u32,
    count: u64,
    names_at: u64,
}

impl Scope {
    /// The index of the first variable's slot in a context.
    fn first_slot(&self) -> u64 {
        if self.flags & HAS_EXTENSION == 0 { 2 } else { 3 }
    }

    pub(super) fn slots(&self) -> u64 {
        self.first_slot() + self.count
    }

    /// The offset of what follows the variables: function name, inferred name, range.
    fn tail(&self) -> u64 {
        let names = if self.count < MAX_INLINE_NAMES { self.count } else { 1 };
        self.names_at + 8 * (names + self.count + u64::from(self.flags & HAS_CLASS_VARIABLE != 0))
    }

    fn inferred_name_at(&self) -> u64 {
        self.tail() + if self.flags & HAS_FUNCTION_NAME == 0 { 0 } else { 16 }
    }

    fn after_names(&self) -> u64 {
        self.inferred_name_at() + if self.flags & HAS_INFERRED_NAME == 0 { 0 } else { 8 }
    }
}

impl Heap {
    /// The types of `Context`'s subclasses are numbered in the order of their names
    /// (`src/objects/contexts.tq`).
    pub fn scope_kind(&self, context: Object) -> Option<ScopeKind> {
        let kind = match context.instance_type.wrapping_sub(self.layout.types.first_context) {
            1 => ScopeKind::Block,
            5 => ScopeKind::Function,
            6 => ScopeKind::Module,
            7 => ScopeKind::Native,
            _ => ScopeKind::Other,
        };
        (self.class(context) == Class::Context).then_some(kind)
    }

    pub fn outer_context(&self, context: Object) -> Option<Object> {
        self.child(context, CONTEXT_PREVIOUS).filter(|&outer| self.class(outer) == Class::Context)
    }

    pub fn global_object(&self, native_context: Object) -> Option<Object> {
        self.typed_child(native_context, CONTEXT_EXTENSION, self.layout.types.global_object)
    }

    pub fn scope_of(&self, context: Object) -> Option<Scope> {
        self.scope_kind(context)?;
        self.scope(self.child(context, CONTEXT_SCOPE_INFO)?)
    }

    pub(super) fn scope(&self, info: Object) -> Option<Scope> {
        let layout = &self.layout;
        if info.instance_type != layout.types.scope_info {
            return None;
        }
        let flags = self.u32_field(info, layout.scope_flags)?;
        let count =
            self.count(info, SCOPE_VARIABLE_COUNT).filter(|&count| count <= MAX_VARIABLES)?;
        let has_count =
            layout.module_scope_has_count && flags & SCOPE_TYPE == layout.module_scope_type;
        Some(Scope {
            info,
            flags,
            count,
            names_at: layout.scope_first_variable + 8 * u64::from(has_count),
        })
    }

    /// The source range of a function or module scope, in UTF-16 units.
    pub fn scope_range(&self, scope: &Scope) -> Option<Range<u32>> {
        let at = if self.layout.scope_range_first { SCOPE_RANGE } else { scope.after_names() };
        let position = |at| u32::try_from(self.count(scope.info, at)?).ok();
        Some(position(at)?..position(at + 8)?)
    }

    pub fn scope_function_name(&self, scope: &Scope) -> Option<String> {
        let name = |flag, at| {
            let name =
                (scope.flags & flag != 0).then(|| self.string_at(scope.info, at, MAX_NAME_UNITS));
            name.flatten()
                .filter(|name| !name.is_empty())
                .map(|name| skillspy_event::redact::function_name(&name))
        };
        name(HAS_FUNCTION_NAME, scope.tail())
            .or_else(|| name(HAS_INFERRED_NAME, scope.inferred_name_at()))
    }

    /// Each variable's name and slot index, without V8's own such as `this` and `.generator_object`.
    pub fn variables(&self, scope: &Scope) -> Option<Vec<(String, u64)>> {
        let mut variables = Vec::new();
        if scope.count < MAX_INLINE_NAMES {
            for index in 0..scope.count {
                let name =
                    self.string_at(scope.info, scope.names_at + 8 * index, MAX_NAME_UNITS)?;
                variables.push((name, scope.first_slot() + index));
            }
        } else {
            let table = self.child(scope.info, scope.names_at)?;
            for at in (TABLE_COUNTERS..self.length(table)?.min(8 * MAX_VARIABLES).saturating_sub(1))
                .step_by(2)
            {
                let name = self.object(self.element(table, at)?);
                let name = name.and_then(|name| self.string(name, MAX_NAME_UNITS));
                if let (Some(name), Some(index)) = (name, as_smi(self.element(table, at + 1)?)) {
                    variables.push((name, scope.first_slot() + u64::try_from(index).ok()?));
                }
            }
            variables.sort_unstable_by_key(|variable| variable.1);
        }
        variables.retain(|(name, _)| !name.starts_with(['.', '#']) && name != "this");
        Some(variables)
    }

    /// The address of the word that holds a context's variable.
    pub fn variable_slot(&self, context: Object, index: u64) -> Option<u64> {
        if index >= self.length(context)? {
            return None;
        }
        let cell = self.object(self.element(context, index)?);
        Some(match cell.filter(|cell| Some(cell.instance_type) == self.layout.types.context_cell) {
            Some(cell) => cell.address - 1 + CELL_VALUE,
            None => context.address - 1 + ARRAY_HEADER + 8 * index,
        })
    }

    /// An ES module's exported variables, which live in cells: the local name and index of each.
    pub fn exports(&self, scope: &Scope) -> Option<Vec<(String, u64)>> {
        // The range and the outer scope may come first.
        let mut candidates =
            (0..4).filter_map(|word| self.child(scope.info, scope.after_names() + 8 * word));
        let module_info = candidates.find(|&found| self.class(found) == Class::Table)?;
        let entries = self.object(self.element(module_info, REGULAR_EXPORTS)?)?;
        let exports = (0..self.length(entries)?.min(MAX_VARIABLES) / 3).map(|entry| {
            let name =
                self.string(self.object(self.element(entries, 3 * entry)?)?, MAX_NAME_UNITS)?;
            let index = as_smi(self.element(entries, 3 * entry + 1)?)?.checked_sub(1)?;
            let name = if name.starts_with(['.', '*']) { "default".to_owned() } else { name };
            Some((name, u64::try_from(index).ok()?))
        });
        exports.collect()
    }

    /// The address of the word that holds an exported variable.
    pub fn export_slot(&self, module_context: Object, index: u64) -> Option<u64> {
        let types = &self.layout.types;
        let module = self.typed_child(module_context, CONTEXT_EXTENSION, types.module)?;
        let cells = self.child(module, self.layout.module_exports)?;
        let cell =
            self.object(self.element(cells, index).filter(|_| Some(index) < self.length(cells))?)?;
        (cell.instance_type == types.cell).then(|| cell.address - 1 + CELL_VALUE)
    }
}
