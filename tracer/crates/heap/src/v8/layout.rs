//! Where things are in each supported V8. Offsets are in bytes from an object's untagged address.
//!
//! A figure comes from one of three places. The binary's `v8dbg_*` constants give what they can.
//! `MAJORS` has all else that differs between Node majors. What is the same in all of them is a
//! constant beside the code that uses it. `docs/v8.md` says how to add a major.

use super::random::Doubles;
use anyhow::{Context, Result, bail, ensure};
use std::{collections::BTreeMap, ops::RangeInclusive};

/// The `v8dbg_*` symbols of a binary and their values (`tools/gen-postmortem-metadata.py`).
pub type Constants = BTreeMap<String, i32>;

/// What differs between Node majors and is not in their metadata. The fields that have no comment
/// are described in `Layout`.
struct Major {
    node: u32,
    /// V8's major and minor version, by which a binary is matched to its row.
    v8: (i32, i32),
    /// The metadata's name for `Layout::shared_script`.
    script_field: &'static str,
    /// Whether holes have an instance type of their own, and are not oddballs (`src/objects/hole.tq`).
    has_hole_type: bool,
    view_buffer: u64,
    module_exports: u64,
    random_index: u64,
    doubles: Doubles,
    free_space_in_words: bool,
    split_page_header: bool,
    scavenge_epilogue: &'static str,
    scope_flags: u64,
    scope_range_first: bool,
    module_scope_type: u32,
    module_scope_has_count: bool,
    bytecode_positions: u64,
    /// `None` if the metadata has it.
    code_flags: Option<u64>,
    code_deoptimization: u64,
    code_positions: u64,
    position_flag_bits: bool,
}

/// `Heap::GarbageCollectionEpilogueInSafepoint` (`src/heap/heap.cc`).
const HEAP_EPILOGUE: &str = "_ZN2v88internal4Heap36GarbageCollectionEpilogueInSafepointE";
/// `SemiSpaceNewSpace::GarbageCollectionEpilogue` (`src/heap/new-spaces.cc`). It is for V8s that sweep
/// pages with pinned objects before the heap's own epilogue, which erases forwarding addresses.
const NEW_SPACE_EPILOGUE: &str = "_ZN2v88internal17SemiSpaceNewSpace25GarbageCollectionEpilogueE";

/// Oldest first. Each row is written out in full, so that a new one inherits nothing unchecked.
const MAJORS: &[Major] = &[
    Major {
        node: 20,
        v8: (11, 3),
        script_field: "SharedFunctionInfo__script_or_debug_info",
        has_hole_type: false,
        view_buffer: 24,
        module_exports: 64,
        random_index: 1256,
        doubles: Doubles::Top52,
        free_space_in_words: false,
        split_page_header: false,
        scavenge_epilogue: HEAP_EPILOGUE,
        scope_flags: 12,
        scope_range_first: false,
        module_scope_type: 3,
        module_scope_has_count: false,
        bytecode_positions: 32,
        code_flags: Some(48),
        code_deoptimization: 16,
        code_positions: 24,
        position_flag_bits: false,
    },
    Major {
        node: 22,
        v8: (12, 4),
        script_field: "SharedFunctionInfo__script",
        has_hole_type: true,
        view_buffer: 24,
        module_exports: 64,
        random_index: 1280,
        doubles: Doubles::Top52,
        free_space_in_words: false,
        split_page_header: true,
        scavenge_epilogue: HEAP_EPILOGUE,
        scope_flags: 12,
        scope_range_first: false,
        module_scope_type: 3,
        module_scope_has_count: true,
        bytecode_positions: 24,
        code_flags: None,
        code_deoptimization: 8,
        code_positions: 16,
        position_flag_bits: false,
    },
    Major {
        node: 24,
        v8: (13, 6),
        script_field: "SharedFunctionInfo__script",
        has_hole_type: true,
        view_buffer: 32,
        module_exports: 64,
        random_index: 1360,
        doubles: Doubles::Top53,
        free_space_in_words: false,
        split_page_header: true,
        scavenge_epilogue: NEW_SPACE_EPILOGUE,
        scope_flags: 8,
        scope_range_first: true,
        module_scope_type: 5,
        module_scope_has_count: true,
        bytecode_positions: 24,
        code_flags: None,
        code_deoptimization: 8,
        code_positions: 16,
        position_flag_bits: false,
    },
    Major {
        node: 26,
        v8: (14, 6),
        script_field: "SharedFunctionInfo__script",
        has_hole_type: true,
        view_buffer: 32,
        module_exports: 72,
        random_index: 1384,
        doubles: Doubles::Sum53,
        free_space_in_words: true,
        split_page_header: true,
        scavenge_epilogue: NEW_SPACE_EPILOGUE,
        scope_flags: 8,
        scope_range_first: true,
        module_scope_type: 5,
        module_scope_has_count: true,
        bytecode_positions: 24,
        code_flags: None,
        code_deoptimization: 8,
        code_positions: 16,
        position_flag_bits: true,
    },
];

/// The supported Node majors as a message names them: "1, 2 or 3".
pub fn supported_majors() -> String {
    let names: Vec<String> = MAJORS.iter().map(|major| major.node.to_string()).collect();
    match names.split_last() {
        Some((last, others)) if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

/// The offsets and encodings of one Node binary's heap.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    pub node_major: u32,
    pub types: Types,
    /// `JSFunction::shared_function_info`, then `context` (`src/objects/js-function.tq`).
    pub function_shared: u64,
    pub function_context: u64,
    /// `SharedFunctionInfo::name_or_scope_info`, then `script`
    /// (`src/objects/shared-function-info.tq`).
    pub shared_name: u64,
    pub shared_script: u64,
    /// Where a `DescriptorArray`'s entries start (`src/objects/descriptor-array.tq`).
    pub descriptors_header: u64,
    /// `JSArrayBuffer::raw_byte_length` (`src/objects/js-array-buffer.tq`, as are the next three).
    pub buffer_byte_length: u64,
    /// `JSArrayBufferView::buffer`.
    pub view_buffer: u64,
    /// `JSArrayBufferView::raw_byte_length`.
    pub view_byte_length: u64,
    /// `JSTypedArray::external_pointer`. The data is at its sum with the next word, `base_pointer`.
    pub view_data: Option<u64>,
    /// `SourceTextModule::regular_exports`. Its `code` is the word before
    /// (`src/objects/source-text-module.tq`).
    pub module_exports: u64,
    /// A native context's slot `MATH_RANDOM_INDEX_INDEX`. The generator's state and its cache are
    /// the next two (`src/objects/contexts.h`).
    pub random_index: u64,
    pub doubles: Doubles,
    /// Whether a `FreeSpace` gives its size in words, and not in bytes
    /// (`src/objects/free-space.h`).
    pub free_space_in_words: bool,
    /// Whether a page starts with its flags and a pointer to the rest of its header
    /// (`src/heap/memory-chunk.h`).
    pub split_page_header: bool,
    /// The start of the mangled name of the function to probe when a scavenge has moved its objects.
    pub scavenge_epilogue: &'static str,

    /// `ScopeInfo::flags`, as 32 bits. Where they are a small integer, that is a word's upper half
    /// (`src/objects/scope-info.tq`, for all that is said of scopes here).
    pub scope_flags: u64,
    /// `ScopeInfo::context_local_names`.
    pub scope_first_variable: u64,
    /// Whether `position_info` comes before the variables, and not after them.
    pub scope_range_first: bool,
    /// The value of `ScopeType::MODULE_SCOPE`.
    pub module_scope_type: u32,
    /// Whether a module's `module_variable_count` comes before the variables.
    pub module_scope_has_count: bool,

    /// Where a `BytecodeArray`'s bytecodes start (`src/objects/bytecode-array.tq`).
    pub bytecode_data: u64,
    /// `BytecodeArray::source_position_table`.
    pub bytecode_positions: u64,
    /// The size of each bytecode, at each of the three operand scales
    /// (`src/interpreter/bytecodes.h`). It is empty if the binary does not name that table.
    pub bytecode_sizes: Vec<u8>,
    /// `Code::kFlagsOffset` (`src/objects/code.h`, as are the next two).
    pub code_flags: u64,
    /// The field that has the code's deoptimization data.
    pub code_deoptimization: u64,
    /// The field that has the code's position table.
    pub code_positions: u64,
    /// `CodeKind::BASELINE`, which marks Sparkplug's code (`src/objects/code-kind.h`).
    pub baseline_kind: u32,
    /// `DeoptimizationData::kInliningPositionsIndex`, then `kLiteralArrayIndex`
    /// (`src/objects/deoptimization-data.h`).
    pub inlining_index: u64,
    pub literals_index: u64,
    /// Whether position tables keep two flags below the code delta, and not one in its sign
    /// (`src/codegen/source-position-table.cc`).
    pub position_flag_bits: bool,
}

/// Instance types, which V8's build numbers anew for each version (`src/objects/instance-type.h`).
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
    /// The types of plain functions, class constructors and the typed arrays' constructors
    /// (`src/objects/js-function.tq` and `js-array-buffer.tq`).
    pub fn functions(&self) -> RangeInclusive<u16> {
        self.first_function..=self.first_function.saturating_add(16)
    }
}

/// Looks constants up by the part of their name that is the same in every version.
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
    /// Fails for a V8 version that has no row in `MAJORS`, and for metadata that lacks a figure.
    pub fn new(v8: (i32, i32), constants: &Constants, bytecode_sizes: Vec<u8>) -> Result<Self> {
        let Some(major) = MAJORS.iter().find(|major| major.v8 == v8) else {
            bail!(
                "its V8 is {}.{}, and a guessed heap layout would give wrong answers. Use Node \
                 {}, or a newer skillspy",
                v8.0,
                v8.1,
                supported_majors()
            );
        };
        let metadata = Metadata(constants);
        ensure!(
            metadata.exact("TaggedSize")? == 8,
            "it is built with pointer compression. Use an official or Alpine build of Node"
        );
        Ok(Self {
            node_major: major.node,
            types: read_types(&metadata, major.has_hole_type)?,
            function_shared: metadata.field("JSFunction__shared")?,
            function_context: metadata.field("JSFunction__context")?,
            shared_name: metadata.field("SharedFunctionInfo__name_or_scope_info")?,
            shared_script: metadata.field(major.script_field)?,
            descriptors_header: metadata.field("DescriptorArray__header_size")?,
            buffer_byte_length: metadata.field("JSArrayBuffer__byte_length")?,
            view_buffer: major.view_buffer,
            view_byte_length: metadata.field("JSArrayBufferView__byte_length")?,
            view_data: metadata.field("JSTypedArray__external_pointer").ok(),
            module_exports: major.module_exports,
            random_index: major.random_index,
            doubles: major.doubles,
            free_space_in_words: major.free_space_in_words,
            split_page_header: major.split_page_header,
            scavenge_epilogue: major.scavenge_epilogue,
            scope_flags: major.scope_flags,
            scope_first_variable: 8 + 8 * metadata.exact("scopeinfo_idx_first_vars")?,
            scope_range_first: major.scope_range_first,
            module_scope_type: major.module_scope_type,
            module_scope_has_count: major.module_scope_has_count,
            bytecode_data: metadata.field("BytecodeArray__data")?,
            bytecode_positions: major.bytecode_positions,
            bytecode_sizes,
            code_flags: major.code_flags.map_or_else(|| metadata.field("Code__flags"), Ok)?,
            code_deoptimization: major.code_deoptimization,
            code_positions: major.code_positions,
            baseline_kind: metadata.exact("CodeKindBaseline")? as u32,
            inlining_index: metadata.exact("DeoptimizationDataInliningPositionsIndex")?,
            literals_index: metadata.exact("DeoptimizationDataLiteralArrayIndex")?,
            position_flag_bits: major.position_flag_bits,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_major_has_a_build_that_the_tests_run() {
        let in_table: Vec<String> = MAJORS.iter().map(|major| major.node.to_string()).collect();
        assert_eq!(in_table, skillspy_testing::OFFICIAL_NODES.map(|(major, _)| major));
    }

    #[test]
    fn an_unknown_v8_is_refused_with_the_majors_that_work() {
        let error = Layout::new((10, 2), &Constants::new(), Vec::new()).unwrap_err().to_string();
        let advice = format!("Use Node {}, or a newer", skillspy_testing::majors_in_words());
        assert!(error.contains("its V8 is 10.2") && error.contains(&advice), "{error}");
    }

    #[test]
    fn pointer_compression_is_refused() {
        let constants = Constants::from([("v8dbg_TaggedSize".to_owned(), 4)]);
        let error = Layout::new(MAJORS[0].v8, &constants, Vec::new()).unwrap_err().to_string();
        assert!(error.contains("pointer compression"), "{error}");
    }

    #[test]
    fn missing_metadata_is_named_and_never_guessed() {
        let constants = Constants::from([("v8dbg_TaggedSize".to_owned(), 8)]);
        let error = Layout::new(MAJORS[0].v8, &constants, Vec::new()).unwrap_err().to_string();
        assert!(error.contains("lacks FEEDBACK_VECTOR"), "{error}");
    }
}
