"""An attribution task, run with the same inputs and settings by convatlas and each peer."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.model import BenchmarkModel
from benchmarks.peers.remote import Peer
from benchmarks.timing import Runner, make_runner
from convatlas.analysis.heatmaps.attribution import AttributionContext, create_contexts
from convatlas.analysis.heatmaps.gradients import Gradients
from convatlas.structure.layer_selection import get_layer
from convatlas.structure.layers import HeatmapLayer

TIMM_LAYERS = {"block5_conv3": "features.29", "layer2.1.out": "layer2"}


class AttributionTask:
    """Heat maps of each photo's `top_k` classes. A method returns [photo * top_k, row, column]."""

    def __init__(
        self, model: BenchmarkModel, pixels: np.ndarray, top_k: int, layer: str | None = None
    ) -> None:
        self.model, self._pixels = model, pixels
        info = model.network.info
        self._layer = get_layer(info, layer) if layer else info.layers[-1]
        self._gradients = Gradients(model.network, [HeatmapLayer((self._layer,))], top_k)
        self.classes = np.argsort(-model.network.compute_logits(pixels), axis=1)[:, :top_k].ravel()
        # Peers explain one class per input.
        self._inputs = np.repeat(model.preprocess(pixels), top_k, 0)

    def make_convatlas_runner(
        self, methods: Sequence[Callable[[AttributionContext], np.ndarray]]
    ) -> Runner:
        def run() -> list[np.ndarray]:
            contexts = [layers[0] for layers in create_contexts(self._gradients, self._pixels)]
            return [np.concatenate([method(context) for context in contexts]) for method in methods]

        return make_runner(run)

    def make_peer_runner(self, peer: Peer, job: str, **job_args: Any) -> Runner:
        source = self.model.source
        model_args = (
            {"architecture": source.name, "weights": str(source.path)}
            if peer.name == "pytorch-grad-cam"
            else {"model_path": self.model.logits_model_path}
        )
        batch_size = self.model.network.info.batch_size
        return peer.make_job(
            job,
            inputs=self._inputs,
            classes=self.classes,
            batch_size=batch_size,
            **model_args,
            **job_args,
        )

    def make_peer_cam_runner(self, peer: Peer, methods: list[str]) -> Runner:
        output_name = self._layer.output_name
        layer = TIMM_LAYERS[output_name] if peer.name == "pytorch-grad-cam" else output_name
        return self.make_peer_runner(peer, "prepare_cams", layer=layer, methods=methods)
