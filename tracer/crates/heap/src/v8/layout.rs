//! Where things are in each supported V8. Offsets are in bytes from an object's untagged address.
//!
//! The binary's `v8dbg_*` constants give what they can. `MAJORS` has the rest, and what is the same
//! on all four majors stands as a constant beside the code that uses it.

use super::random::Doubles;
use anyhow::{Context, Result, bail, ensure};
use std::{collections::BTreeMap, ops::RangeInclusive};

pub type Constants = BTreeMap<String, i32>;

struct Major {
    node: u32,
    v8: (i32, i32),
    module_exports: u64,
    random_index: u64,
    doubles: Doubles,
}

const MAJORS: [Major; 4] = [
    Major {
        node: 20,
        v8: (11, 3),
        module_exports: 64,
        random_index: 1256,
        doubles: Doubles::Top52,
    },
    Major {
        node: 22,
        v8: (12, 4),
        module_exports: 64,
        random_index: 1280,
        doubles: Doubles::Top52,
    },
    Major {
        node: 24,
        v8: (13, 6),
        module_exports: 64,
        random_index: 1360,
        doubles: Doubles::Top53,
    },
    Major {
        node: 26,
        v8: (14, 6),
        module_exports: 72,
        random_index: 1384,
        doubles: Doubles::Sum53,
    },
];

#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub node_major: u32,
    pub types: Types,
    pub function_shared: u64,
    pub function_context: u64,
    pub shared_name: u64,
    pub shared_script: u64,
    pub descriptors_header: u64,
    pub buffer_byte_length: u64,
    pub view_buffer: u64,
    pub view_byte_length: u64,
    /// The part of a typed array's address that is outside the heap. The other part follows it.
    pub view_data: Option<u64>,
    /// `SourceTextModule::regular_exports`. Its `code` is the word before.
    pub module_exports: u64,
    pub random_index: u64,
    pub doubles: Doubles,
    /// Whether a `FreeSpace` counts words, and not bytes.
    pub free_space_in_words: bool,
    /// Whether a page starts with its flags and a pointer to the rest of its header.
    pub split_page_header: bool,

    pub scope_first_variable: u64,
    /// Whether a `ScopeInfo` has its source range before its variables, and not after them.
    pub scope_range_first: bool,
    pub module_scope_type: u32,
    /// Whether a module's `ScopeInfo` has a count before its variables.
    pub module_scope_has_count: bool,

    pub bytecode_data: u64,
    pub bytecode_positions: u64,
    /// The size of each bytecode, at each of the three operand scales. May be empty.
    pub bytecode_sizes: Vec<u8>,
    pub code_flags: u64,
    pub code_deoptimization: u64,
    pub code_positions: u64,
    pub baseline_kind: u32,
    pub inlining_index: u64,
    pub literals_index: u64,
    /// Whether position tables keep two flags below the code delta, and not one in its sign.
    pub position_flag_bits: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Types {
    pub map: u16,
    pub oddball: u16,
    pub hole: Option<u16>,
    pub symbol: u16,
    pub heap_number: u16,
    pub fixed_array: u16,
    pub byte_array: u16,
    pub trusted_byte_array: Option<u16>,
    pub double_array: u16,
    pub property_array: u16,
    pub free_space: u16,
    pub cell: u16,
    pub property_cell: u16,
    pub context_cell: Option<u16>,
    pub first_context: u16,
    pub scope_info: u16,
    pub script: u16,
    pub shared: u16,
    pub module: u16,
    pub bytecode_array: u16,
    pub code: u16,
    pub instruction_stream: u16,
    pub promise_reaction: u16,
    pub first_job: u16,
    pub proxy: u16,
    pub global_object: u16,
    pub global_proxy: u16,
    pub object: u16,
    pub array: u16,
    pub js_map: u16,
    pub js_set: u16,
    pub weak_map: u16,
    pub weak_set: u16,
    /// `WeakRef` and `FinalizationRegistry`.
    pub weak_holders: [Option<u16>; 2],
    pub array_buffer: u16,
    pub typed_array: u16,
    pub data_view: u16,
    pub bound_function: u16,
    pub first_function: u16,
}

impl Types {
    /// Plain functions, then class constructors and the built-in constructors.
    pub fn functions(&self) -> RangeInclusive<u16> {
        self.first_function..=self.first_function.saturating_add(16)
    }
}

struct Metadata<'a>(&'a Constants);

impl Metadata<'_> {
    fn exact(&self, name: &str) -> Result<u64> {
        let value =
            self.0.get(&format!("v8dbg_{name}")).and_then(|&value| u64::try_from(value).ok());
        value.with_context(|| missing(name))
    }

    /// The C++ type at the end of a field's name changes between versions.
    fn field(&self, name: &str) -> Result<u64> {
        let prefix = format!("v8dbg_class_{name}__");
        let found = self.0.iter().find(|(key, _)| key.starts_with(&prefix));
        found.and_then(|(_, &offset)| u64::try_from(offset).ok()).with_context(|| missing(name))
    }

    fn type_of(&self, name: &str) -> Result<u16> {
        let suffix = format!("__{name}_TYPE");
        let found =
            self.0.iter().find(|(key, _)| key.starts_with("v8dbg_type_") && key.ends_with(&suffix));
        found.and_then(|(_, &id)| u16::try_from(id).ok()).with_context(|| missing(name))
    }
}

fn missing(name: &str) -> String {
    format!("its V8 metadata lacks {name}. Use an official or Alpine build of Node")
}

impl Layout {
    pub fn new(v8: (i32, i32), constants: &Constants, bytecode_sizes: Vec<u8>) -> Result<Self> {
        let Some(major) = MAJORS.iter().find(|major| major.v8 == v8) else {
            bail!(
                "its V8 is {}.{}, and a guessed heap layout would give wrong answers. Use Node \
                 20, 22, 24 or 26, or a newer skillspy",
                v8.0,
                v8.1
            );
        };
        let metadata = Metadata(constants);
        ensure!(
            metadata.exact("TaggedSize")? == 8,
            "it is built with pointer compression. Use an official or Alpine build of Node"
        );
        let since = |node: u32| major.node >= node;
        let script = if since(22) { "script" } else { "script_or_debug_info" };
        Ok(Self {
            node_major: major.node,
            types: read_types(&metadata, since(22))?,
            function_shared: metadata.field("JSFunction__shared")?,
            function_context: metadata.field("JSFunction__context")?,
            shared_name: metadata.field("SharedFunctionInfo__name_or_scope_info")?,
            shared_script: metadata.field(&format!("SharedFunctionInfo__{script}"))?,
            descriptors_header: metadata.field("DescriptorArray__header_size")?,
            buffer_byte_length: metadata.field("JSArrayBuffer__byte_length")?,
            view_buffer: if since(24) { 32 } else { 24 },
            view_byte_length: metadata.field("JSArrayBufferView__byte_length")?,
            view_data: metadata.field("JSTypedArray__external_pointer").ok(),
            module_exports: major.module_exports,
            random_index: major.random_index,
            doubles: major.doubles,
            free_space_in_words: since(26),
            split_page_header: since(22),
            scope_first_variable: 8 + 8 * metadata.exact("scopeinfo_idx_first_vars")?,
            scope_range_first: since(24),
            module_scope_type: if since(24) { 5 } else { 3 },
            module_scope_has_count: since(22),
            bytecode_data: metadata.field("BytecodeArray__data")?,
            bytecode_positions: if since(22) { 24 } else { 32 },
            bytecode_sizes,
            code_flags: if since(22) { metadata.field("Code__flags")? } else { 48 },
            code_deoptimization: if since(22) { 8 } else { 16 },
            code_positions: if since(22) { 16 } else { 24 },
            baseline_kind: metadata.exact("CodeKindBaseline")? as u32,
            inlining_index: metadata.exact("DeoptimizationDataInliningPositionsIndex")?,
            literals_index: metadata.exact("DeoptimizationDataLiteralArrayIndex")?,
            position_flag_bits: since(26),
        })
    }
}

fn read_types(metadata: &Metadata, has_hole_type: bool) -> Result<Types> {
    let of = |name| metadata.type_of(name);
    // Types are numbered by name, and newer metadata omits the filler, free space and the hole.
    let feedback_vector = of("FEEDBACK_VECTOR")?;
    Ok(Types {
        map: of("MAP")?,
        oddball: of("ODDBALL")?,
        hole: has_hole_type.then_some(feedback_vector.saturating_add(3)),
        symbol: of("SYMBOL")?,
        heap_number: of("HEAP_NUMBER")?,
        fixed_array: of("FIXED_ARRAY")?,
        byte_array: of("BYTE_ARRAY")?,
        trusted_byte_array: of("TRUSTED_BYTE_ARRAY").ok(),
        double_array: of("FIXED_DOUBLE_ARRAY")?,
        property_array: of("PROPERTY_ARRAY")?,
        free_space: feedback_vector.saturating_add(2),
        cell: of("CELL")?,
        property_cell: of("PROPERTY_CELL")?,
        context_cell: of("CONTEXT_CELL").ok(),
        first_context: metadata.exact("FirstContextType")? as u16,
        scope_info: of("SCOPE_INFO")?,
        script: of("SCRIPT")?,
        shared: of("SHARED_FUNCTION_INFO")?,
        module: of("SOURCE_TEXT_MODULE")?,
        bytecode_array: of("BYTECODE_ARRAY")?,
        code: of("CODE")?,
        instruction_stream: of("INSTRUCTION_STREAM")?,
        promise_reaction: of("PROMISE_REACTION")?,
        first_job: of("PROMISE_FULFILL_REACTION_JOB_TASK")?,
        proxy: of("JS_PROXY")?,
        global_object: of("JS_GLOBAL_OBJECT")?,
        global_proxy: of("JS_GLOBAL_PROXY")?,
        object: of("JS_OBJECT")?,
        array: of("JS_ARRAY")?,
        js_map: of("JS_MAP")?,
        js_set: of("JS_SET")?,
        weak_map: of("JS_WEAK_MAP")?,
        weak_set: of("JS_WEAK_SET")?,
        weak_holders: [of("JS_WEAK_REF").ok(), of("JS_FINALIZATION_REGISTRY").ok()],
        array_buffer: of("JS_ARRAY_BUFFER")?,
        typed_array: of("JS_TYPED_ARRAY")?,
        data_view: of("JS_DATA_VIEW")?,
        bound_function: of("JS_BOUND_FUNCTION")?,
        first_function: of("JS_FUNCTION")?,
    })
}
