"""The `serve` command."""

from typing import Annotated

import typer

import avdetect
from avdetect.cli import options
from avdetect.service.limits import Limits

app = typer.Typer()


@app.command()
@options.add_runtime_options(exclude=("cluster",))
def serve(
    model: options.Model = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    host: Annotated[
        str, typer.Option(help="The address to listen on. A non-loopback address requires a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None, typer.Option(envvar="AVDETECT_TOKEN", help="The secret that clients must send.")
    ] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="A host name that clients use. Repeatable.")] = None,
    queue: Annotated[
        int, typer.Option(min=1, help="Maximum concurrent requests; more get a 503.")
    ] = Limits.max_requests,
    participants: Annotated[
        int, typer.Option(min=1, help="Maximum concurrent live participants.")
    ] = Limits.max_participants,
    *,
    runtime: options.Runtime,
) -> None:
    """Serve a model: a web page, REST and live calls."""
    from avdetect.service.guard import check_binding

    check_binding(host, token)  # before the slow imports
    with avdetect.load(model, **runtime) as detector:
        from avdetect.service.server import Server

        limits = Limits(max_requests=queue, max_participants=participants)
        server = Server(detector, host, port, token, allow_host or (), limits)
        typer.echo(f"Serving {detector.model.config.architecture} at {server.url}")
        server.run()
