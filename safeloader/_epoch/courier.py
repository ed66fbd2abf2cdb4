"""Sends an epoch's dataset to workers, and then indices that may refer to the same classes."""

from __future__ import annotations

import marshal
from typing import TYPE_CHECKING, Any

from safeloader._shipping import arrival, rebuild
from safeloader._shipping.homes import Homes
from safeloader._shipping.pickler import Parcel, pack
from safeloader._shipping.settings import Settings
from safeloader._shipping.store import Depot, Shipment
from safeloader._transport.encoding import TokenPickler
from safeloader._workers.messages import Delivery, ScriptCode

if TYPE_CHECKING:
    import torch


class Courier:
    """Workers can load what it has sent for as long as `shipments` lives."""

    def __init__(self, parcel: Parcel, depot: Depot, device: torch.device | None) -> None:
        self.shipments = [depot.store(parcel)]
        script = None
        if parcel.script:
            source = parcel.script.source
            script = ScriptCode(marshal.dumps(source.code), source.path, parcel.script.package)
        destination = None if device is None else str(device)
        self.delivery = Delivery(Settings.capture(), script, self.shipments[0].label, destination)
        self.dumps = TokenPickler(_References(parcel, self.shipments)).dumps


class _References:
    """Gives the reduction by which a worker finds its copy of a class or function."""

    def __init__(self, parcel: Parcel, shipments: list[Shipment]) -> None:
        self._known = {id(x): (rebuild.arrived, (id(x),)) for x in parcel.definitions}
        self._homes = Homes(parcel.script)
        self._shipments = shipments

    def __call__(self, definition: Any) -> Any:
        key = id(definition)
        if key not in self._known:
            if self._homes.is_library(definition):
                return None
            shipment = Depot().store(pack(definition, import_script=bool(self._homes.script)))
            self._shipments.append(shipment)
            self._known[key] = arrival.definition, (key, shipment.label)  # type: ignore[assignment]
        return self._known[key]
