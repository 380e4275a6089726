"""Play a file to a running `avdetect serve` as a call, in real time, and print each update as a line of JSON."""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from avdetect.service.client import generate_messages, replay_call
from avdetect.utils.errors import AvdetectError


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="A token is read from AVDETECT_TOKEN.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    parser.add_argument("--lossless", action="store_true", help="send PNG frames, which score as the file does")
    arguments = parser.parse_args()
    messages = generate_messages(arguments.file, arguments.lossless)
    has_update = False
    async for _, update in replay_call(arguments.url, messages, os.environ.get("AVDETECT_TOKEN")):
        print(json.dumps(update), flush=True)
        has_update = True
    if not has_update:
        raise AvdetectError("the file ended before the first update, at 2 s")


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except AvdetectError as error:
        sys.exit(f"error: {error}")
