"""Compiles the service's kernels ahead of a server's first start."""

import numpy as np

from rulewood_service.decision_log.settings import LogSettings
from rulewood_service.runtime.limits import ServerLimits
from rulewood_service.runtime.prediction_service import PredictionService
from rulewood_service.transports.inference import tensors
from rulewood_service.transports.struct_decoding import decode_structs
from rulewood_store import Store

_ROW_COUNT = 2


def warm_up_service(store: Store) -> None:
    """Compile and cache the kernels that decode requests, and that load, score and count models.

    Args:
        store: A store whose live versions are loaded as a server would load them. It is not written.
    """
    decode_structs([b""])
    tensors.warm_up()
    service = PredictionService(store, ServerLimits(), LogSettings(no_log=True))
    for name, alias in store.aliases():
        route = service.resolve_route(f"{name}@{alias}")
        missing_columns = {field: np.full(_ROW_COUNT, np.nan) for field in route.served_model.input_names}
        service.predict_columns(route, missing_columns, _ROW_COUNT)
