//! Derives the probe points and the kernel side's offsets from the binary.
//!
//! All of them are plain uprobes. A return probe on a V8 builtin kills the target, because V8 walks
//! its own return addresses, so nothing in this crate can express one.

use crate::{
    arch::{Code, LONGEST_INSTRUCTION, Needs, STUB_BYTES},
    target::{Binary, Process, Target, elf::Symbol},
};
use anyhow::{Context, Result, ensure};
use skillspy_abi::{Build, point};
use skillspy_event::{Group, gaps::GapCode};
use skillspy_heap::v8::{Layout, Memory};
use std::{fs::File, sync::Arc};

/// How much to decode of a function whose symbol has no size.
const UNSIZED_BYTES: u64 = 512;
const NO_ENTRY: &str = "a function starts in a way that cannot be probed";
const SCOPE: &str = "_ZN4node21InternalCallbackScopeC2EPNS_11Environment";
const WRAP_SCOPE: &str = "_ZN4node21InternalCallbackScopeC2EPNS_9AsyncWrap";
const PUBLIC_SCOPE: &str = "_ZN4node13CallbackScopeC2EPNS_11Environment";

/// Where one uprobe goes.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub group: Group,
    /// Among the plan's files.
    pub file: usize,
    pub file_offset: u64,
    pub cookie: u64,
    /// Else the kernel must single-step its instruction.
    pub is_emulated: bool,
}

/// Where to probe one build of Node.
pub struct Plan {
    /// Node, and the libraries that have a point.
    pub files: Vec<Arc<File>>,
    pub points: Vec<Point>,
    pub build: Build,
    /// The groups that a stripped binary has no symbols for.
    pub missing: Vec<Group>,
}

impl Plan {
    pub fn of(target: &Target) -> Result<Self> {
        derive(target).map_err(|error| target.unreadable(&error))
    }

    /// What a trace of this build will not see.
    pub fn blind_spot(&self) -> Option<(GapCode, String)> {
        let lost = |group: &Group| match group {
            Group::Wire => Some("requests"),
            Group::Owners => Some("which request work is for"),
            Group::Random => Some("Math.random"),
            Group::Maps => Some("accesses to Maps"),
            _ => None,
        };
        let lost: Vec<&str> = self.missing.iter().filter_map(lost).collect();
        let code = self.missing.iter().map(|&group| GapCode::of_missing(group)).min()?;
        let text = format!(
            "this build of Node is stripped of symbols that the probes need, so these are not seen: \
             {}. Use an official, Alpine or conda-forge build",
            lost.join(", ")
        );
        (!lost.is_empty()).then_some((code, text))
    }
}

fn derive(target: &Target) -> Result<Plan> {
    let binary = &target.binary;
    let layout = &*target.layout;
    let build = Build {
        function_shared: layout.function_shared,
        promise_reaction_type: layout.types.promise_reaction.into(),
        first_job_type: layout.types.first_job.into(),
        tls_read: u64::MAX,
        http2_read: u64::MAX,
        ..bytemuck::Zeroable::zeroed()
    };
    let libuv = Binary::library(&target.process, &["libuv.so"]);
    let is_stripped = libuv.as_ref().unwrap_or(binary).elf.is_stripped;
    let libc = is_stripped.then(|| Binary::libc(&target.process)).flatten();
    let nghttp2 = Binary::library(&target.process, &["libnghttp2.so"]);
    let libraries = [&libuv, &libc, &nghttp2].into_iter().flatten();
    let binaries: Vec<&Binary> = [binary].into_iter().chain(libraries).collect();
    let files = binaries.iter().map(|binary| binary.file.clone()).collect();
    let plan = Plan { files, points: Vec::new(), build, missing: Vec::new() };
    let mut planner = Planner { process: &target.process, binary, binaries, plan };
    let collections = planner.collections(layout);
    // Attribution keeps promise reactions by address, and would go wrong at each collection that is not seen.
    let owners = collections.is_ok().then(|| planner.promises().and_then(|()| planner.callbacks()));
    let results = [
        (Group::Gc, collections),
        (Group::Wire, planner.wire()),
        (Group::Owners, owners.context("its collections cannot be seen").flatten()),
        (Group::Random, planner.random(layout)),
        (Group::Maps, planner.maps()),
    ];
    for (group, result) in results {
        match result {
            Err(_) if binary.elf.is_stripped => planner.plan.missing.push(group),
            result => result?,
        }
    }
    let mut plan = planner.plan;
    plan.points.retain(|point| !plan.missing.contains(&point.group));
    Ok(plan)
}

struct Planner<'a> {
    process: &'a Process,
    binary: &'a Binary,
    /// In the order of the plan's files.
    binaries: Vec<&'a Binary>,
    plan: Plan,
}

impl<'a> Planner<'a> {
    /// Vtables point to the thunks, and gcc copies whole bodies into them.
    fn wire(&mut self) -> Result<()> {
        let (part, read) = self.thunk("6Parser12OnStreamReadE")?;
        self.plan.build.parser_listener_part = part;
        self.plan.build.parser_adjustment = self.add_thunk(part, read, point::HTTP_READ)?;
        let (part, write) = self.thunk("15LibuvStreamWrap10DoTryWriteE")?;
        self.plan.build.libuv_stream_part = part;
        self.add_entry(Group::Wire, write, point::STREAM_WRITE, Needs::Arguments)?;
        for (prefix, cookie) in [
            ("_ZN4node22EmitToJSStreamListener12OnStreamReadE", point::STREAM_READ),
            // A socket with the `onread` option, such as those of the `postgres` package.
            ("_ZN4node22CustomBufferJSListener12OnStreamReadE", point::STREAM_READ),
            ("_ZN4node14StreamResourceD2Ev", point::STREAM_GONE),
            ("uv_fs_write", point::FILE_WRITE),
            ("uv_fs_open", point::FILE_OPEN),
            ("uv_fs_close", point::FILE_CLOSE),
        ] {
            self.add_named(Group::Wire, prefix, cookie, Needs::Arguments)?;
        }
        // This thunk jumps to the plain symbol. A build without OpenSSL has neither.
        if let Ok((part, _)) = self.thunk("7TLSWrap7DoWriteE") {
            self.plan.build.tls_stream_part = part;
            let (part, read) = self.thunk("7TLSWrap12OnStreamReadE")?;
            self.plan.build.tls_listener_part = part;
            self.plan.build.tls_read = read.address.wrapping_add(self.binary.bias);
            let (_, write) = self.function("_ZN4node6crypto7TLSWrap7DoWriteE")?;
            self.add_entry(Group::Wire, write, point::TLS_WRITE, Needs::Arguments)?;
        }
        // Without these probes the frames show up among the writes, and are reported as a gap.
        let count = self.plan.points.len();
        if self.http2().is_err() {
            self.plan.points.truncate(count);
        }
        Ok(())
    }

    /// None of these can have been inlined: they are callbacks, virtual, or in another library. The
    /// constructor is too large, and a stream that came without it would be reported as a gap.
    fn http2(&mut self) -> Result<()> {
        for (prefix, cookie) in [
            ("_ZN4node5http211Http2StreamC2EPNS0_12Http2SessionEN2v85Local", point::HTTP2_STREAM),
            ("_ZN4node5http212Http2Session16OnHeaderCallbackE", point::HTTP2_FIELD),
            ("_ZN4node5http212Http2Session14OnFrameReceiveE", point::HTTP2_FRAME),
            ("_ZN4node5http212Http2Session19OnDataChunkReceivedE", point::HTTP2_DATA),
            ("nghttp2_submit_request", point::HTTP2_REQUEST),
            ("nghttp2_submit_response", point::HTTP2_RESPONSE),
        ] {
            self.add_named(Group::Wire, prefix, cookie, Needs::Arguments)?;
        }
        let (part, write) = self.thunk("11Http2Stream7DoWriteE")?;
        self.plan.build.http2_stream_part = part;
        self.plan.build.http2_write_adjustment = self.add_thunk(part, write, point::HTTP2_WRITE)?;
        let (part, shutdown) = self.thunk("11Http2Stream10DoShutdownE")?;
        self.plan.build.http2_shutdown_adjustment =
            self.add_thunk(part, shutdown, point::HTTP2_SHUTDOWN)?;
        let (part, read) = self.thunk("12Http2Session12OnStreamReadE")?;
        self.plan.build.http2_listener_part = part;
        self.plan.build.http2_read = read.address.wrapping_add(self.binary.bias);
        Ok(())
    }

    /// Probes a thunk that moves `this` by `part`. Returns how far it has moved by the time of the probe.
    fn add_thunk(&mut self, part: u64, thunk: Symbol, cookie: u64) -> Result<u64> {
        // `DoShutdown` overwrites a register for arguments before its first emulated instruction.
        let needs = if cookie == point::HTTP2_SHUTDOWN { Needs::This } else { Needs::Arguments };
        match self.code(thunk)?.jump_after_adjustment() {
            Some(jump) => self.add(Group::Wire, jump, cookie).map(|()| part),
            None => self.add_entry(Group::Wire, thunk, cookie, needs).map(|()| 0),
        }
    }

    fn promises(&mut self) -> Result<()> {
        let run = self.code(self.builtin("RunMicrotasks")?)?;
        let (start, registers) = run.microtask_start().context("RunMicrotasks has changed")?;
        [self.plan.build.task_register, self.plan.build.task_type_register] = registers;
        self.add(Group::Owners, start, point::MICROTASK)?;
        let then = self.code(self.builtin("PerformPromiseThen")?)?.status_branch();
        let (branch, register) = then.context("PerformPromiseThen has changed")?;
        self.plan.build.status_register = register;
        self.add(Group::Owners, branch, point::PERFORM_THEN)?;
        for (name, cookie, needs) in [
            ("PromisePrototypeThen", point::PROTOTYPE_THEN, Needs::CallerFrame),
            // These add reactions without a hit, which would hide the one that `then` just added.
            ("PromiseAll", point::WAYPOINT, Needs::Nothing),
            ("PromiseAllSettled", point::WAYPOINT, Needs::Nothing),
            ("PromiseAny", point::WAYPOINT, Needs::Nothing),
            ("PromiseRace", point::WAYPOINT, Needs::Nothing),
        ] {
            self.add_entry(Group::Owners, self.builtin(name)?, cookie, needs)?;
        }
        if let Ok(await_value) = self.builtin("AsyncAwaitNonThenableFastPath") {
            self.add_entry(Group::Owners, await_value, point::AWAIT_VALUE, Needs::Nothing)?;
        }

        // A checkpoint's last act is to clear kept objects. The callee is too short to probe cheaply.
        let symbols = &self.binary.symbols;
        let clearers =
            symbols.functions("_ZN2v8").filter(|(name, _)| name.ends_with("16ClearKeptObjectsEv"));
        let clearers: Vec<u64> = clearers.map(|(_, symbol)| symbol.address).collect();
        let mut ends = Vec::new();
        for (_, checkpoint) in
            symbols.functions("_ZN2v8").filter(|found| found.0.contains("PerformCheckpoint"))
        {
            ends.extend(
                self.code(checkpoint)?
                    .calls_to(|callee| clearers.contains(&self.behind_stub(callee))),
            );
        }
        ensure!(!ends.is_empty(), "PerformCheckpoint has changed");
        ends.into_iter().try_for_each(|end| self.add(Group::Owners, end, point::MICROTASKS_DONE))
    }

    fn callbacks(&mut self) -> Result<()> {
        let getter = self.function("_ZN4node29AsyncHooksGetExecutionAsyncIdEPN2v87IsolateE")?.1;
        let ids = self.code(getter)?.async_ids_pointer();
        self.plan.build.env_async_ids = ids.context("AsyncHooksGetExecutionAsyncId has changed")?;

        // A variant before the async context takes two registers.
        let (signature, scope) = self.function(SCOPE)?;
        let cookie =
            if signature.contains("variant") { point::SCOPE_ARG_4 } else { point::SCOPE_ARG_3 };
        self.add_entry(Group::Owners, scope, cookie, Needs::Arguments)?;

        let wrap_scope = self.code(self.function(WRAP_SCOPE)?.1)?;
        let changed = "InternalCallbackScope has changed";
        self.plan.build.wrap_async_id = wrap_scope.wrap_async_id().context(changed)?;
        self.plan.build.realm_env = wrap_scope.realm_env().context(changed)?;
        // Some compilers copy the constructor into these two.
        for (prefix, cookie) in
            [(WRAP_SCOPE, point::SCOPE_WRAP), (PUBLIC_SCOPE, point::SCOPE_OPAQUE)]
        {
            let (_, constructor) = self.function(prefix)?;
            if self
                .code(constructor)?
                .calls_to(|callee| self.behind_stub(callee) == scope.address)
                .is_empty()
            {
                self.add_entry(Group::Owners, constructor, cookie, Needs::Arguments)?;
            }
        }

        for (prefix, cookie, needs) in [
            ("_ZN2v88internal17Builtin_JsonParseE", point::JSON_PARSE, Needs::Arguments),
            // A timer or a native request is made: the callback that makes it gets to be seen.
            ("_ZN4node11Environment12GetNowUint64Ev", point::WAYPOINT, Needs::Nothing),
            ("_ZN4node9AsyncWrap10AsyncResetEN2v85Local", point::WAYPOINT, Needs::Nothing),
        ] {
            self.add_named(Group::Owners, prefix, cookie, needs)?;
        }
        // A stripped libuv does not name its poll, which always ends in this call.
        let mut add_idle =
            |name| self.add_named(Group::Owners, name, point::LOOP_IDLE, Needs::Nothing);
        add_idle("uv__io_poll").or_else(|_| add_idle("epoll_pwait"))
    }

    fn random(&mut self, layout: &Layout) -> Result<()> {
        let random = self.builtin("MathRandom")?;
        let index = self.code(random)?.random_index();
        ensure!(index == Some(layout.random_index), "Math.random keeps its state elsewhere");
        self.plan.build.random_index = layout.random_index;
        self.add_entry(Group::Random, random, point::MATH_RANDOM, Needs::CallerFrame)
    }

    /// `get` and `has` both end in the third, and optimized code calls nothing else.
    fn maps(&mut self) -> Result<()> {
        for (name, cookie, needs) in [
            ("MapPrototypeSet", point::MAP_SET, Needs::CallerFrame),
            ("MapPrototypeDelete", point::MAP_DELETE, Needs::CallerFrame),
            ("FindOrderedHashMapEntry", point::MAP_FIND, Needs::StubCall),
        ] {
            self.add_entry(Group::Maps, self.builtin(name)?, cookie, needs)?;
        }
        Ok(())
    }

    fn collections(&mut self, layout: &Layout) -> Result<()> {
        let scavenge = layout.scavenge_epilogue;
        let full = "_ZN2v88internal20MarkCompactCollector29UpdatePointersAfterEvacuationE";
        for (prefix, cookie) in [(scavenge, point::SCAVENGE), (full, point::FULL_GC)] {
            self.add_entry(Group::Gc, self.function(prefix)?.1, cookie, Needs::Nothing)?;
        }
        // These only time the pauses, so a build that lacks them is traced all the same.
        let begin = self.function("_ZN2v88internal4Heap25GarbageCollectionPrologueE");
        let end = self.function("_ZN2v88internal4Heap25GarbageCollectionEpilogueE");
        if let (Ok((_, begin)), Ok((_, end))) = (begin, end) {
            self.add_entry(Group::Gc, begin, point::GC_BEGIN, Needs::Nothing)?;
            self.add_entry(Group::Gc, end, point::GC_END, Needs::Nothing)?;
        }
        Ok(())
    }

    fn function(&self, prefix: &'a str) -> Result<(&'a str, Symbol)> {
        let found = self.binary.symbols.functions(prefix).min_by_key(|(name, _)| name.len());
        found.with_context(|| format!("it has no symbol {prefix}"))
    }

    fn builtin(&self, name: &str) -> Result<Symbol> {
        let name = format!("Builtins_{name}");
        self.binary.symbols.named(&name).with_context(|| format!("it has no symbol {name}"))
    }

    /// The non-virtual thunk of a method of Node's, and how far it moves `this`.
    fn thunk(&self, method: &str) -> Result<(u64, Symbol)> {
        let mut thunks = self.binary.symbols.functions("_ZThn");
        let found = thunks.find_map(|(name, symbol)| {
            let (distance, rest) = name.strip_prefix("_ZThn")?.split_once('_')?;
            (rest.starts_with("N4node") && rest.contains(method))
                .then_some((distance.parse().ok()?, symbol))
        });
        found.with_context(|| format!("it has no thunk for {method}"))
    }

    fn code(&self, symbol: Symbol) -> Result<Code> {
        code_of(self.binary, symbol)
    }

    /// Debian's libnode calls its own functions through its PLT.
    fn behind_stub(&self, callee: u64) -> u64 {
        let bytes = self.binary.elf.bytes(callee, STUB_BYTES).unwrap_or_default();
        let (slot, mut word) = (Code::decode(callee, &bytes).stub_slot(), [0; 8]);
        let is_read = slot
            .is_some_and(|slot| self.process.read(slot.wrapping_add(self.binary.bias), &mut word));
        if is_read { u64::from_le_bytes(word).wrapping_sub(self.binary.bias) } else { callee }
    }

    /// The function may also be in a library.
    fn add_named(&mut self, group: Group, prefix: &str, cookie: u64, needs: Needs) -> Result<()> {
        let found = self.binaries.iter().enumerate().find_map(|(file, binary)| {
            Some((file, binary.symbols.functions(prefix).min_by_key(|(name, _)| name.len())?.1))
        });
        let (file, symbol) = found.with_context(|| format!("it has no symbol {prefix}"))?;
        let entry = code_of(self.binaries[file], symbol)?.cheap_entry(needs);
        self.add_in(file, group, entry.context(NO_ENTRY)?, cookie)
    }

    fn add_entry(
        &mut self,
        group: Group,
        function: Symbol,
        cookie: u64,
        needs: Needs,
    ) -> Result<()> {
        self.add(group, self.code(function)?.cheap_entry(needs).context(NO_ENTRY)?, cookie)
    }

    fn add(&mut self, group: Group, address: u64, cookie: u64) -> Result<()> {
        self.add_in(0, group, address, cookie)
    }

    fn add_in(&mut self, file: usize, group: Group, address: u64, cookie: u64) -> Result<()> {
        let elf = &self.binaries[file].elf;
        let file_offset = elf.offset_of(address).context("its code is cut short")?;
        // Identical functions are folded into one.
        if !self
            .plan
            .points
            .iter()
            .any(|known| (known.file, known.file_offset) == (file, file_offset))
        {
            let bytes = elf.bytes(address, LONGEST_INSTRUCTION).unwrap_or_default();
            let is_emulated = Code::decode(address, &bytes).starts_emulated();
            self.plan.points.push(Point { group, file, file_offset, cookie, is_emulated });
        }
        Ok(())
    }
}

fn code_of(binary: &Binary, symbol: Symbol) -> Result<Code> {
    let length = if symbol.size == 0 { UNSIZED_BYTES } else { symbol.size };
    let bytes = binary.elf.bytes(symbol.address, length).context("its code is cut short")?;
    Ok(Code::decode(symbol.address, &bytes))
}

// On arm64 the kernel steps nearly every entry.
#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::{Plan, Target};
    use skillspy_testing::{NODES, Script};

    #[test]
    #[ignore = "needs Node or root: run `cargo xtask test`"]
    fn no_probe_makes_the_kernel_single_step() {
        for node in NODES {
            let mut script = Script::start(node, "console.log('ready'); process.stdin.resume()");
            script.line();
            let target = Target::open(script.pid()).unwrap();
            let mut points = Plan::of(&target).unwrap().points;
            points.retain(|point| !point.is_emulated);
            assert!(points.is_empty(), "Node {node}: {points:x?}");
        }
    }
}
