"""The paper's losses, as pure functions of tensors that any PyTorch training loop can use.

- `generalized_jsd` is the Self-Inconsistency (SI) loss, which pulls a prompt's variants together.
- `distributional_inconsistency` is the DI loss, which keeps them near the reference model's mixture.
- `gspo_loss` is the policy-gradient loss of Group Sequence Policy Optimization (GSPO).

Shapes use N for variants, G for a group's responses, T for tokens and V for the vocabulary.
"""

from sio.losses.divergences import distributional_inconsistency, generalized_jsd
from sio.losses.gspo import gspo_loss

__all__ = ["distributional_inconsistency", "generalized_jsd", "gspo_loss"]
