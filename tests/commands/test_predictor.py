"""Single rows through `sio.Predictor`, against whole files through `sio.predict`."""

import shutil

import pandas as pd
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import sio
from sio import UserError
from sio.data import in_memory
from sio.inference.remedies import wording_digest
from sio.storage.remedy import Calibration, SavedRemedy

from conftest import QUICK, review_rows, write_rows
from scripted import serving

SHOWN = [("so fine", "good"), ("awful", "bad"), ("lovely", "good"), ("a mess", "bad")]
PROMPT = [{"role": "system", "content": "Say good or bad."}]
for text, label in SHOWN:
    PROMPT += [{"role": "user", "content": text}, {"role": "assistant", "content": label}]
ROWS = [{"text": row["text"]} for row in review_rows(5)]

pytestmark = pytest.mark.slow


def assert_answers_as_predict(predictor, prediction):
    for row, expected in zip(ROWS, prediction.to_pandas().to_dict("records"), strict=True):
        answer = predictor(row)
        assert (answer.answer, answer.agreement) == (expected["answer"], expected["agreement"])
        assert answer.confidence == pytest.approx(expected["confidence"], abs=1e-4)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def test_a_loaded_model_answers_as_in_a_file_and_is_given_back(base):
    model, tokenizer = load(base)
    attention = model.config._attn_implementation
    prediction = sio.predict(model, tokenizer=tokenizer, prompt=PROMPT, data=ROWS)
    with sio.Predictor(model, tokenizer=tokenizer, prompt=PROMPT) as predictor:
        assert_answers_as_predict(predictor, prediction)
    assert model.config._attn_implementation == attention
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_answers_as_predict(predictor, prediction)


def test_a_saved_bias_is_taken_out_of_a_single_row(base, tmp_path):
    plain = sio.Predictor(base, prompt=PROMPT, variants=1)
    other = {"good": "bad", "bad": "good"}[plain(ROWS[0]).answer]
    data = plain._prepared.job.runner.data
    bias = Calibration(label_shifts=[{other: 50.0}])
    saved = SavedRemedy(
        name="check", variants=1, calibration=bias, model=str(base), prompt=wording_digest(data, 0)
    )
    saved.write(tmp_path / "remedy.json")
    options = {"prompt": PROMPT, "remedy": tmp_path / "remedy.json"}
    predictor = sio.Predictor(base, **options)
    assert predictor(ROWS[0]).answer == other
    assert_answers_as_predict(predictor, sio.predict(base, data=ROWS, **options))
    with pytest.raises(UserError, match="another prompt"):
        sio.Predictor(base, **options | {"prompt": PROMPT[:-2]})(ROWS[0])


def test_a_run_and_its_export_bring_their_prompt(base, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", review_rows(60))
    settings = QUICK | {"rollout.iterations": 1}
    run = sio.train(base, data=data, shots=2, settings=settings, out=tmp_path / "run").folder
    exported = sio.export(run, out=tmp_path / "model").folder
    assert_answers_as_predict(sio.Predictor(run), sio.predict(run, data=ROWS))
    data.unlink()
    shutil.rmtree(run)
    assert_answers_as_predict(sio.Predictor(exported), sio.predict(exported, data=ROWS))


def test_passages_on_a_server_are_checked_and_rows_are_not_kept():
    def first_passage(body):
        text = body["messages"][-1]["content"]
        return min(("Oslo", "Lima"), key=text.index)

    with serving(first_passage) as url:
        predictor = sio.Predictor("m", base_url=url, reorder="passages", answer="span", variants=2)
        predictor({"question": "Where?", "passages": ["In Oslo.", "In Lima."]})
        remembered = len(in_memory._compressed_rows)
        answer = predictor(pd.Series({"question": "And where?", "passages": ["In Lima.", "In Oslo."]}))
    assert (answer.answer, answer.agreement, answer.review) == ("Lima", 0.5, True)
    assert len(in_memory._compressed_rows) == remembered


@pytest.mark.parametrize(
    ("row", "message"),
    [("so fine", "give a dict"), ({"txet": "so fine"}, "has no 'text'"), ({"text": " "}, "is empty")],
)
def test_a_bad_row_is_refused_and_the_next_is_answered(base, row, message):
    predictor = sio.Predictor(base, prompt=PROMPT)
    first = predictor(ROWS[0])
    with pytest.raises(UserError, match=message):
        predictor(row)
    assert predictor(ROWS[0]) == first
