"""Linux. Most of this file counts the usable cores, by the rule that Strop applies to its own machine."""

from collections.abc import Iterator
from contextlib import contextmanager

from strop.codegen.cpu.systems.posix import PosixBuilder, formatted
from strop.ir.dtypes import INDEX, INT32, INT64, POINTER, UINT8
from strop.ir.expr import TRUE, Expr, Index, apply, constant, equal, maximum, minimum
from strop.ir.functions import Argument, FunctionBuilder, c_int, is_null, moved, routine
from strop.ir.loops import Pointer
from strop.system.cores import LEAST_SPEED
from strop.system.host import MATRIX_REQUEST
from strop.system.linux import SIBLINGS_FILE, SPEED_FILES
from strop.targets.features import ArmFeature

_MADV_HUGEPAGE = 14
_MOST_CPUS = 8192  # that Linux can be built for
_WORD_BITS = 64
_PATH_BYTES = 4096  # the widths in the patterns for sscanf are one less than these
_CONTROLLERS_BYTES = 256
_NO_QUOTA = 1 << 32


class LinuxBuilder(PosixBuilder):
    clock = 1  # CLOCK_MONOTONIC
    rough_clock = 6  # CLOCK_MONOTONIC_COARSE
    private_anonymous = 0x22
    page_size_name = 30
    page_count_name = 85

    def ask_for_huge_pages(self, address: Expr, nbytes: Index) -> None:
        self.call_external("madvise", INT32, address, nbytes, c_int(_MADV_HUGEPAGE))

    def has_arm_feature(self, feature: ArmFeature) -> Expr:
        capabilities = self.call_external("getauxval", INT64, feature.hwcap)
        return ~equal(apply("and", capabilities, 1 << feature.bit), 0)

    def request_matrix_unit(self) -> Expr:
        return equal(self.call_external("syscall", INT64, *MATRIX_REQUEST, variadic_from=1), 0)

    def usable_cores(self) -> Expr:
        return maximum(minimum(self.call(_useful_cores), self.call(_cpu_quota)), 1)


@routine(returns=INDEX)
def _useful_cores(f: FunctionBuilder) -> None:
    """Count the cores on which this thread may run, without very slow ones.

    A core goes by the number of its first hardware thread.
    """
    allowed = f.stack(_MOST_CPUS // _WORD_BITS, INDEX)
    counted = f.stack(_MOST_CPUS // _WORD_BITS, INDEX)
    for word in f.loop(_MOST_CPUS // _WORD_BITS):
        f.store(allowed + word, constant(-1))  # if the system refuses to tell, it leaves this as it is
        f.store(counted + word, constant(0))
    f.call_external("sched_getaffinity", INT32, c_int(0), _MOST_CPUS // 8, allowed)

    highest = {name: f.register(constant(0)) for name in SPEED_FILES}
    for cpu in f.loop(_MOST_CPUS):
        with f.when(_has_bit(allowed, cpu)):
            for name, value in highest.items():
                f.assign(value, maximum(value, f.call(_number_of_cpu, cpu, name, 0)))

    cores = f.register(constant(0))
    for cpu in f.loop(_MOST_CPUS):
        with f.when(_has_bit(allowed, cpu)):
            is_useful: Expr = TRUE
            for name, value in highest.items():
                own = f.call(_number_of_cpu, cpu, name, 0)
                is_useful &= (own <= 0) | (own * LEAST_SPEED.denominator >= value * LEAST_SPEED.numerator)
            core = f.call(_number_of_cpu, cpu, SIBLINGS_FILE, cpu)
            with f.when(is_useful & ~_has_bit(counted, core)):
                place, bit = _bit_of(counted, core)
                f.store(place, place.load() | bit)
                f.assign(cores, cores + 1)
    f.return_(cores)


def _bit_of(bits: Pointer, cpu: Expr) -> tuple[Pointer, Expr]:
    return bits + cpu % _MOST_CPUS // _WORD_BITS, apply("shl", 1, cpu % _WORD_BITS)


def _has_bit(bits: Pointer, cpu: Expr) -> Expr:
    word, bit = _bit_of(bits, cpu)
    return ~equal(apply("and", word.load(), bit), 0)


@routine(INDEX, POINTER, INDEX, returns=INDEX)
def _number_of_cpu(f: FunctionBuilder, cpu: Expr, name: Expr, otherwise: Expr) -> None:
    """Return the number at the start of one of a hardware thread's files, or `otherwise`."""
    number = f.stack(1, INDEX)
    f.store(number, otherwise)
    folder = formatted(f, _PATH_BYTES, "/sys/devices/system/cpu/cpu%ld", cpu)
    f.call(_read_numbers, folder, name, number, f.stack(1, INDEX))
    f.return_(number.load())


@routine(returns=INDEX)
def _cpu_quota(f: FunctionBuilder) -> None:
    """Return the number of processors that the tightest quota allows.

    Every mount of control groups is tried, since only that of the `cpu` controller has files of quotas.
    A mount shows the groups from its root down.
    """
    group = f.stack(_PATH_BYTES)
    f.call(_find_control_group, group)
    root = f.stack(_PATH_BYTES)
    mount_point = f.stack(_PATH_BYTES)
    quota = f.register(constant(_NO_QUOTA))
    with _each_line(f, "/proc/self/mountinfo") as line:
        f.continue_if(~_scan(f, line, "%*d %*d %*s %4095s %4095s", root, mount_point))
        f.continue_if(~_contains(f, line, " - cgroup"))
        root_length = f.call_external("strlen", INDEX, root)
        with f.when(equal(f.call_external("strncmp", INT32, group, root, root_length), 0)):
            f.assign(quota, minimum(quota, f.call(_quota_with_ancestors, mount_point, group + root_length)))
    f.return_(quota)


@routine(POINTER)
def _find_control_group(f: FunctionBuilder, group: Expr) -> None:
    """Write the path of the process's group: that of version 1's `cpu` controller if any, else that of version 2."""
    version_1 = "%*d:%255[^:]:%4095[^\n]"
    version_2 = "0::%4095[^\n]"
    controllers = f.stack(_CONTROLLERS_BYTES)
    unused = f.stack(_PATH_BYTES)
    _end_text(f, group)
    with _each_line(f, "/proc/self/cgroup") as line:
        _scan(f, line, version_2, group)
        f.continue_if(~_scan(f, line, version_1, controllers, unused))
        with f.when(_contains(f, formatted(f, _CONTROLLERS_BYTES + 2, ",%s,", controllers), ",cpu,")):
            _scan(f, line, version_1, controllers, group)
            f.break_()


@routine(POINTER, POINTER, returns=INDEX)
def _quota_with_ancestors(f: FunctionBuilder, mount_point: Expr, group: Expr) -> None:
    """Return the tightest quota, rounded up, in a group's folder and in those above it as far as the mount point."""
    folder = formatted(f, _PATH_BYTES, "%s/%s", mount_point, group)
    end_of_mount_point = moved(folder, f.call_external("strlen", INDEX, mount_point))
    time = f.stack(1, INDEX)
    period = f.stack(1, INDEX)
    unused = f.stack(1, INDEX)
    quota = f.register(constant(_NO_QUOTA))
    with f.forever():
        f.store(time, constant(-1))  # with no limit, the file says -1 or "max"
        f.store(period, constant(-1))
        f.call(_read_numbers, folder, "cpu.max", time, period)
        f.call(_read_numbers, folder, "cpu.cfs_quota_us", time, unused)
        f.call(_read_numbers, folder, "cpu.cfs_period_us", period, unused)
        with f.when((time.load() > 0) & (period.load() > 0)):
            f.assign(quota, minimum(quota, (time.load() - 1) / period.load() + 1))

        last_slash = f.call_external("strrchr", POINTER, folder, c_int(ord("/")))
        f.return_if(last_slash < end_of_mount_point, quota)
        _end_text(f, last_slash)


@routine(POINTER, POINTER, POINTER, POINTER)
def _read_numbers(f: FunctionBuilder, folder: Expr, name: Expr, first: Expr, second: Expr) -> None:
    """Read up to two numbers from the start of a file. A number that the file does not give keeps its value."""
    with _opened(f, formatted(f, _PATH_BYTES, "%s/%s", folder, name)) as file:
        f.call_external("fscanf", INT32, file, "%ld %ld", first, second, variadic_from=2)


@contextmanager
def _opened(f: FunctionBuilder, path: Argument) -> Iterator[Expr]:
    """Run the block only if the file can be read."""
    file = f.call_external("fopen", POINTER, path, "re")
    with f.when(~is_null(file)):
        yield file
        f.call_external("fclose", INT32, file)


@contextmanager
def _each_line(f: FunctionBuilder, path: str) -> Iterator[Expr]:
    line = f.stack(_PATH_BYTES)
    with _opened(f, path) as file, f.forever():
        f.break_if(is_null(f.call_external("fgets", POINTER, line, c_int(_PATH_BYTES), file)))
        yield line.address


def _scan(f: FunctionBuilder, text: Expr, pattern: str, *fields: Argument) -> Expr:
    """Call `sscanf`, and return whether it filled every field."""
    return equal(f.call_external("sscanf", INT32, text, pattern, *fields, variadic_from=2), len(fields))


def _contains(f: FunctionBuilder, text: Expr, part: str) -> Expr:
    return ~is_null(f.call_external("strstr", POINTER, text, part))


def _end_text(f: FunctionBuilder, address: Expr) -> None:
    f.store(Pointer(address, UINT8), constant(0, UINT8))
