"""These helpers make records by hand."""

from sio.data.task import Task
from sio.evaluation.gates import parse_requirements
from sio.evaluation.results import Evaluation
from sio.storage.evaluation import EvalConfig, EvaluationIdentity
from sio.storage.records import Record, VariantRecord


def variant(samples, **fields):
    """In a string each letter is a sample: `?` is unparsable, `-` was cut off and `!` was refused."""
    return VariantRecord(
        prompt="",
        answers=[None if sample in ("?", "-", "!") else sample for sample in samples],
        responses=list(samples),
        cut_off=[sample == "-" for sample in samples],
        refused=[sample == "!" for sample in samples] if "!" in samples else None,
        **fields,
    )


def record(target, *variants, **fields):
    made = [each if isinstance(each, VariantRecord) else variant(each) for each in variants]
    return Record(question="q", target=target, variants=made, **fields)


def evaluation_of(records, require=(), comparer=None, **options):
    identity = EvaluationIdentity(
        model="m",
        dtype=None,
        task=Task(),
        protocol=EvalConfig(),
        limit=None,
        seed=0,
        data_fingerprint="",
        comparer=comparer,
    )
    keyed = [each.model_copy(update={"key": str(index)}) for index, each in enumerate(records)]
    return Evaluation.of(identity, keyed, requirements=parse_requirements(require), **options)
