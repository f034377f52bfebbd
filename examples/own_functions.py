"""An answer rule, a perturbation, a reward and a loss of your own: python examples/own_functions.py [MODEL]

The command line takes the same functions by name, as in --answer examples/own_functions.py:last_word.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import sio


def last_word(response):
    """An answer rule: from a response, or a target, to its answer. None if it has none."""
    words = response.lower().strip(" .").split()
    return words[-1] if words else None


def drop_punctuation(text, rng):
    """A perturbation: from the input of a question or a demonstration to a variant of it."""
    return text.rstrip("?") if rng.random() < 0.5 else text


def brevity(completion_ids, **columns):
    """A reward, with TRL's signature."""
    return [-0.02 * len(ids) for ids in completion_ids]


def entropy(posterior, prior, reference, ids):
    """A loss for each token. The three views are log-probs of shape [variants, tokens, vocabulary]."""
    return -(posterior.exp() * posterior).sum(-1).mean(0)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rows = [
        {"question": f"Is {n} odd or even?", "answer": f"It is {['even', 'odd'][n % 2]}."} for n in range(200)
    ]
    with TemporaryDirectory() as folder:
        data = Path(folder, "parity.json")
        data.write_text(json.dumps(rows))
        task = sio.Task(data=data, shots=3, answer=last_word, noise=["order", drop_punctuation])
        settings = {
            "rollout.rewards": [brevity],
            "objective.token_loss": entropy,
            "objective.extra": 0.05,
            "rollout.max_new_tokens": 12,
            "validation.max_new_tokens": 12,
        }
        run = sio.train(model, task=task, limit=8, settings=settings, out=Path(folder, "run"))
    print(
        "Validation Self-Inconsistency:", *(f"{r['self_inconsistency']:.4f}" for r in (run.before, run.after))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
