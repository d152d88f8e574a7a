"""AutoTVM's logs, and TVM's target strings."""

import base64
import json
import pickle

import pytest

import strop


def tensor(*shape, dtype="float32"):
    return ["TENSOR", shape, dtype]


def new(name, *args, error=0):
    result = [[1e9 if error else 0.001], error, 1.0, 1.6e9]
    return json.dumps({"input": ["llvm -keys=cpu", name, args, {}], "config": {}, "result": result, "version": 0.2})


def old(*workload):
    return json.dumps({"i": ["llvm", "topi_nn_x", [], {}, workload, {}], "r": [[0.001], 0, 1.0, 1.5e9], "v": 0.1})


X, W = tensor(1, 8, 10, 10), tensor(16, 8, 3, 3)
CONV = strop.task("conv", (1, 8, 10, 10), (16, 8, 3, 3), pads=1)
DEPTHWISE = strop.task("conv", (1, 8, 10, 10), (16, 1, 3, 3), strides=2, pads=(0, 0, 1, 1), groups=8)
DENSE = strop.task("matmul", (2, 32), (32, 10))
CONV_LINE = new("conv2d_NCHWc.x86", X, W, [1, 1], [1, 1, 1, 1], [1, 1], "NCHW", "NCHW", "float32")
DENSE_LINE = new("dense_pack.x86", tensor(2, 32), tensor(10, 32), None, "float32")


def read(tmp_path, *lines, encoding="utf-8", ending="\n"):
    (tmp_path / "tuning.log").write_bytes(ending.join(lines).encode(encoding))
    return strop.tasks(tmp_path / "tuning.log")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_log_may_be_one_json_array(tmp_path, indent):
    array = json.dumps([json.loads(CONV_LINE), json.loads(DENSE_LINE)], indent=indent)
    assert list(read(tmp_path, array)) == list(read(tmp_path, CONV_LINE, DENSE_LINE)) != []


@pytest.mark.parametrize(
    ("line", "task"),
    [
        (CONV_LINE, CONV),
        (new("conv2d_nchw_winograd.arm_cpu", X, W, 1, 1, 1, "float32", error=4), CONV),
        (new("CONV2D_NCHW.cuda", X, W, 1, "SAME", 1, "float32"), CONV),
        (new("conv2d_NCHWc.x86", tensor(1, 2, 10, 10, 4), tensor(2, 2, 3, 3, 4, 8), 1, 1, 1, "NCHW4c", "NCHW8c"), CONV),
        (new("conv2d_nhwc.cuda", tensor(1, 10, 10, 8), tensor(3, 3, 8, 16), 1, [1, 1], 1, "float32"), CONV),
        (
            old(
                "conv2d", [1, 8, 10, 10, "float32"], [16, 8, 3, 3, "float32"], [1, 1], [1, 1], [1, 1], "NCHW", "float32"
            ),
            CONV,
        ),
        (new("depthwise_conv2d_nchw.arm_cpu", X, tensor(8, 2, 3, 3), 2, [0, 0, 1, 1], 1, "float32"), DEPTHWISE),
        (
            new("conv2d_nchw.cuda", X, W, [2, 1], [1, 2], [1, 2], "float32"),
            strop.task("conv", X[1], W[1], strides=(2, 1), pads=(1, 2, 1, 2), dilations=(1, 2)),
        ),
        (
            new("conv2d_transpose_nchw.cuda", X, tensor(8, 4, 3, 3), [2, 2], [1, 1], "float32", [1, 1]),
            strop.task("conv_transpose", X[1], (8, 4, 3, 3), strides=2, pads=(1, 1, 0, 0)),
        ),
        (
            new("conv2d_transpose_nchw.cuda", X, tensor(8, 4, 3, 3), 1, 0, "float32", [0, 0], 2),
            strop.task("conv_transpose", X[1], (8, 4, 3, 3), groups=2),
        ),
        (DENSE_LINE, DENSE),
        (old("dense", [2, 32, "float32"], [10, 32, "float32"], 0, "float32"), DENSE),
        (new("batch_matmul.x86", tensor(4, 5, 6), tensor(4, 7, 6)), strop.task("matmul", (4, 5, 6), (4, 6, 7))),
    ],
)
def test_workloads_become_tasks(tmp_path, line, task):
    assert list(read(tmp_path, line)) == [task]


def test_unusable_workloads_are_counted_with_reasons(tmp_path):
    int8 = new("conv2d_NCHWc_int8.x86", tensor(1, 8, 4, 4, dtype="uint8"), W, 1, 1, 1)
    found = read(
        tmp_path,
        CONV_LINE,
        int8,
        int8.replace("NCHWc_int8.x86", "nchw_winograd.cuda"),
        new("softmax.cuda", X),
        new("conv2d_nchw.cuda", X),
        CONV_LINE,
    )
    assert list(found) == [CONV]
    assert found.summary.unusable == {
        "its tensors are uint8, and only float32 is tuned": 1,
        "Strop has no task for softmax": 1,
        "the arguments of conv2d_nchw.cuda are not in a known form (tuning.log, line 5)": 1,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_logs_as_people_save_them(tmp_path, encoding, ending):
    lines = "# réseau", "", CONV_LINE + "  ", "   ", "  # more", DENSE_LINE, ""
    assert list(read(tmp_path, *lines, encoding=encoding, ending=ending)) == [CONV, DENSE]


def test_a_log_may_start_with_zeros(tmp_path):
    assert list(read(tmp_path, "\0" * 16 + CONV_LINE, DENSE_LINE)) == [CONV, DENSE]


def test_a_cut_off_last_line_is_reported_and_skipped(tmp_path):
    with pytest.warns(UserWarning, match=r"tuning.log, line 2: the last line is cut off"):
        assert list(read(tmp_path, CONV_LINE, DENSE_LINE[:70])) == [CONV]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ((CONV_LINE, DENSE_LINE[:70], CONV_LINE), r"line 2, column \d+: not valid JSON"),
        ((CONV_LINE, "hello"), "line 2, column 1: not valid JSON"),
        ((CONV_LINE, "", '{"other": 1}'), "line 3: not an AutoTVM record"),
        (('{"i": [["[\\"ab12\\"]", "llvm"], [[], []]], "r": [[0.1], 0, 1, 1], "v": "v0.6"}',), "Ansor.*ONNX model"),
        (('["0x8f3a", "AAAABBBB"]',), "MetaSchedule.*ONNX model"),
        (("llvm\t" + base64.b64encode(pickle.dumps(("conv2d", [1] * 9))).decode(),), "pickle, which Strop never loads"),
    ],
)
def test_refusals(tmp_path, lines, message):
    with pytest.raises(strop.InputError, match=f"tuning.log.*{message}"):
        read(tmp_path, *lines)


def test_a_metaschedule_folder(tmp_path):
    (tmp_path / "database_workload.json").write_text("")
    with pytest.raises(strop.InputError, match="MetaSchedule"):
        strop.tasks(tmp_path)


@pytest.mark.parametrize(
    ("text", "name", "instruction"),
    [
        ("llvm -mcpu=core-avx2", "avx2", "ymm"),
        ("llvm -keys=cpu -mcpu=skylake-avx512 -link-params=0 -num-cores=4", "avx512", "zmm"),
        ("llvm -link-params -mcpu znver2", "avx2", "ymm"),
        ("llvm -mattr=+sse4.2", "sse4", "mulps"),
        ("llvm -device=arm_cpu -mtriple=aarch64-linux-gnu -mattr=+neon", "neon", "fmla"),
        ("llvm -device=arm_cpu -model=rk3399 -target=aarch64-linux-gnu", "neon", "fmla"),
    ],
)
def test_target_strings_need_no_such_device(text, name, instruction):
    explained = strop.explain("zoo:tiny", strop.tasks("zoo:tiny")[0].id, target=text)
    assert explained.device.target == name and instruction in explained.asm


def test_plain_llvm_is_this_machine_and_others_are_refused():
    assert strop.compile("zoo:tiny", target="llvm").target == strop.compile("zoo:tiny").target
    for text, message in [("llvm -mtriple=armv7l-linux-gnueabihf", "no target for armv7l"), ("llvm -mcpu=z80", "z80")]:
        with pytest.raises(strop.InputError, match=message):
            strop.compile("zoo:tiny", target=text)
