"""If, Loop and Scan, compiled once and compared with ONNX Runtime on several inputs."""

import dataclasses
import re

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, floats, run_onnxruntime

import strop
from strop import extend
from strop.codegen.cpu import dims
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.flow import BranchStep, LoopStep, ReadStep, all_steps

pytestmark = pytest.mark.filterwarnings("error")  # one program must serve every input


def parsed(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "own": 1, "ai.onnx.ml": 1]> {text}')


def fed(model, *arrays):
    return dict(zip((info.name for info in model.graph.input), map(np.asarray, arrays), strict=True))


def assert_agrees(model, *requests):
    compiled = strop.compile(model, threads=1)
    for arrays in requests:
        assert_same(compiled.run(None, fed(model, *arrays)), run_onnxruntime(model, fed(model, *arrays)))
    return compiled


def kernels_of(model):
    return prepare(model, Options.of(threads=1)).graph


def steps_of(graph, kind):
    return [step for step in all_steps(graph.flow) if isinstance(step, kind)]


# Loop


@pytest.mark.parametrize("count, condition", [("n", "c"), ("n", '""'), ('""', "c")])
def test_a_loop_may_lack_its_trip_count_or_its_condition(count, condition):
    model = parsed(f"""g (int64 n, bool c, float[2] x) => (float[2] y, float[?, 2] all) {{
        y, all = Loop({count}, {condition}, x) <body = b (int64[1] i, bool go, float[2] a)
            => (bool[1] on, float[2] next, float[2] part) <int64 three = {{3}}> {{
            on = Less(i, three)
            f = Cast<to = 1>(i)
            next = Add(a, f)
            part = Identity(a)
        }}>
    }}""")
    assert_agrees(model, *((n, c, floats(2)) for n in (2, 9, 0, -4) for c in (True, False)))


def test_counters_and_conditions_that_follow_from_the_turn_need_no_kernel():
    """This is how tf2onnx writes a recurrence, with the weights among the carried values."""
    model = parsed("""g (float[T, 2] x) => (float[2] y, int32 count, float[T, 2] all)
        <int64 first = {0}, int32 zero = {0}, int32 one = {1}, float[2] h0 = {1, 2}, float[2] w = {0.5, 3}> {
        shape = Shape(x)
        length = Gather(shape, first)
        steps = Cast<to = 6>(length)
        starts = Less(zero, steps)
        count, y, same, all = Loop(length, starts, zero, h0, w) <body = b
            (int64 i, bool go, int32 time, float[2] h, float[2] v)
            => (bool on, int32 later, float[2] next, float[2] v2, float[2] part) {
            row = Gather(x, time)
            sum = Add(row, h)
            next = Mul(sum, v)
            later = Add(time, one)
            on = Less(later, steps)
            v2 = Identity(v)
            part = Identity(next)
        }>
    }""")
    assert_agrees(model, [floats(5, 2)], [floats(1, 2)], [floats(0, 2)])
    graph = kernels_of(model)
    (step,) = steps_of(graph, LoopStep)
    assert (str(step.limit), step.goes_on, len(step.carried)) == ("n0", 1, 1)
    assert not steps_of(graph, ReadStep)
    assert [kernel.name for kernel in graph.kernels if kernel.segment == step.body[0].number] == ["sum"]


@pytest.mark.parametrize("dtype, code, factor", [("int32", 6, 1103515245), ("int64", 7, 10**11), ("int64", 7, 3**37)])
def test_arithmetic_on_the_turn_wraps_as_it_does_on_data(dtype, code, factor):
    model = parsed(f"""g (int64 n, float[7] x) => (float[?] y) <{dtype} factor = {{{factor}}}, {dtype} seven = {{7}}> {{
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool go, float part) {{
            turn = Cast<to = {code}>(i)
            hash = Mul(turn, factor)
            position = Mod(hash, seven)
            part = Gather(x, position)
        }}>
    }}""")
    assert_agrees(model, [100, floats(7)])


def test_after_no_turns_a_stacks_open_sizes_are_0():
    model = parsed("""g (int64 n, float[N, 2] x) => (float[?, N, 2] y) {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool go, float[N, 2] part) { part = Neg(x) }>
    }""")
    assert_agrees(model, (0, floats(3, 2)), (2, floats(3, 2)))


def test_a_value_that_is_handed_on_outlasts_the_turn_that_wrote_it():
    model = parsed("""g (int64 n, bool c, float[N] x) => (float[N] y) {
        y, middle, newest = Loop(n, "", x, x, x) <body = b (int64 i, bool go, float[N] a, float[N] b, float[N] d)
            => (bool go, float[N] a2, float[N] b2, float[N] d2) {
            sum = Add(a, d)
            d2 = Cos(sum)
            b2 = If(c) <then_branch = t () => (float[N] u) { u = Identity(d) },
                else_branch = e () => (float[N] v) { v = Sub(b, d2) }>
            a2 = Identity(b)
        }>
    }""")
    assert_agrees(model, (7, True, floats(5)), (6, False, floats(3)))


def test_a_loop_does_not_compute_what_nothing_reads():
    model = parsed("""g (int64 n, float[2] x) => (float[2] y) {
        y, unread, stack = Loop(n, "", x, x) <body = b (int64 i, bool go, float[2] a, float[2] b)
            => (bool go, float[2] next, float[2] other, float[2] part) {
            next = Neg(a)
            other = Exp(b)
            part = Sin(a)
        }>
    }""")
    assert_agrees(model, (3, floats(2)))
    assert not {"other", "part"} & {name for kernel in kernels_of(model).kernels for name in kernel.nodes}


@pytest.mark.parametrize("body", ["part = Gather(x, far)", "part = Reshape(x, misfit)"])
def test_a_body_that_cannot_run_is_valid_without_turns(body):
    model = parsed(f"""g (int64 n, float[2] x) => (int64[1] y, float[?, 1] all)
        <int64[1] start = {{7}}, int64[1] misfit = {{1}}> {{
        y, all = Loop(n, "", start) <body = b (int64 i, bool go, int64[1] far)
            => (bool go, int64[1] next, float[1] part) {{
            next = Mul(far, far)
            {body}
        }}>
    }}""")
    compiled = assert_agrees(model, (0, floats(2)))
    with pytest.raises(strop.InputError, match="node 'part'"):
        compiled.run(None, fed(model, 1, floats(2)))


def test_the_first_turn_may_change_a_rank():
    model = parsed("""g (int64 n, float[2] x) => (float[?] y, float[?] sums)
        <float zero = {0}, int64[1] flat = {-1}> {
        last, sums = Loop(n, "", zero) <body = b (int64 i, bool go, float[] a) => (bool go, float[] next, float sum) {
            next = Add(a, x)
            sum = ReduceSum<keepdims = 0>(next)
        }>
        y = Reshape(last, flat)
    }""")
    assert_agrees(model, *((n, floats(2)) for n in (3, 1, 0)))


@pytest.mark.parametrize("shape, axis", [("0", 1), ("0", -1), ("0, 0", 0), ("0, 0", -1)])
def test_a_loop_may_start_to_join_from_any_empty_tensor(shape, axis):
    model = parsed(f"""g (int64 n, float[N, 3] x) => (float[] y) <float[{shape}] empty = {{}}> {{
        y = Loop(n, "", empty) <body = b (int64 i, bool go, float[] a) => (bool go, float[] next) {{
            negated = Neg(x)
            next = Concat<axis = {axis}>(a, x, negated)
        }}>
    }}""")
    compiled = strop.compile(model, threads=1)
    x = floats(2, 3)
    for n in (1, 3):  # ONNX Runtime needs equal ranks; PyTorch does not
        assert_same(compiled.run(None, fed(model, n, x)), [np.concatenate([x, -x] * n, axis)])
    assert compiled.run(None, fed(model, 0, x))[0].size == 0


def test_deep_loops_build_each_body_only_a_few_times():
    calls = []

    @extend.operator(domain="own", op_type="Halve", handles_open_sizes=True)
    def halve(x):
        return extend.compute(x.shape, lambda i: x[i] * 0.5)

    build = halve.tracer.build
    halve.tracer.build = lambda *arguments: calls.append(1) or build(*arguments)
    text = "y8 = own.Halve(x8)"
    for k in reversed(range(8)):
        text = f"""y{k} = Loop(n, "", x{k}) <body = b (int64 i{k}, bool go{k}, float[2] x{k + 1})
            => (bool go{k}, float[2] y{k + 1}) {{ {text} }}>"""
    model = parsed(f"g (int64 n, float[2] x0) => (float[2] y0) {{ {text} }}")
    compiled = strop.compile(model, threads=1, plugins=[halve])
    assert compiled.run(None, fed(model, 1, np.float32([2, 4])))[0].tolist() == [1, 2]
    assert len(calls) < 20


def test_float16_passes_through_a_loop_in_a_branch_in_a_function():
    model = parsed("""g (bool c, int64 n, float16[N] x) => (float16[?] y) { y = own.F(c, n, x) }
        <domain: "own", opset_import: ["": 17]> F (c, n, x) => (y) {
        y = If(c) <then_branch = t () => (float16[?] grown) {
            grown = Loop(n, "", x) <body = b (int64 i, bool go, float16[?] a) => (bool on, float16[?] next) {
                on = Identity(go)
                next = Concat<axis = 0>(x, a)
            }>
        }, else_branch = e () => (float16[?] same) { same = Identity(x) }>
    }""")
    x = floats(3).astype(np.float16)
    assert_agrees(model, (True, 2, x), (False, 2, x), (True, 0, x))


# Scan


def test_a_scan_reads_views_along_any_axis_in_any_direction():
    model = parsed("""g (float[2] s, float[2, T] x, float[T, 2] z) => (float[2] y, float[2, T] a, float[T, 2] b) {
        y, a, unread, b = Scan(s, x, z) <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [-1, 0, 0], scan_output_directions = [0, 0, 1],
            body = b (float[2] h, float[2] p, float[2] q) => (float[2] next, float[2] u, float[2] v, float[2] w) {
            scaled = Mul(h, p)
            next = Add(scaled, q)
            u = Identity(next)
            v = Exp(h)
            w = Identity(next)
        }>
    }""")
    assert_agrees(model, *((floats(2), floats(2, n), floats(n, 2)) for n in (4, 1)))
    graph = kernels_of(model)
    (step,) = steps_of(graph, LoopStep)
    assert [kernel.name for kernel in graph.kernels if kernel.segment == step.body[0].number] == ["scaled"]


@pytest.mark.parametrize("lengths", ["n", '""'])
def test_a_scan_of_opset_8_has_a_batch_and_lengths(lengths):
    model = parsed(
        f"""g (int64[B] n, float[B, 2] s, float[B, T, 2] x) => (float[B, 2] y, float[B, T, 2] all) {{
        y, all = Scan({lengths}, s, x, x) <num_scan_inputs = 2, directions = [0, 1],
            body = b (float[2] h, float[2] p, float[2] q) => (float[2] next, float[2] part) {{
            scaled = Mul(h, p)
            next = Add(scaled, q)
            part = Identity(next)
        }}>
    }}""",
        opset=8,
    )
    assert_agrees(model, ([4, 1, 2], floats(3, 2), floats(3, 4, 2)), ([1], floats(1, 2), floats(1, 1, 2)))


# Ranks that differ


def squeezed(result, x, axis):
    """What PyTorch writes for `result = x.squeeze(axis)`."""
    return f"""
        {result}_axis = Constant<value = int64[1] {{{axis}}}>()
        {result}_one = Constant<value = int64[1] {{1}}>()
        {result}_shape = Shape({x})
        {result}_size = Gather({result}_shape, {result}_axis)
        {result}_is_one = Equal({result}_size, {result}_one)
        {result} = If({result}_is_one) <
            then_branch = t () => (float[] {result}_t) {{ {result}_t = Squeeze({x}, {result}_axis) }},
            else_branch = e () => (float[] {result}_e) {{ {result}_e = Identity({x}) }}>
    """


def test_two_values_of_uncertain_rank_meet():
    model = parsed(f"""g (float[2, A] x, float[2, B] z) => (float[?] y) <int64[1] flat = {{-1}}> {{
        {squeezed("a", "x", 1)}
        early = Neg(a)
        {squeezed("b", "z", 1)}
        other = Exp(b)
        product = Mul(early, other)
        y = Reshape(product, flat)
    }}""")
    assert_agrees(model, *((floats(2, a), floats(2, b)) for a, b in [(1, 1), (1, 2), (2, 1), (3, 3)]))


def test_an_uncertain_rank_leaves_a_function_and_a_branch():
    model = parsed(f"""g (bool c, float[2, A] x) => (float[?] y) <int64[1] flat = {{-1}}> {{
        t = If(c) <then_branch = t () => (float[] u) {{ u = own.F(x) }},
            else_branch = e () => (float[] v) {{ v = Neg(x) }}>
        normal = Softmax(t)
        y = Reshape(normal, flat)
    }}
    <domain: "own", opset_import: ["": 17]> F (x) => (y) {{ {squeezed("s", "x", 1)} y = Abs(s) }}""")
    assert_agrees(model, *((c, floats(2, a)) for c in (True, False) for a in (1, 3)))


def test_a_row_of_uncertain_ranks_does_not_multiply_the_code():
    text = ""
    for k in range(8):
        text += f"""{squeezed(f"s{k}", f"x{k}", 1)} n{k} = Softmax(s{k}) x{k + 1} = Reshape(n{k}, rows)"""
    model = parsed(f"g (float[2, A] x0) => (float[2, A] x8) <int64[2] rows = {{2, -1}}> {{ {text} }}")
    assert len(kernels_of(model).kernels) < 8 * 8


def test_a_branch_that_later_nodes_do_not_fit_becomes_a_requirement():
    model = parsed(f"""g (float[2, 3, A] x) => (float[2, 2] y) {{
        {squeezed("s", "x", 2)}
        y = Gemm<transB = 1>(s, s)
    }}""")
    compiled = assert_agrees(model, [floats(2, 3, 1)])
    assert not steps_of(kernels_of(model), BranchStep)
    with pytest.raises(strop.ShapeError, match=r"node 's', whose second branch cannot run \(node 'y' \(Gemm\)"):
        compiled.run(None, fed(model, floats(2, 3, 2)))


def test_a_branch_that_cannot_be_built_fails_only_the_runs_that_take_it():
    model = parsed("""g (bool c, float[3] x) => (float[?] y) <int64[1] two = {2}> {
        y = If(c) <then_branch = t () => (float[?] a) { a = Reshape(x, two) },
            else_branch = e () => (float[?] b) { b = Neg(x) }>
    }""")
    compiled = assert_agrees(model, (False, floats(3)))
    with pytest.raises(strop.ShapeError, match=r"node 'y', whose first branch cannot run \(node 'a' \(Reshape\)"):
        compiled.run(None, fed(model, True, floats(3)))


def test_squeeze_without_axes_drops_what_is_1_in_each_run():
    model = parsed("""g (float[A, 1, B] x) => (float[] y, float[?] z) <float zero = {0}, int64[1] flat = {-1}> {
        y = Squeeze(x)
        is_positive = Greater(x, zero)
        marks = Reshape(is_positive, flat)
        row = NonZero(marks)
        positions = Squeeze(row)
        line = Reshape(x, flat)
        picked = Gather(line, positions)
        z = Reshape(picked, flat)
    }""")
    assert_agrees(model, *([floats(a, 1, b)] for a in (1, 3) for b in (1, 2)), [np.float32([[[1, -1]]])])


def test_data_may_decide_the_rank_of_an_output(tmp_path):
    model = parsed("""g (bool c, float[N, 1] x) => (float[] y, float[N, 1] z) <int64[1] one = {1}> {
        y = If(c) <then_branch = t () => (float[] a) { a = Squeeze(x, one) },
            else_branch = e () => (float[] b) { b = Unsqueeze(x, one) }>
        z = Neg(x)
    }""")
    assert_agrees(model, (True, floats(3, 1)), (False, floats(2, 1))).save(tmp_path / "model.strop")
    loaded = strop.load(tmp_path / "model.strop")
    assert [(output.name, output.shape) for output in loaded.get_outputs()] == [("y", []), ("z", ["N", 1])]
    assert loaded.run(["y"], fed(model, True, floats(3, 1)))[0].shape == (3,)


def test_the_parts_of_a_stack_must_have_one_rank():
    model = parsed("""g (int64 n, float[N, 1] x) => (float[] y) <int64 two = {2}, int64[1] one = {1}> {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool go, float[] part) {
            is_early = Less(i, two)
            part = If(is_early) <then_branch = t () => (float[] a) { a = Squeeze(x, one) },
                else_branch = e () => (float[] b) { b = Neg(x) }>
        }>
    }""")
    with pytest.raises(strop.UnsupportedError, match=r"node 'part' \(If\): the rank of its result differs"):
        strop.compile(model)


def test_a_branch_that_only_shapes_decide_has_room_to_note_its_path():
    model = parsed("""g (float[N] x) => (float[N] y) <int64 three = {3}> {
        length = Size(x)
        c = Less(length, three)
        y = If(c) <then_branch = t () => (float[N] a) { a = Neg(x) }, else_branch = e () => (float[N] b) { b = Abs(x) }>
    }""")
    manifest = assert_agrees(model, [floats(2)], [floats(5)])._program.manifest
    layout = dims.layout_of(manifest)
    assert layout.length - layout.visits >= manifest.segments > 1


def test_what_one_result_must_meet_is_not_asked_of_another():
    """The last node shows that `a` has one size in both branches, so only `b` keeps a symbol of its own."""
    model = parsed("""g (bool c, float[N] x, float[M] z, float[2] p, float[3] q, float[4] w)
        => (float y, float[?] b, float dot) {
        a, b = If(c) <then_branch = t () => (float[N] u, float[2] v) { u = Relu(x) v = Relu(p) },
            else_branch = e () => (float[M] s, float[3] t) { s = Neg(z) t = Neg(q) }>
        y = MatMul(a, w)
        dot = MatMul(x, z)
    }""")
    assert_agrees(model, *([c, floats(4), floats(4), floats(2), floats(3), floats(4)] for c in (True, False)))


def test_what_a_size_must_meet_is_not_asked_of_its_half():
    """The last node shows that the size is `2 * d`, so it is `d` that a run reads."""
    model = parsed("""g (int64[1] d, float[N] x, float[M] z, float[4] w) => (float y, float dot) {
        n = Shape(x)
        m = Shape(z)
        are_equal = Equal(n, m)
        two = Constant<value_ints = [2]>()
        doubled = Mul(d, two)
        size = Where(are_equal, doubled, d)
        ones = ConstantOfShape<value = float[1] {1}>(size)
        y = MatMul(ones, w)
        dot = MatMul(x, z)
    }""")
    assert_agrees(model, [[2], floats(3), floats(3), floats(4)])


def test_what_one_axis_of_a_sequence_must_meet_is_not_asked_of_another():
    """The last node shows that the parts have one height, so only their widths are compared."""
    model = parsed("""g (int64 n, float[N, K] x, float[M, L] z, float[4] w) => (float[?, ?] y, float[K, L] product) {
        empty = SequenceEmpty<dtype = 1>()
        parts = Loop(n, "", empty) <body = b (int64 i, bool go, seq(float[?, ?]) a) => (bool go, seq(float[?, ?]) c) {
            longer = SequenceInsert(a, x)
            c = SequenceInsert(longer, z)
        }>
        stack = ConcatFromSequence<axis = 0, new_axis = 1>(parts)
        y = MatMul(w, stack)
        product = Gemm<transA = 1>(x, z)
    }""")
    assert_agrees(model, [2, floats(4, 3), floats(4, 3), floats(4)])


# Copies and weights


def test_a_value_that_a_branch_passes_on_is_not_copied():
    model = parsed("""g (bool c, float[N] x, float[M] z) => (float[?] y, float[N] same) {
        chosen, kept = If(c) <then_branch = t () => (float[?] a, float[?] b) { a = Identity(x)  b = Identity(x) },
            else_branch = e () => (float[?] d, float[?] f) { d = Identity(z)  f = Identity(x) }>
        y = Neg(chosen)
        same = Abs(kept)
    }""")
    assert_agrees(model, (True, floats(2), floats(3)), (False, floats(2), floats(3)))
    assert [kernel.name for kernel in kernels_of(model).kernels] == ["y", "same"]


def test_branches_store_equal_weights_once(tmp_path):
    model = parsed("""g (bool c, float[1, 256] x) => (float[1, 256] y) {
        y = If(c) <then_branch = t () => (float[1, 256] a) { a = MatMul(x, v) },
            else_branch = e () => (float[1, 256] b) { n = Neg(x)  b = MatMul(n, w) }>
    }""")
    weights = floats(256, 256) / 16
    for attribute, name in zip(model.graph.node[0].attribute, "vw"):
        attribute.g.initializer.append(onnx.numpy_helper.from_array(weights, name))
    assert_agrees(model, (True, floats(1, 256)), (False, floats(1, 256))).save(tmp_path / "model.strop")
    assert (tmp_path / "model.strop").stat().st_size < 1.5 * weights.nbytes


# Plugins and dumps

GROWING = """g (bool c, float[N] x) => (float[?] y) <int64 n = {2}> {
    y = Loop(n, "", x) <body = b (int64 i, bool go, float[?] a) => (bool go, float[?] next) {
        part = If(c) <then_branch = t () => (float[?] u) { u = %s(a) },
            else_branch = e () => (float[?] v) { v = Abs(a) }>
        next = Concat<axis = 0>(part, a)
    }>
}"""


@pytest.mark.parametrize("handles_open_sizes", [True, False])
def test_a_users_pass_rewrites_sub_graphs(handles_open_sizes):
    shapes = []

    @extend.graph_pass(handles_open_sizes=handles_open_sizes)
    def drop_negations(graph):
        shapes.extend(node.shape for node in graph.nodes)
        return graph.rewrite(lambda node, _: node.inputs[0] if node.op == extend.Elementwise("neg") else node)

    compiled = strop.compile(parsed(GROWING % "Neg"), threads=1, pipeline=strop.Pipeline(passes=[drop_negations]))
    assert compiled.run(None, {"c": np.array(True), "x": np.float32([-3])})[0].tolist() == [-3] * 4
    assert any(extend.is_open(size) for shape in shapes for size in shape) == handles_open_sizes


def test_a_users_pass_must_keep_what_decides_sizes():
    @extend.graph_pass(handles_open_sizes=True)
    def careless(graph):
        return dataclasses.replace(graph, nodes=tuple(x for x in graph.nodes if x.op.kind != "read_sizes"))

    with pytest.raises(strop.PluginError, match="'careless' broke the graph: it dropped"):
        strop.compile(parsed(GROWING % "Neg"), pipeline=strop.Pipeline(passes=[careless]))


@pytest.mark.parametrize("bound", [None, {"N": 2}])
def test_an_operator_that_needs_numbers_is_refused_where_a_run_decides_a_size(bound):
    @extend.operator(domain="own", op_type="Halve")
    def halve(x):
        return extend.compute(x.shape, lambda i: x[i] * 0.5)

    with pytest.raises(strop.UnsupportedError, match="the operator 'halve' needs the sizes of its inputs as numbers"):
        strop.compile(parsed(GROWING % "own.Halve"), dims=bound, plugins=[halve])


def test_a_dump_shows_sub_graphs_and_the_flow(tmp_path):
    strop.tasks(parsed(GROWING % "Neg"), pipeline=strop.Pipeline(dump=tmp_path))
    first, *_, last = (path.read_text() for path in sorted(tmp_path.iterdir()))
    assert re.search(r"for n\d in range\(2\):  # 'y'\n    %\d = carried\(first='x'\)", first)
    assert re.search(r"\n    %\d = if n\d:  # 'part'\n        %\d = neg\(", first)
    assert re.search(r"\n    if n\d:\n        kernel 'u'", last)


# Refusals


def test_a_refusal_lists_the_obstacles_of_every_sub_graph():
    model = parsed("""g (bool c, int64 n, float[2] x) => (float[2] y, float[2] z) {
        y = If(c) <then_branch = t () => (float[2] b) { a = own.First(x)  b = own.Second(a) },
            else_branch = e () => (float[2] f) { d = Neg<odd = 1>(x)  e = Abs<strange = 1>(x)  f = Add(d, e) }>
        z = Loop(n, "", y) <body = b (int64 i, bool go, float[2] h)
            => (bool go, float[2] k) { k = ai.onnx.ml.Scaler(h) }>
    }""")
    with pytest.raises(strop.UnsupportedError) as caught:
        strop.compile(model)
    for words in (
        "own.First: node 'a'",
        "own.Second: node 'b'",
        "ai.onnx.ml.Scaler: node 'k'",
        "Strop does not run ai.onnx.ml",
        "node 'y' (If): node 'd' (Neg): Strop does not support the attribute 'odd'",
        "node 'y' (If): node 'e' (Abs): Strop does not support the attribute 'strange'",
    ):
        assert words in str(caught.value)


def test_strings_and_training_are_refused_in_so_many_words():
    model = parsed("""g (string[2] text, float[2] x) => (string[2] y, float[2] z) {
        y = StringNormalizer(text)
        z = ai.onnx.preview.training.Momentum(x)
    }""")
    with pytest.raises(strop.UnsupportedError) as caught:
        strop.compile(model)
    for words in ("does not compute with strings", "does not train models", "input 'text' has type string"):
        assert words in str(caught.value)


def test_a_model_that_is_compiled_for_each_shape_keeps_its_branches_and_loops():
    model = parsed("""g (bool c, float[2, 2] x, int64[K] point) => (float[?] y) <int64[1] flat = {-1}> {
        picked = GatherND(x, point)
        line = Reshape(picked, flat)
        y = own.Grow(c, line)
    }
    <domain: "own", opset_import: ["": 17]> Grow (c, x) => (y) {
        n = Constant<value = int64 {2}>()
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[?] a) => (bool on, float[?] next) {
            on = Identity(go)
            next = Concat<axis = 0>(a, x)
        }>
    }""")
    with pytest.warns(UserWarning, match="compiled again for each new shape"):
        assert_agrees(model, (True, floats(2, 2), [1]), (False, floats(2, 2), [1]), (True, floats(2, 2), [0, 1]))


def test_a_branch_that_is_never_taken_may_hold_anything():
    model = parsed("""g (float[2] x) => (float[2] y) <bool c = {0}> {
        y = If(c) <then_branch = t () => (float[2] a) { a = own.Unknown(x) },
            else_branch = e () => (float[2] b) { b = Neg(x) }>
    }""")
    assert strop.compile(model).run(None, fed(model, np.float32([1, 2])))[0].tolist() == [-1, -2]
