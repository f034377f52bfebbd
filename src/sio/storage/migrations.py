"""Upgrades what an older format stored. No other module knows that there were older formats.

Files are upgraded as they are read and are left alone on disk, so a read-only folder still opens.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from sio.prompts.question import Question
from sio.storage.validations import base_model_kept, find_harm
from sio.support.files import read_text
from sio.support.seeds import digest

Fields = dict[str, Any]
Update = Callable[[Mapping[str, Any]], None]
"""Writes values by key to a table of the response cache."""

_RENAMED_IN_VARIANTS = {"said": "raw_answers", "shown": "demonstration_labels"}
_RENAMED_IN_REPLIES = {
    "top": "top_logprobs",
    "dropped": "dropped_fields",
    "thought": "unwanted_thought",
    "size": "prompt_size",
}


def upgrade(fields: Fields, path: Path) -> Fields:
    """Returns the fields of the JSON file at `path` as the current format has them."""
    from_format_1 = {
        "evaluation.json": _upgrade_evaluation_identity,
        "summary.json": _upgrade_summary,
        "state.safetensors": _upgrade_trainer_state,
        "sio.json": _upgrade_manifest,
    }
    if fields["format"] == 1 and path.name in from_format_1:
        return from_format_1[path.name](fields, path)
    return fields


# Runs and exports


def _upgrade_summary(summary: Fields, path: Path) -> Fields:
    """Format 1 could keep a checkpoint that was worse than the base model, unless it had pseudo-labels."""
    if "teacher_agreement" in summary["before"]:
        return summary
    harm = find_harm(summary["before"], summary["after"])
    if harm is None:
        return summary
    return summary | {
        "best": 0,
        "after": summary["before"],
        "warnings": [base_model_kept(harm, summary["best"])],
    }


def _upgrade_trainer_state(state: Fields, path: Path) -> Fields:
    """The earliest states have no count of steps. Each term's input was a matrix of floats."""
    state.setdefault("steps", sum(line["event"] == "step" for line in state["log"]))
    by_process = state["underway"]["groups"] if state.get("underway") else []
    for group in chain.from_iterable(chain.from_iterable(by_process)):
        matrices = group.pop("targets", {})
        if group.get("calibrated_reference"):
            matrices["calibrated_di"] = group["calibrated_reference"]
        group["term_inputs"] = {term: _term_input(term, matrix) for term, matrix in matrices.items()}
    return state


def _term_input(term: str, matrix: list[list[float]]) -> Fields:
    if term == "hidden_si":
        return {"tokens": matrix[0][0]}
    if term == "focus":  # a row held each item's start and end in turn, or zeros
        spans = [list(zip(row[::2], row[1::2], strict=True)) if any(row) else None for row in matrix]
        return {"by_variant": spans}
    return {"by_variant": matrix}


def _upgrade_manifest(manifest: Fields, path: Path) -> Fields:
    """Format 1 recorded no training rows. An audit of it always drew demonstrations from the data."""
    tasks = manifest["tasks"]
    return manifest | {
        "salt": "",
        "trained_on": None,
        "used_labels": any(task.get("used_labels") for task in tasks),
        "tasks": [task | {"drawn": True} for task in tasks],
    }


# Evaluations and predictions


def _upgrade_evaluation_identity(fields: Fields, path: Path) -> Fields:
    fields = _upgrade_model_identity(fields)
    fields["unrecorded"] += [name for name in ("revision", "responses_fingerprint") if name not in fields]
    if fields.get("controls") is None:
        records = path.with_name("records.jsonl")
        text = read_text(records) if records.exists() else ""
        fields["controls"] = '"repeats"' in text or '"numeric_floor"' in text
        if not fields["controls"]:
            fields["unrecorded"].append("controls")
    if not path.with_name("metrics.json").exists():
        # Some rows are read more exactly now. Each record is still checked against its prompt and target.
        fields["unrecorded"].append("data_fingerprint")
    if fields.get("model_fingerprint") and fields["model_fingerprint"] == _fingerprint_from_times(fields):
        fields["unrecorded"].append("model_fingerprint")
    return fields


def _upgrade_model_identity(fields: Fields) -> Fields:
    if not fields.get("server"):
        return fields | {"unrecorded": []}
    server = {"base_url": fields["server"]["base_url"]}
    return fields | {"server": server, "unrecorded": ["server.query", "server.request"]}


def _fingerprint_from_times(identity: Fields) -> str | None:
    """The first evaluations knew a model by its files' times. If those still hold, it is the same model."""
    base = Path(identity["model"])
    checkpoints = []
    with suppress(OSError, ValueError, KeyError):
        if (base / "run.json").is_file():
            best = json.loads(read_text(base / "summary.json"))["best"]
            checkpoints = [base / "checkpoints" / f"{best:06d}.safetensors"]
            base = Path(json.loads(read_text(base / "run.json"))["recipe"]["model"])
        files = [*sorted(base.glob("*.safetensors")), *checkpoints]
        return digest(identity.get("revision"), [(file.name, file.stat().st_mtime_ns) for file in files])
    return None


def record_upgrader(identity_file: Path) -> Callable[[Fields], Fields]:
    """Returns the function that upgrades each line of the records.jsonl beside `identity_file`."""
    identity = json.loads(read_text(identity_file))
    if identity.get("format") != 1:
        return lambda record: record
    task = identity["task"]
    form = {"label": "label", "verdict": "label", "json": "json", "tool": "tool"}.get(task.get("answer"))
    positions = task.get("positions") or ()
    other_labels = [label for label in task.get("labels") or () if positions and label not in positions]
    added = {"form": None if task.get("choices") else form, "tie_label": next(iter(other_labels), None)}

    def upgrade(record: Fields) -> Fields:
        variants = [_renamed(variant, _RENAMED_IN_VARIANTS) for variant in record["variants"]]
        return record | added | {"variants": variants}

    return upgrade


def upgrade_replies(folder: Path, update_responses: Update, update_metadata: Update) -> None:
    """Moves the server's replies in an evaluation's replies.jsonl into its response cache."""
    journal = folder / "replies.jsonl"
    identity_file = folder / "evaluation.json"
    if not (journal.exists() and identity_file.exists()):
        return
    identity = json.loads(read_text(identity_file))
    if identity["format"] != 1:
        return
    replies = []
    for line in journal.read_bytes().split(b"\n"):
        with suppress(ValueError):  # a crash may have torn a line
            replies.append(json.loads(line))
    # A folder without records could pass to another model. The last one to use it is the one recorded.
    _store_replies([reply for reply in replies if reply["scope"] == replies[-1]["scope"]], update_responses)
    update_metadata({"token_limits": [identity["protocol"]["max_new_tokens"]]})
    journal.unlink()


def upgrade_prediction_cache(
    database: sqlite3.Connection, update_responses: Update, update_metadata: Update
) -> None:
    """Moves what a prediction's hidden file holds into the tables of the response cache."""
    if not _has_table(database, "facts"):
        return
    facts = dict(database.execute("SELECT key, text FROM facts"))
    replies = (json.loads(text) for (text,) in database.execute("SELECT text FROM requests").fetchall())
    _store_replies(replies, update_responses)
    dropped_tables = ["requests", "facts"]
    if "identity" in facts:
        identity = _upgrade_model_identity(json.loads(facts["identity"]))
        update_metadata(
            {
                "identity": identity,
                "finished": bool(facts["finished"]),
                "output_digests": [facts["file"]],
                "token_limits": [identity["max_new_tokens"]],
            }
        )
        if identity["server"]:  # its requests hold all that its questions do
            dropped_tables.append("questions")
    database.executescript(f"BEGIN; {''.join(f'DROP TABLE {name};' for name in dropped_tables)} COMMIT;")


def upgrade_local_replies(
    database: sqlite3.Connection,
    update_responses: Update,
    cache_keys: Iterable[tuple[Question, Sequence[str]]],
) -> None:
    """Files a local model's answers under their requests. Format 1 kept them by question alone.

    `cache_keys` gives each question with the key of each of its variants, and is read only if needed.
    """
    if not _has_table(database, "questions"):
        return
    for question, keys in cache_keys:
        text = repr((question.text, question.items, question.tools, question.system, question.history))
        old_key = digest(text) + digest(text, "more bits")
        for (stored,) in database.execute("SELECT text FROM questions WHERE key = ?", [old_key]).fetchall():
            update_responses(dict(zip(keys, map(_local_reply, json.loads(stored)), strict=False)))
    database.executescript("DROP TABLE questions")


def _local_reply(stored: Sequence[Any]) -> Any:
    _, text, confidence, labels, log_probs, trouble = stored
    if labels:
        return log_probs
    return {"text": text, "finished": "was cut off" not in (trouble or ""), "confidence": confidence}


def _store_replies(replies: Iterable[Fields], update_responses: Update) -> None:
    # A prompt that was too long cost nothing, and is asked again.
    kept = (reply for reply in replies if reply.get("refusal") != "context")
    update_responses({reply["request"]: _renamed(reply, _RENAMED_IN_REPLIES) for reply in kept})


def _has_table(database: sqlite3.Connection, name: str) -> bool:
    return bool(database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]).fetchall())


def _renamed(fields: Fields, new_names: Mapping[str, str]) -> Fields:
    return {new_names.get(name, name): value for name, value in fields.items()}
