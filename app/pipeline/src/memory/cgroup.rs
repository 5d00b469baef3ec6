//! The memory that a process's control group, and each above it, has left.

use std::path::{Path, PathBuf};

use super::{entry, read};

/// The names that a version of cgroups has for a group's files.
struct Version {
    /// The limit, and the use.
    ram: [&'static str; 2],
    swap: Option<[&'static str; 2]>,
    ram_and_swap: Option<[&'static str; 2]>,
    /// The entries of `memory.stat` that the kernel frees before it kills.
    cache: &'static [&'static str],
}

const V1: Version = Version {
    ram: ["memory.limit_in_bytes", "memory.usage_in_bytes"],
    swap: None,
    ram_and_swap: Some(["memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"]),
    cache: &["total_active_file", "total_inactive_file"],
};

const V2: Version = Version {
    ram: ["memory.max", "memory.current"],
    swap: Some(["memory.swap.max", "memory.swap.current"]),
    ram_and_swap: None,
    cache: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// The bytes left to this process, on a machine that has `ram` and `swap` free.
pub(super) fn room(ram: Option<u64>, mut swap: u64) -> Option<u64> {
    let (version, mount, own) = locate()?;
    let (mut ram, mut both) = (ram.unwrap_or(u64::MAX), u64::MAX);
    for group in own.ancestors().map(|group| mount.join(group)) {
        let statistics = read(group.join("memory.stat"));
        let cache = version.cache.iter();
        let cache = cache.filter_map(|key| entry(&statistics, key)).sum();
        let left = |files: Option<[&str; 2]>, cache| {
            // No limit reads as "max".
            let [limit, used] = files?.map(|file| read(group.join(file)).trim().parse::<u64>());
            Some((limit.ok()?).saturating_sub(used.ok()?.saturating_sub(cache)))
        };
        ram = ram.min(left(Some(version.ram), cache).unwrap_or(ram));
        swap = swap.min(left(version.swap, 0).unwrap_or(swap));
        both = both.min(left(version.ram_and_swap, cache).unwrap_or(both));
    }
    Some(both.min(ram.saturating_add(swap)))
}

/// The memory controller's version, where it is mounted, and this process's group below that.
fn locate() -> Option<(Version, PathBuf, PathBuf)> {
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    // Each line is `id:controllers:path`. Version 2 lists none, and has those that version 1 lacks.
    let groups = read("/proc/self/cgroup");
    let groups = || (groups.lines()).filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let in_v1 = groups().find(|(controllers, _)| has_memory(controllers));
    let (_, own) = in_v1.or_else(|| groups().find(|(controllers, _)| controllers.is_empty()))?;
    read("/proc/self/mountinfo").lines().find_map(|line| {
        let (place, system) = line.split_once(" - ")?;
        let version = match system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] if in_v1.is_some() && has_memory(options) => V1,
            ["cgroup2", ..] if in_v1.is_none() => V2,
            _ => return None,
        };
        // A container mounts only its own part of the tree.
        let mut place = place.split(' ').skip(3);
        let (top, mount) = (place.next()?, place.next()?);
        let below = Path::new(own).strip_prefix(top).ok()?;
        Some((version, mount.into(), below.into()))
    })
}
