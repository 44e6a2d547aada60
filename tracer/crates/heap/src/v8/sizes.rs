//! How many bytes an object takes, and which other data it keeps alive.

use super::{
    Class, Heap, Object, ScopeKind,
    heap::ARRAY_HEADER,
    objects::PROPERTIES,
    scopes::CELL_VALUE,
    strings::{self, CONTENT, EXTRA, Form},
};
use std::ops::Range;

/// `PropertyArray::LengthField`. The object's hash is in the bits above it
/// (`src/objects/property-array.h`).
pub(super) const PROPERTY_ARRAY_LENGTH: u64 = 0x3ff;
/// No object is larger, so a larger figure is garbage.
const MAX_OBJECT_BYTES: u64 = 1 << 36;

/// The size of one object, and the part of it that points to others.
pub struct Footprint {
    /// This includes the contents of a buffer or an external string.
    pub bytes: u64,
    /// The addresses of the words that may point to more data.
    pub references: Range<u64>,
}

impl Heap {
    /// For a closure and for what it keeps alive besides data: its scopes, and the cells in those.
    pub fn closure_footprint(&self, object: Object) -> Option<Footprint> {
        let fixed = || Some(8 * self.instance_words(object)?.0);
        let (bytes, references) = match self.class(object) {
            Class::Function if object.instance_type == self.layout.types.bound_function => {
                (fixed()?, PROPERTIES..fixed()?)
            }
            Class::Function => {
                (fixed()?, self.layout.function_context..self.layout.function_context + 8)
            }
            Class::Context
                if !matches!(self.scope_kind(object)?, ScopeKind::Native | ScopeKind::Module) =>
            {
                let bytes = ARRAY_HEADER + 8 * self.length(object)?;
                (bytes, ARRAY_HEADER..bytes)
            }
            Class::Internal if Some(object.instance_type) == self.layout.types.context_cell => {
                (fixed()?, CELL_VALUE..CELL_VALUE + 8)
            }
            _ => return None,
        };
        let base = object.address - 1;
        let references = base + references.start..base + references.end;
        (bytes <= MAX_OBJECT_BYTES).then_some(Footprint { bytes, references })
    }

    /// `None` for what is not data: functions, scopes, the global object and V8's own structures.
    pub fn footprint(&self, object: Object) -> Option<Footprint> {
        let types = &self.layout.types;
        let fixed = || Some(8 * self.instance_words(object)?.0);
        let array = |length: u64| ARRAY_HEADER + 8 * length;
        let (bytes, references) = match self.class(object) {
            Class::String => {
                let content = self.string_length(object)? * strings::unit_bytes(object);
                match strings::form(object)? {
                    Form::Sequential => ((CONTENT + content).next_multiple_of(8), 0..0),
                    Form::External => (fixed()? + content, 0..0),
                    Form::Cons => (fixed()?, CONTENT..EXTRA + 8),
                    Form::Sliced | Form::Thin => (fixed()?, CONTENT..EXTRA),
                }
            }
            Class::Number => (fixed()?, 0..0),
            Class::Table => {
                let bytes = array(self.length(object)?);
                (bytes, ARRAY_HEADER..bytes)
            }
            Class::Internal if object.instance_type == types.double_array => {
                (array(self.length(object)?), 0..0)
            }
            Class::Internal if object.instance_type == types.property_array => {
                let bytes = array(self.length(object)? & PROPERTY_ARRAY_LENGTH);
                (bytes, ARRAY_HEADER..bytes)
            }
            Class::ArrayBuffer => {
                (fixed()?.saturating_add(self.field(object, self.layout.buffer_byte_length)?), 0..0)
            }
            Class::View => (fixed()?, self.layout.view_buffer..self.layout.view_buffer + 8),
            Class::Array
            | Class::Map
            | Class::Set
            | Class::WeakMap
            | Class::WeakSet
            | Class::Proxy
            | Class::Ordinary
            | Class::Exotic => (fixed()?, PROPERTIES..fixed()?),
            Class::Symbol
            | Class::Oddball
            | Class::Function
            | Class::Global
            | Class::Context
            | Class::Internal => return None,
        };
        let base = object.address - 1;
        let references = base + references.start..base + references.end;
        (bytes <= MAX_OBJECT_BYTES).then_some(Footprint { bytes, references })
    }
}
