"""Upgrades the files of a format 1 evaluation or prediction."""

import json
import sqlite3
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sio.prompts.question import Question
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


FROM_FORMAT_1: dict[str, Callable[[Fields, Path], Fields]] = {"evaluation.json": _upgrade_evaluation_identity}
"""Each file's upgrade, by the file's name."""
