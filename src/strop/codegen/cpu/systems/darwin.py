"""macOS."""

from strop.codegen.cpu.systems.posix import PosixBuilder, formatted
from strop.ir.dtypes import BOOL, INDEX, INT32, POINTER
from strop.ir.expr import FALSE, Expr, Index, cast, equal
from strop.ir.functions import NULL, FunctionBuilder, c_int, routine
from strop.targets.features import ArmFeature

_NAME_BYTES = 64


class DarwinBuilder(PosixBuilder):
    clock = 8  # CLOCK_UPTIME_RAW, since CLOCK_MONOTONIC counts only whole microseconds
    rough_clock = clock  # the approximate ones move only when threads switch, and this one is quick enough
    private_anonymous = 0x1002
    page_size_name = 29
    page_count_name = 200

    def ask_for_huge_pages(self, address: Expr, nbytes: Index) -> None:
        """There are none to ask for."""

    def usable_cores(self) -> Expr:
        return self.call(_fast_cores)

    def request_matrix_unit(self) -> Expr:
        return FALSE

    def has_arm_feature(self, feature: ArmFeature) -> Expr:
        answer = self.stack(1, INT32)
        self.store(answer, c_int(0))
        self.call(_read_setting, feature.sysctl, c_int(0), answer, INT32.bytes)
        return equal(answer.load(), 1)


@routine(returns=INDEX)
def _fast_cores(f: FunctionBuilder) -> None:
    """Count the cores of the first performance level, and of each later one that is not for efficiency.

    Strop counts the cores of its own machine by the same rule.
    """
    count = f.stack(1, INT32)
    f.store(count, c_int(1))
    f.call(_read_setting, "hw.physicalcpu", c_int(0), count, INT32.bytes)  # before macOS 12 there are no levels
    f.call(_read_setting, "hw.perflevel%d.physicalcpu", c_int(0), count, INT32.bytes)
    cores = f.register(count.load())

    name = f.stack(_NAME_BYTES)
    level = f.register(c_int(0))
    with f.forever():
        f.assign(level, level + 1)
        f.break_if(~f.call(_read_setting, "hw.perflevel%d.name", level, name, _NAME_BYTES))
        f.continue_if(equal(f.call_external("strcmp", INT32, name, "Efficiency"), 0))
        f.store(count, c_int(0))
        f.call(_read_setting, "hw.perflevel%d.physicalcpu", level, count, INT32.bytes)
        f.assign(cores, cores + count.load())
    f.return_(cast(cores, INDEX))


@routine(POINTER, INT32, POINTER, INDEX, returns=BOOL)
def _read_setting(f: FunctionBuilder, pattern: Expr, level: Expr, value: Expr, value_bytes: Expr) -> None:
    """Read the setting whose name is `pattern` with `level` in it. If there is none, `value` stays as it is."""
    room = f.stack(1, INDEX)
    f.store(room, value_bytes)
    name = formatted(f, _NAME_BYTES, pattern, level)
    f.return_(equal(f.call_external("sysctlbyname", INT32, name, value, room, NULL, 0), 0))
