import pytest
from typer.testing import CliRunner

from avdetect.benchmark.run import BENCHMARKS, select_benchmarks
from avdetect.benchmark.timing import Measurement
from avdetect.cli import app
from avdetect.utils.errors import AvdetectError


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_output_agrees_with_baseline(name, toy_model):
    arguments = ["benchmark", "--quick", "--only", name, "--model", str(toy_model), "--device", "cpu"]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    header, _, *rows = (line for line in result.stdout.splitlines() if line.startswith("|"))
    assert rows and all(row.count("|") == header.count("|") for row in rows)


def test_row_shows_speedup_and_disagreement():
    row = Measurement("work", "baseline", 2, 1, difference=0.5, tolerance=0.1)
    assert not row.agrees
    assert row.format_markdown() == "| work | baseline | 2.000 | 1.000 | 2.00× | 5.0e-01 > 0.1 |  |"
    assert not Measurement("work", "baseline", 2, 1, difference=float("nan")).agrees


def test_unknown_benchmark_name_is_rejected():
    with pytest.raises(AvdetectError, match="unknown benchmark 'fastest'"):
        select_benchmarks(["live", "fastest"])
