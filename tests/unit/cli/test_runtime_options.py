import typer
from typer.testing import CliRunner

from avdetect.cli import options


def test_runtime_options_reach_command_as_one_mapping():
    app = typer.Typer()
    calls = []

    @app.command()
    @options.add_runtime_options(exclude=("whole",))
    def score(path: str, model: options.Model = None, *, runtime: options.Runtime):
        calls.append((path, model, runtime))

    arguments = ["a.mp4", "--model", "m", "--fast", "--batch-size", "3", "--ray", "local"]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert calls == [("a.mp4", "m", {"device": None, "fast": True, "batch_size": 3, "cluster": "local"})]
    assert "No such option" in CliRunner().invoke(app, ["a.mp4", "--whole"]).output
    assert CliRunner().invoke(app, ["a.mp4", "--batch-size", "0"]).exit_code == 2
    assert len(calls) == 1
