"""Trains with an answer rule, a perturbation, a reward and a loss of your own.

    python examples/own_functions.py [MODEL]

The command line takes the same functions by name, as in --answer examples/own_functions.py:last_word.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import sio


def last_word(response):
    """An answer rule takes a response or a target, and returns its answer, or None if it has none."""
    words = response.lower().strip(" .").split()
    return words[-1] if words else None


def drop_punctuation(text, rng):
    """A perturbation takes the input of a question or a demonstration, and returns a variant of it."""
    return text.rstrip("?") if rng.random() < 0.5 else text


def brevity(completion_ids, **columns):
    """A reward has TRL's signature, and returns a number for each completion."""
    return [-0.02 * len(ids) for ids in completion_ids]


def entropy(posterior, prior, reference, ids):
    """A loss returns a value for each token. The views are log-probs: [variants, tokens, vocabulary]."""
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
        run = sio.train(model, recipe="sio", task=task, limit=8, settings=settings, out=Path(folder, "run"))
    before = run.before["self_inconsistency"]
    after = run.after["self_inconsistency"]
    print(f"Validation Self-Inconsistency: {before:.4f} {after:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
