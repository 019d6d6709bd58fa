"""The model family. Models are tensors in and tensors out; shapes use B users, N candidates, F fields and D axes."""

from coldrank_training.models.cold import Cold, Dnn
from coldrank_training.models.din import Din
from coldrank_training.models.factorization import DeepFm, Fm, Lr, SeDeepFm
from coldrank_training.models.network import Network
from coldrank_training.models.two_tower import TwoTower

__all__ = ["MODELS", "Network"]

MODELS: dict[str, type[Network]] = {
    "cold": Cold,
    "two-tower": TwoTower,
    "deepfm": DeepFm,
    "sedeepfm": SeDeepFm,
    "lr": Lr,
    "fm": Fm,
    "dnn": Dnn,
    "din": Din,
}
