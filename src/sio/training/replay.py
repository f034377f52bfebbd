"""Known-correct responses, kept to join later groups (Appendix E.2)."""

from sio.model.codec import Codec
from sio.model.forest import Ids
from sio.tasks.questions import Question


class Replay:
    def __init__(self, size: int, correct: dict[str, list[Ids]]) -> None:
        """`correct` holds the responses by question key, and is updated in place."""
        self.size, self.correct = size, correct

    def add(self, key: str, response: Ids) -> None:
        """Keeps a question's most recent distinct responses."""
        self.correct[key] = list(dict.fromkeys([response, *self.correct.get(key, [])]))[: self.size]

    def responses(self, codec: Codec, question: Question, max_tokens: int) -> list[Ids]:
        """The gold solution, then earlier rollouts. Each ends in a stop token."""
        known = self.correct.get(question.key, [])
        if question.solution is not None:
            known = [codec.response(question.solution), *known]
        return [ids for ids in dict.fromkeys(known) if len(ids) <= max_tokens][: self.size]
