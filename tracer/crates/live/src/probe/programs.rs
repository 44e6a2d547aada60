//! The kernel side's programs and maps, and the two ways to attach a uprobe.

use super::{features, multi};
use crate::target::privileges;
use anyhow::{Context, Result, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, HashMap, Map, MapData, RingBuf},
    programs::{
        PerfEvent, UProbe,
        uprobe::{UProbeAttachLocation, UProbeAttachPoint, UProbeLink, UProbeScope},
    },
};
use skillspy_abi::Build;
use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::Path,
};

const UPROBES: [&str; 6] = ["wire", "gc", "owners", "random", "map_calls", "idle"];

#[allow(dead_code, reason = "a link works by being held")]
pub enum Link {
    Descriptor(OwnedFd),
    Single(UProbeLink),
}

/// The loaded BPF object.
pub struct Programs {
    /// `None` once all that is needed of it is held by descriptors.
    ebpf: Option<Ebpf>,
    /// The kernel empties an array of perf events once its descriptor is closed.
    maps: Vec<OwnedFd>,
    /// Empty on kernels without uprobe_multi, where each probe is a perf event.
    multi: BTreeMap<&'static str, OwnedFd>,
}

impl Programs {
    pub fn load(build: &Build, ring_bytes: u32) -> Result<Self> {
        let object = features::object();
        let ebpf = EbpfLoader::new()
            .btf(None)
            .map_max_entries("RECORDS", ring_bytes)
            .override_global("BUILD", bytemuck::bytes_of(build), true)
            .load(object)?;
        let maps = ebpf.maps().filter_map(|(name, map)| {
            Some((name.to_owned(), data_of(map)?.fd().as_fd().as_raw_fd()))
        });
        let loader = multi::Loader::new(object, &maps.collect::<Vec<_>>())?;
        if loader.is_none() && !privileges::is_admin() {
            bail!("without uprobe_multi (Linux 6.6), attaching takes CAP_SYS_ADMIN");
        }
        let mut programs = Self { ebpf: Some(ebpf), maps: Vec::new(), multi: BTreeMap::new() };
        for name in UPROBES {
            match &loader {
                Some(loader) => _ = programs.multi.insert(name, loader.load(name)?),
                None => programs.uprobe(name)?.load()?,
            }
        }
        Ok(programs)
    }

    pub fn has_multi(&self) -> bool {
        !self.multi.is_empty()
    }

    /// From now on only `attach` works, since the parsed object is large and is let go.
    pub fn finish_loading(&mut self) -> Result<()> {
        let has_multi = self.has_multi();
        if let Some(ebpf) = self.ebpf.take_if(|_| has_multi) {
            let maps = ebpf.maps().filter_map(|(_, map)| data_of(map));
            self.maps =
                maps.map(|map| map.fd().as_fd().try_clone_to_owned()).collect::<Result<_, _>>()?;
        }
        Ok(())
    }

    /// Loads a program for perf events.
    pub fn event_program(&mut self, name: &str) -> Result<OwnedFd> {
        let program = self
            .ebpf
            .as_mut()
            .and_then(|ebpf| ebpf.program_mut(name))
            .with_context(|| format!("no program {name}"))?;
        let program: &mut PerfEvent = program.try_into()?;
        program.load()?;
        Ok(program.fd()?.as_fd().try_clone_to_owned()?)
    }

    pub fn map(&self, name: &str) -> Result<OwnedFd> {
        let map = self
            .ebpf
            .as_ref()
            .and_then(|ebpf| data_of(ebpf.map(name)?))
            .with_context(|| format!("no map {name}"))?;
        Ok(map.fd().as_fd().try_clone_to_owned()?)
    }

    pub fn array<T: aya::Pod>(&self, name: &str) -> Result<Array<MapData, T>> {
        Ok(Map::Array(MapData::from_fd(self.map(name)?)?).try_into()?)
    }

    pub fn hash_map(&self, name: &str) -> Result<HashMap<MapData, u32, u32>> {
        Ok(Map::HashMap(MapData::from_fd(self.map(name)?)?).try_into()?)
    }

    pub fn ring(&self, name: &str) -> Result<RingBuf<MapData>> {
        Ok(Map::RingBuf(MapData::from_fd(self.map(name)?)?).try_into()?)
    }

    /// Each point is an offset in the file, and a cookie.
    pub fn attach(
        &mut self,
        name: &str,
        binary: &Path,
        pid: NonZeroU32,
        points: &[(u64, u64)],
    ) -> Result<Vec<Link>> {
        if let Some(program) = self.multi.get(name) {
            return Ok(vec![Link::Descriptor(multi::attach(
                program.as_fd(),
                binary,
                pid,
                points,
            )?)]);
        }
        let program = self.uprobe(name)?;
        let links = points.iter().map(|&(offset, cookie)| {
            let location = UProbeAttachLocation::AbsoluteOffset(offset);
            let point = UProbeAttachPoint { location, cookie: Some(cookie) };
            let id = program.attach(point, binary, UProbeScope::OneProcess(pid))?;
            Ok(Link::Single(program.take_link(id)?))
        });
        links.collect()
    }

    fn uprobe(&mut self, name: &str) -> Result<&mut UProbe> {
        Ok(self
            .ebpf
            .as_mut()
            .and_then(|ebpf| ebpf.program_mut(name))
            .with_context(|| format!("no program {name}"))?
            .try_into()?)
    }
}

fn data_of(map: &Map) -> Option<&MapData> {
    match map {
        Map::Array(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data)
        | Map::PerCpuArray(data)
        | Map::PerfEventArray(data)
        | Map::RingBuf(data) => Some(data),
        _ => None,
    }
}
