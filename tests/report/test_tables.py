import io

import pytest
from rich.console import Console

from strop.report.peers.comparison import Comparison, PeerResult, Refusal, Timing
from strop.report.tables import comparison_table, milliseconds

STROP = Timing("strop", "0.1.0", 0.02, 0.019, 0.021, 40, 0.1)


def render(comparison):
    console = Console(file=io.StringIO(), width=80, color_system=None)
    console.print(comparison_table(comparison))
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def test_figures_and_foreign_text_are_shown_as_they_are():
    peer = Timing("onnxruntime", "[/1.2]", 0.03, 0.029, 0.031, 30, 0.1)
    match = PeerResult("strop", "onnxruntime", 1.5, 3e-3, False)
    lines = render(Comparison(2, 9, (STROP, peer), (match,), (Refusal("openvino", "[/b] :smile:"),)))
    assert "strop 0.1.0 20.0 19.0-21.0 40" in lines
    assert "onnxruntime [/1.2] 30.0 29.0-31.0 30 1.50x 3.0e-03" in lines
    assert "strop and onnxruntime disagree by more than the budget." in lines
    assert "No result from openvino: [/b] :smile:" in lines


def test_strop_alone_has_no_ratio():
    lines = render(Comparison(1, 4, (STROP,), (), ()))
    assert (lines[0], lines[-1]) == ("Engine Median ms Quartiles Runs", "1 thread, 4 rounds.")


@pytest.mark.parametrize(("seconds", "text"), [(2.5, "2500"), (0.00912, "9.12"), (3.21e-6, "0.00321")])
def test_milliseconds(seconds, text):
    assert milliseconds(seconds) == text
