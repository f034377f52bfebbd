"""The paper's equations, as pure functions of tensors."""

from sio.losses.divergences import distributional_inconsistency, generalized_jsd
from sio.losses.gspo import gspo_loss

__all__ = ["distributional_inconsistency", "generalized_jsd", "gspo_loss"]
