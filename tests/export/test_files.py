"""What is written, and what is refused. None of this needs a C compiler."""

import sys

import pytest
from networks import convolutions, fingerprint

import strop
from strop import InputError


@pytest.mark.parametrize(
    ("file", "given", "name"),
    [
        ("libnet.a", None, "net"),
        ("res-net 1.8.o", None, "res_net_1_8"),
        ("lib3d.a", None, "model_3d"),
        ("a.o", "B", "B"),
    ],
)
def test_names(lookup, tmp_path, file, given, name):
    header = strop.save_library(lookup, tmp_path / file, name=given)
    assert sorted(tmp_path.iterdir()) == sorted([tmp_path / file, header]) and header.name == f"{name}.h"
    assert (
        f"int {name}_run({name}_handle *handle, const void *const *inputs, void *const *outputs);" in header.read_text()
    )


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("m.exe", {}, "what kind of library"),
        ("lib.a", {}, "gives no name for C"),
        ("m.a", {"name": "../up"}, "not a name for C"),
        ("m.a", {"name": "m\n"}, "not a name for C"),
        ("m.a", {"name": ""}, "not a name for C"),
        ("libpthread.a", {}, "clash with the C library"),
        ("libsem.a", {}, "clash with the C library"),  # sem_destroy
        ("missing/m.a", {}, "cannot write"),
        ("m.so", {"cc": "no-such-compiler -O2"}, "no program 'no-such-compiler'"),
        ("m.so", {"cc": "'"}, "not a command"),
        ("m.so", {"cc": ""}, "not a command"),
        ("m.so", {"cc": "sh -c 'echo no room >&2; exit 1'"}, "could not link:\nno room"),
    ],
)
def test_a_refusal_leaves_no_file(lookup, tmp_path, file, options, message):
    with pytest.raises(InputError, match=message):
        strop.save_library(lookup, tmp_path / file, **options)
    assert not list(tmp_path.iterdir())


def test_what_cannot_become_a_library(lookup, lookup_proto, tmp_path):
    with pytest.raises(InputError, match=r"Use strop\.compile first"):
        strop.save_library(lookup_proto, tmp_path / "m.a")
    with pytest.raises(strop.ShapeError, match="fixed shapes"):
        for_each_shape = strop.compile(convolutions((4, 1), batch="n"), pipeline=strop.Pipeline(passes=lambda x: x))
        strop.save_library(for_each_shape, tmp_path / "m.a")
    if sys.platform == "linux":
        with pytest.raises(InputError, match="is for macOS"):
            strop.save_library(lookup, tmp_path / "m.dylib")


def test_no_compiler(lookup, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(strop.StropError, match=r"extra cross with: pip install .ziglang>="):
        strop.save_library(lookup, tmp_path / "m.so")
    strop.save_library(lookup, tmp_path / "m.a")


def test_nothing_precious_is_replaced(lookup, tmp_path):
    lookup.save(tmp_path / "stored")
    stored = (tmp_path / "stored").rename(tmp_path / "stored.a")
    with pytest.raises(InputError, match="also an input"):
        strop.save_library(stored, stored)
    (tmp_path / "mine.h").write_text("int mine;")
    with pytest.raises(InputError, match="not written by Strop"):
        strop.save_library(lookup, tmp_path / "mine.a")
    (tmp_path / "folder.a").mkdir()
    with pytest.raises(InputError, match="cannot write"):
        strop.save_library(lookup, tmp_path / "folder.a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.a", "mine.h", "stored.a"]


def test_a_strop_file_gives_the_same_bytes_as_its_model(lookup, tmp_path):
    lookup.save(tmp_path / "m.strop")
    seen = set()
    for source in (lookup, tmp_path / "m.strop"):
        header = strop.save_library(source, tmp_path / "m.a")
        seen.add((fingerprint(tmp_path / "m.a"), fingerprint(header)))
    assert len(seen) == 1
