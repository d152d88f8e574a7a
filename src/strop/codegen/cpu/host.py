"""The object code of a host function, and of the thread pool that it runs on."""

from functools import cache, partial

from msgspec.structs import astuple, replace

from strop.codegen.cpu.cache import cached_function
from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.machine import object_code, quick_object_code
from strop.codegen.cpu.pool import POOL_FUNCTIONS, PoolInterface
from strop.codegen.cpu.pool.width import BARRIER_CYCLES
from strop.codegen.cpu.systems import system_builder
from strop.ir.dtypes import BOOL, INDEX, POINTER
from strop.ir.expr import Var, constant
from strop.ir.functions import Forever, Function, FunctionBuilder, Invoke, Return, build_functions, is_null, symbol
from strop.ir.host import (
    MAIN,
    OUT_OF_MEMORY,
    STOPPED,
    Allocate,
    Copy,
    HostFunction,
    LaunchStage,
    StopIfAsked,
    UseScratch,
)
from strop.ir.loops import If, Let, Loop, Statement, Store
from strop.targets import Target
from strop.targets.host import MOST_THREADS

_BODY = "host_body"


@cache
def pool_object(target: Target) -> bytes:
    def build() -> bytes:
        functions = build_functions(POOL_FUNCTIONS, partial(system_builder, target))
        return object_code(render_functions(functions, target), target)

    return cached_function(f"pool {BARRIER_CYCLES} {MOST_THREADS}", target, build)


def host_object(host: HostFunction, target: Target) -> bytes:
    """Return an object that defines `MAIN`, and imports only the stages that it launches."""
    address = Var(POINTER, 1, "pool")
    pool = PoolInterface(address)
    parameters = (address, host.buffers, host.dims)
    body = [Let(host.threads, pool.threads.load()), *_lowered(host.body, pool)]
    # The body returns in many places, and the pool must see the end of each run.
    own_status = Var(INDEX, 1, "status")
    status = Var(INDEX, 1, "status")
    wrapper: list[Statement] = [
        Invoke(own_status, symbol(_BODY), parameters),
        Invoke(status, pool.end_run.load(), (address, own_status)),
        Return(status),
    ]
    functions = [
        Function(_BODY, parameters, INDEX, body, is_exported=False),
        Function(MAIN, parameters, INDEX, wrapper, is_exported=True),
        *(FunctionBuilder().build(routine, is_exported=False) for routine in host.routines),
    ]
    return quick_object_code(render_functions(functions, target), target)


def _lowered(statements: list[Statement], pool: PoolInterface) -> list[Statement]:
    """Replace the host function's own statements with calls of the pool."""
    launch = pool.launch.load()
    lowered: list[Statement] = []
    for statement in statements:
        match statement:
            case LaunchStage():
                lowered.append(Invoke(None, launch, (pool.address, *astuple(statement))))
            case Allocate(var, block, nbytes):
                lowered.append(Invoke(var, pool.allocate.load(), (pool.address, block, nbytes)))
                lowered.append(If(is_null(var), [Return(constant(OUT_OF_MEMORY))]))
            case Copy(destination, source, nbytes):
                lowered.append(Invoke(None, pool.copy.load(), (pool.address, destination, source, nbytes)))
            case UseScratch(address, stride):
                lowered.append(Store(pool.scratch, address, 1))
                lowered.append(Store(pool.scratch_stride, stride, 1))
            case StopIfAsked():
                must_stop = Var(BOOL, 1, "must_stop")
                lowered.append(Invoke(must_stop, pool.must_stop.load(), (pool.address,)))
                lowered.append(If(must_stop, [Return(constant(STOPPED))]))
            case If() | Loop() | Forever():
                lowered.append(replace(statement, body=_lowered(statement.body, pool)))
            case _:
                lowered.append(statement)
    return lowered
