"""How much CPU and memory this process may really use."""

import contextlib
import ctypes
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

OPENMP_BINDING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def job_cpus() -> set[int] | None:
    """The CPUs that this process had before an OpenMP runtime, such as torch's, bound its main thread to one of them.

    None if that has not happened.
    """
    cpus: set[int] = set()
    if any(name in os.environ for name in OPENMP_BINDING):
        for path in {word for word in _words(Path("/proc/self/maps")) if re.search(r"/lib[gi]?omp[^/]*\.so", word)}:
            with contextlib.suppress(OSError, AttributeError):
                runtime = ctypes.CDLL(path)
                for place in range(runtime.omp_get_num_places()):
                    ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                    runtime.omp_get_place_proc_ids(place, ids)
                    cpus.update(ids)
    return cpus or None


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs allowed by the affinity mask and by every enclosing cgroup's quota."""
    count = len(job_cpus() or os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # No quota reads "max" or "-1".
            count = min(count, math.ceil(int(words[0]) / int(words[1])))
    return max(count, 1)


def usable_memory(root: Path = Path("/")) -> float:
    """The most bytes that this process could still be given, or infinity where the system does not say."""
    words = _words(root / "proc/meminfo")
    limits = [int(words[words.index("MemAvailable:") + 1]) * 1024] if "MemAvailable:" in words else []
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes") or ["0"]
        stat = _words(group / "memory.stat")
        sizes = dict(zip(stat[::2], stat[1::2], strict=False))  # In v1, only the totals count the groups below.
        cache = sum(int(sizes.get(f"total_{kind}", sizes.get(kind, 0))) for kind in ("active_file", "inactive_file"))
        limits += [max(int(word) - max(int(used[0]) - cache, 0), 0) for word in words if word.isdigit()]
    limit = _words(root / "proc/self/limits")
    if "address" in limit and (cap := limit[limit.index("address") + 2]).isdigit():
        limits.append(max(int(cap) - int(_words(root / "proc/self/statm")[0]) * os.sysconf("SC_PAGESIZE"), 0))
    return min(limits, default=math.inf)


def is_running(pid: int) -> bool:
    """On Linux, whether a process exists and is no zombie."""
    stat = " ".join(_words(Path(f"/proc/{pid}/stat")))
    return stat.rpartition(") ")[2][:1] not in ("", "Z", "X")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, for cgroups v1 and v2."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
