"""What one browser is sent of the cluster's overview: the totals, and the nodes on its page."""

import json
import random
from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from portal.core import bus
from portal.reports.overview import NodeView
from portal.reports.shared_overview import SharedOverview
from portal.web.templatetags.gpu_map import caption_key, drawing

MOST_NODES = 128
REDRAWS_A_SECOND = 3  # by all browsers of one process together, unless their own jobs change


class Subscription(BaseModel):
    """A browser's message: the nodes that its page shows, and whether it shows their tiles."""

    nodes: list[str] = Field(max_length=MOST_NODES)
    tiles: bool = False


class _Values:
    """A cache of each node's values as JSON, from the latest overview that any browser got."""

    of: SharedOverview | None = None
    texts: dict[str, str]


class Feed:
    def __init__(self, reader: str) -> None:
        self._reader = reader
        self._wanted: Subscription | None = None
        self._versions: dict[str, int] = {}
        self._pace = random.uniform(0.75, 1.25)  # or those that came together would stay together

    def subscribe(self, text: str) -> None:
        with suppress(ValidationError):
            self._wanted, self._versions = Subscription.model_validate_json(text), {}

    def message(self, shared: SharedOverview) -> str:
        known, wanted = shared.overview.by_name, self._wanted
        names = wanted.nodes if wanted else known if len(known) <= MOST_NODES else ()
        nodes = [known[name] for name in names if name in known]
        values = ",".join(filter(None, (_values(shared, node) for node in nodes)))
        changed = [
            n for n in nodes if wanted and wanted.tiles and self._versions.get(n.name) != n.version
        ]
        self._versions |= {node.name: node.version for node in changed}
        tiles: dict[str, str] = {}
        for node in changed:
            drawn = drawing(node, self._reader)
            tiles |= {**drawn.tiles, caption_key(node): drawn.caption}
        pause_s = round(bus.listeners(bus.CLUSTER) // REDRAWS_A_SECOND * self._pace)
        own = f'"pause_s":{pause_s},"gpus":{{{values}}},"tiles":{json.dumps(tiles)}'
        return f"{{{shared.head},{own}}}"


def _values(shared: SharedOverview, node: NodeView) -> str:
    if _Values.of is not shared:
        _Values.of, _Values.texts = shared, {}
    if node.name not in _Values.texts:
        values = {gpu.uuid: shared.overview.values.get(gpu.uuid) for gpu in node.gpus}
        _Values.texts[node.name] = json.dumps(values, separators=(",", ":"))[1:-1]
    return _Values.texts[node.name]
