"""Serves a scikit-learn tree with Triton. It runs in its own environment, in the directory of its data."""

import os
import signal
import sys
import sysconfig
from pathlib import Path

import numpy as np
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
from sklearn.tree import DecisionTreeClassifier

leaf_count, grpc_port, http_port, metrics_port = map(int, sys.argv[1:])
data = np.load("training.npz")
tree = DecisionTreeClassifier(max_leaf_nodes=leaf_count, random_state=0)
tree.fit(data["inputs"], data["labels"].astype(np.int64))


@batch
def predict_labels(x: np.ndarray) -> dict[str, np.ndarray]:
    return {"label": tree.predict(x).reshape(-1, 1)}


# Triton bundles a libpython that can be older than this environment's standard library.
if (libpython := Path(*sysconfig.get_config_vars("LIBDIR", "INSTSONAME"))).exists():
    os.environ["LD_PRELOAD"] = str(libpython)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
addresses = dict.fromkeys(("grpc_address", "http_address", "metrics_address"), "127.0.0.1")
config = TritonConfig(grpc_port=grpc_port, http_port=http_port, metrics_port=metrics_port, **addresses)
with Triton(config=config) as triton:
    triton.bind(
        "model0",
        predict_labels,
        [Tensor((tree.n_features_in_,), np.float32, "x")],
        [Tensor((1,), np.int64, "label")],
        config=ModelConfig(max_batch_size=64, batcher=DynamicBatcher()),
    )
    triton.serve()
