"""What a long run is doing, apart from its results."""

import sys
import time


def say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
