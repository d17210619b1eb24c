"""Re-identification, and a softmax head that is split over the ranks."""

from typing import TYPE_CHECKING

from lightning_recipes.base.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_recipes.reid.data import ReidDataModule
    from lightning_recipes.reid.gallery.gallery import IdentityGallery
    from lightning_recipes.reid.gallery.search import Embedding, Match
    from lightning_recipes.reid.head.sharded import HeadOutput, ShardedHead
    from lightning_recipes.reid.metrics import RetrievalScores, VerificationScores, retrieval_scores
    from lightning_recipes.reid.module import ReidModule
    from lightning_recipes.reid.predictor import Reidentifier

__all__ = [
    "Embedding",
    "HeadOutput",
    "IdentityGallery",
    "Match",
    "ReidDataModule",
    "ReidModule",
    "Reidentifier",
    "RetrievalScores",
    "ShardedHead",
    "VerificationScores",
    "retrieval_scores",
]
__getattr__ = lazy_names(
    __name__,
    {
        "Embedding": "gallery.search",
        "HeadOutput": "head.sharded",
        "IdentityGallery": "gallery.gallery",
        "Match": "gallery.search",
        "ReidDataModule": "data",
        "ReidModule": "module",
        "Reidentifier": "predictor",
        "RetrievalScores": "metrics",
        "ShardedHead": "head.sharded",
        "VerificationScores": "metrics",
        "retrieval_scores": "metrics",
    },
)


def __dir__() -> list[str]:
    return __all__
